#!/usr/bin/env bash
# Package the chart into the folder $1, with REGISTRY as the default of image.registry.
set -euo pipefail
: "${REGISTRY:?name where the images are, as in: REGISTRY=registry.example.com/team $0 dist}"
folder=${1:?name the folder for the package}
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R "$(dirname "$0")/../helm/baton" "$copy"
sed -i.old "s|^  registry: \"\"$|  registry: \"$REGISTRY\"|" "$copy/baton/values.yaml"
rm "$copy/baton/values.yaml.old"
helm package "$copy/baton" --destination "$folder"
