#!/usr/bin/env bash
# Build the slim and CPU images with buildah, and serve a request from them. It needs root, and no Docker engine.
# BUILD_ARGS go to the build, as in "--build-arg BASE=...".
set -euo pipefail
cd "$(dirname "$0")/.."
REQUIRE_CLUSTER=1 .venv/bin/pytest -m full tests/images/test_images.py
