# `make run` and `make test` set up whatever they need in .venv.
#   PYTHON=python3.12                                       which Python a new .venv gets
#   TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu    where torch comes from
#   ARGS="--prefill 0"                                      more arguments for `baton serve` or pytest
#   PIP_ARGS=--no-compile                                   more arguments for pip
PYTHON ?= python3
BIN := .venv/bin
# Three processes keep two cores busy, since many tests wait.
SIDE_BY_SIDE := --numprocesses 3 --dist loadgroup --no-loadscope-reorder -p tests.schedule
# The autoscaler in a cluster measures its workers, so in `make test-full` that file has the machine to itself.
ALONE := tests/cluster/test_cluster.py
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt $(PIP_ARGS)
# The tests start a hundred processes, which should not each compile the same sources.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-full test-arm gpu-check lint format proto docs images check-images

run: .venv/.installed
	@exec $(BIN)/baton serve $(ARGS)

test: .venv/.installed-servers
	$(BIN)/python -m pytest $(or $(ARGS),$(SIDE_BY_SIDE))

test-full: .venv/.installed-full
	$(BIN)/python -m pytest -m "" $(or $(ARGS),$(SIDE_BY_SIDE) --ignore $(ALONE))
	$(if $(ARGS),,$(BIN)/python -m pytest -m "" $(ALONE))

test-arm: .venv/.installed-dev
	scripts/test_arm.sh

# It installs nothing, so that it runs on a stock PyTorch image with no network.
gpu-check:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m scripts.gpu_check $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

proto: .venv/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. --grpc_python_out=. proto/baton/rpc/worker.proto

docs: .venv/.installed-dev
	$(BIN)/python scripts/settings_doc.py > docs/settings.md
	$(BIN)/python scripts/vllm_flags_doc.py
	$(BIN)/python scripts/chart_schema.py > helm/baton/values.schema.json
	$(BIN)/python scripts/dashboards.py helm/baton/files/dashboards

#   REGISTRY=registry.example.com/team   where they are pushed, unless PUSH=no
#   IMAGES="slim worker-cpu"             which; by default slim and worker, which is for CUDA
#   TAG=0.1.0 BUILDER=podman BUILD_ARGS="--build-arg BASE=..."
images:
	@scripts/build_images.sh

check-images: .venv/.installed-dev
	scripts/check_images.sh

# One run of pip for each target, with the extras that it needs.
define install
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or newer; name one, as in: make run PYTHON=python3.12")'
test -x $(BIN)/pip || $(PYTHON) -m venv .venv
@$(INSTALL) $(WHEELS) $(if $(TORCH_INDEX_URL),--index-url "$(TORCH_INDEX_URL)" --no-deps) torch || $(NOT_INSTALLED)
@$(INSTALL) $(if $(EXTRAS),,$(WHEELS)) --editable ".$(EXTRAS)" || $(NOT_INSTALLED)
endef
# On a Python that is too new, pip would otherwise compile gRPC or NumPy for many minutes. Some test tools have no wheels.
WHEELS := --only-binary :all:
NOT_INSTALLED = { echo "pip failed on $$($(BIN)/python -V). If the package that it names has no wheel for this Python, \
	use another: rm -r .venv && make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }

.venv/.installed: pyproject.toml constraints.txt
	$(install)
	@touch $@

.venv/.installed-dev: EXTRAS := [dev]
.venv/.installed-dev: pyproject.toml constraints.txt
	$(install)
	@touch .venv/.installed $@

.venv/.installed-servers: EXTRAS := [dev,lmcache,nixl]
.venv/.installed-servers: pyproject.toml constraints.txt scripts/install_servers.py
	$(install)
	$(BIN)/python scripts/install_servers.py
	@touch .venv/.installed .venv/.installed-dev $@

.venv/.installed-full: .venv/.installed-servers
	$(BIN)/python scripts/install_servers.py --full
	@touch $@
