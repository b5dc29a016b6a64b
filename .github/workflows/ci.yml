name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux (Vulkan, lavapipe)
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt
      - run: .ci/run

  native:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macOS (Metal), os: macos-15, backend: metal }
          # The runner has no GPU, so DX12 offers WARP, Microsoft's software adapter.
          - { name: "Windows (DX12, WARP)", os: windows-2025, backend: dx12 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      CARGO_INCREMENTAL: "0"
      WGPU_BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal --no-self-update
      - run: cargo test --locked --no-run
      - name: List the adapters
        run: target/debug/nilgrad devices
        shell: bash
      - run: cargo test --locked --no-fail-fast
