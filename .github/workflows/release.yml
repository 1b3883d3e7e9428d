name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  engine:
    strategy:
      fail-fast: false
      matrix:
        # A wheel needs a C library as new as its builder's. Ubuntu 22.04 has no glslc.
        include:
          - { name: cpu, os: ubuntu-22.04, options: "" }
          - { name: arm, os: ubuntu-22.04-arm, options: "" }
          - { name: cuda, os: ubuntu-22.04, options: "--cuda-arch 75,86,89,120" }
          - { name: vulkan, os: ubuntu-24.04, options: "--vulkan" }
          - { name: windows, os: ubuntu-24.04, options: "--vulkan --windows" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/engine-wheel
        with:
          name: ${{ matrix.name }}
          options: ${{ matrix.options }}
      - name: Run the demo from the wheel, with nothing else on PATH
        if: matrix.name != 'windows'
        run: |
          python -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install . dist/*.whl
          cd "$RUNNER_TEMP"
          env GRAFT_HOME="$PWD/home" PATH="$PWD/env/bin" graft demo

  draft:
    needs: engine
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-*
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
