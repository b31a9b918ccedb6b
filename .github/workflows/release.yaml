# Builds a draft release from a tag such as v0.3.0, and pushes its image, once the tagged commit has passed CI.
# It needs the repository variable IMAGE_REPOSITORY, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE_REPOSITORY }}

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the settings and the tag
        run: |
          test -n "$IMAGE" || { echo "set the variable IMAGE_REPOSITORY"; exit 1; }
          for field in version appVersion; do
            grep -Fx "$field: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml || { echo "the tag is not the chart's $field"; exit 1; }
          done
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Let buildah make a user namespace
        if: runner.os == 'Linux'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: [ci, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: built
      - name: Write one krew manifest and one list of checksums for all platforms
        run: |
          mkdir dist
          for folder in built/*; do cp "$folder"/* dist; done
          RELEASE_URL="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME" \
            deploy/dist/index dist "${GITHUB_REF_NAME#v}"
      - name: Push one image for both architectures
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          buildah login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_PASSWORD"
          buildah manifest create offramp
          for archive in dist/*.oci.tar; do buildah manifest add offramp "oci-archive:$archive"; done
          buildah manifest push --all offramp "docker://$IMAGE:${GITHUB_REF_NAME#v}"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
