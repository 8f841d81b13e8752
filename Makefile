.PHONY: bench build demo dist fuzz install lint test test-agents

E2E := cargo test --locked --workspace --features agents --test e2e
# Root runs the end-to-end tests a second time, as an ordinary user.
AS_USER := $(if $(filter 0,$(shell id -u)),--config 'target."cfg(unix)".runner="$(CURDIR)/tests/as-user"')

demo: build
	target/debug/bulkhead demo

build:
	@scripts/prerequisites build
	cargo build --locked --workspace

install:
	@scripts/prerequisites build
	cargo install --locked --path .

dist:
	@scripts/prerequisites build dist
	cargo build --locked --release
	scripts/dist "$${CARGO_TARGET_DIR:-target}/release" target/dist

test:
	@scripts/prerequisites build test
	cargo test --locked --workspace --features agents -- --skip agents::
	$(if $(AS_USER),$(E2E) $(AS_USER) -- --skip agents::)

test-agents:
	@scripts/prerequisites build test
	tests/agents/install
	$(E2E) agents::
	$(if $(AS_USER),$(E2E) $(AS_USER) agents::)

bench:
	@scripts/prerequisites build bench
	cargo build --locked --release
	python3 tests/bench/bench.py --bin target/release

FUZZ_SECONDS ?= 300
fuzz:
	@scripts/prerequisites build
	cargo install --locked --root target/fuzz --version 0.13.2 cargo-fuzz
	mkdir -p target/fuzz/corpus
	cp tests/fuzz/manifest.toml target/fuzz/Cargo.toml
	cp Cargo.lock target/fuzz
	target/fuzz/bin/cargo-fuzz run --fuzz-dir target/fuzz --target-dir target/fuzz --sanitizer none \
		gateway target/fuzz/corpus -- -max_total_time=$(FUZZ_SECONDS) -max_len=600

lint: target/linters
	@scripts/prerequisites build
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features agents -- -D warnings
	target/linters/bin/ruff check
	target/linters/bin/ruff format --check
	target/linters/bin/mypy
	target/linters/bin/shellcheck .ci/run scripts/dist scripts/prerequisites tests/as-user tests/agents/install \
		tests/bench/*.sh tests/fixtures/clients/*.sh launcher/src/verify/*.sh \
		examples/python-gateway/generate examples/python-gateway/project/pay.sh

target/linters: scripts/linters.txt
	@scripts/prerequisites lint
	python3 -m venv $@
	$@/bin/pip install --quiet --requirement $<
	@touch $@
