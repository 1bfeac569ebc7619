# A tag such as v0.1.0 publishes the three images, and then a chart that names them, to the owner's packages.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the chart's version
        run: |
          for field in version appVersion; do
            if ! grep -qxF "$field: ${GITHUB_REF_NAME#v}" helm/baton/Chart.yaml; then
              echo "::error::$field in helm/baton/Chart.yaml is not ${GITHUB_REF_NAME#v}"
              exit 1
            fi
          done
      - name: Name the registry, in lower case
        id: names
        run: echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"

  images:
    needs: version
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        image: [slim, worker, worker-cpu]
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      IMAGES: ${{ matrix.image }}
      BUILD_ARGS: --label org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.image == 'worker'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - name: Build
        run: PUSH=no scripts/build_images.sh
      - name: Check that its commands load
        run: |
          package=$([ "$IMAGES" = slim ] && echo baton_router.main || echo baton_decode)
          docker run --rm --entrypoint python "$REGISTRY/baton-$IMAGES:${GITHUB_REF_NAME#v}" -c "import baton_cli.main, $package"
      - name: Push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$REGISTRY/baton-$IMAGES:${GITHUB_REF_NAME#v}"

  chart:
    needs: [version, images]
    runs-on: ubuntu-24.04
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Package
        run: scripts/package_chart.sh dist
      - name: Push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push dist/baton-*.tgz "oci://$REGISTRY/charts"
