# Runs the linters and every test. A release's tag reaches it through release.yaml.
name: ci

on:
  push:
    branches: ["**"]
    tags-ignore: ["v*"]
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: .ci/run
