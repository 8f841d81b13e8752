name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  macos:
    runs-on: macos-15
    timeout-minutes: 90
    env:
      MACOSX_DEPLOYMENT_TARGET: "15.0"
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Build
        run: cargo install --locked --path . --features portable --root built
      - name: Prove confinement
        run: built/bin/bulkhead doctor && built/bin/bulkhead demo
      - uses: actions/upload-artifact@v4
        with:
          name: macos-programs
          path: built/bin

  packages:
    needs: macos
    # Linux is released even if the Mac's build fails, and then without that one's packages.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Build and pack for Linux
        run: make dist
      - uses: actions/download-artifact@v4
        if: needs.macos.result == 'success'
        with:
          name: macos-programs
          path: target/macos
      - name: Pack for macOS
        if: needs.macos.result == 'success'
        env:
          PLATFORM: aarch64-macos
          LAUNCHER: target/x86_64-unknown-linux-gnu/release/bulkhead
        run: |
          chmod +x target/macos/*
          PATH=$PWD/target/packagers/bin:$PATH scripts/dist target/macos target/dist archive wheel
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist

  # Ubuntu restricts user namespaces, so this also tries the package's AppArmor profile.
  install:
    needs: packages
    if: ${{ !cancelled() && needs.packages.result == 'success' }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - run: sudo apt-get install -y ./bulkhead_*_"$(dpkg --print-architecture)".deb
      - run: bulkhead doctor && bulkhead demo

  draft:
    needs: install
    if: ${{ !cancelled() && needs.install.result == 'success' && github.ref_type == 'tag' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          test -e "bulkhead_${GITHUB_REF_NAME#v}_amd64.deb" # The tag must be the version in Cargo.toml.
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." ./*
