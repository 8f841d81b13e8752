name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt --target aarch64-apple-darwin,aarch64-unknown-linux-gnu
          rustup default 1.95.0
      - name: Install actionlint
        run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.7
      - name: Let the tests make user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # As root, it installs what it needs and runs the tests as an ordinary user too.
      - name: Test and lint
        run: sudo env "PATH=$PATH:$(go env GOPATH)/bin" "RUSTUP_HOME=$HOME/.rustup" CI=true .ci/run
      - name: Clippy for Arm
        run: sudo env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" make lint-arm
