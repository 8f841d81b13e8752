.PHONY: bench build demo dist fuzz install lint lint-arm lint-macos lint-rust lint-scripts test test-agents \
	test-agents-native test-agents-portable test-compat test-hosts test-interpreter test-native test-portable test-root test-unit

E2E := cargo test --locked --workspace --features agents --test e2e
LINUX := $(filter Linux,$(shell uname))
# A Mac has only the portable engine.
FEATURES ?= $(if $(LINUX),,portable)
# Root runs the end-to-end tests as an ordinary user, and then again as itself those in which its rights could matter.
AS_ROOT := alone::confinement:: confinement:: faults:: forbidden_files:: grants:: limits:: portable:: services:: start:: view::
# These need programs that their own targets install.
PLAIN := --skip agents:: --skip compat::
AS_USER := $(if $(filter 0,$(shell id -u)),--config 'target."cfg(unix)".runner="$(CURDIR)/tests/as-user"')

demo: build
	target/debug/bulkhead demo

build:
	@scripts/prerequisites build
	cargo build --locked --features "$(FEATURES)"

install:
	@scripts/prerequisites build
	cargo install --locked --path . --features "$(FEATURES)"

ARCH := $(shell uname -m)
ARCHES ?= x86_64 aarch64
release = $${CARGO_TARGET_DIR:-target}/$(1)-unknown-linux-gnu/release

# This host's own programs are always built, since they print the manual page for every package.
dist: target/packagers
	@scripts/prerequisites build dist
	for arch in $(sort $(ARCH) $(ARCHES)); do scripts/cross $$arch --release --features portable-cross || exit; done
	rm -rf target/dist
	for arch in $(ARCHES); do \
		PATH="$(CURDIR)/target/packagers/bin:$$PATH" PLATFORM=$$arch-linux LAUNCHER="$(call release,$(ARCH))/bulkhead" \
			scripts/dist "$(call release,$$arch)" target/dist archive deb wheel || exit; \
	done

ENGINES := $(if $(LINUX),native) portable

test:
	@scripts/prerequisites build test
	@tests/stages test-unit test-interpreter $(ENGINES:%=test-%) $(if $(AS_USER),test-root)

test-unit:
	cargo test --locked --workspace --features agents --lib --no-fail-fast

test-interpreter:
	cargo test --locked --workspace --features agents --test interpreter

test-native:
	E2E_ENGINE=native $(E2E) $(AS_USER) -- $(PLAIN)

test-portable:
	E2E_ENGINE=portable $(E2E) $(AS_USER) -- $(PLAIN) $$(tests/skipped)

test-root:
	E2E_ENGINE=native $(E2E) -- $(PLAIN) $(AS_ROOT)

test-agents:
	@scripts/prerequisites build test
	tests/agents/install
	@tests/stages $(ENGINES:%=test-agents-%)

test-agents-native:
	E2E_ENGINE=native $(E2E) $(AS_USER) -- agents::

test-agents-portable:
	E2E_ENGINE=portable $(E2E) $(AS_USER) -- agents:: $$(tests/skipped)

# Slow comparisons of real tools in the box and on the host. CI has no time for them.
test-compat:
	@scripts/prerequisites build test compat
	tests/agents/install compat
	E2E_ENGINE=native $(E2E) $(AS_USER) -- compat::

# The packages on other hosts, most of them emulated. It needs root, and CI has no time for it.
HOSTS := machine aarch64-6.1 aarch64-6.12 x86_64-6.1 x86_64-6.12 packages
test-hosts: dist
	@scripts/prerequisites hosts
	for arch in $(ARCHES); do scripts/cross $$arch --test e2e || exit; done
	tests/hosts/cargo-install
	$(MAKE) --keep-going --jobs 2 --output-sync $(HOSTS:%=host-%)

host-machine host-packages: host-%:
	tests/hosts/$*

host-%:
	tests/hosts/kernel $(subst -, ,$*)

bench:
	@scripts/prerequisites build bench
	tests/bench/peers/install
	cargo build --locked --release --bins --example decider-bench --example scan-bench
	target/release/examples/decider-bench >target/decider-rows.jsonl
	target/release/examples/scan-bench "$${CARGO_HOME:-$$HOME/.cargo}/registry/src" >>target/decider-rows.jsonl
	python3 tests/bench/bench.py --bin target/release --decider-rows target/decider-rows.jsonl
	python3 tests/bench/fleet.py --bin target/release

FUZZ_SECONDS ?= 300
fuzz:
	@scripts/prerequisites build
	cargo install --locked --root target/fuzz --version 0.13.2 cargo-fuzz
	mkdir -p target/fuzz/corpus
	cp tests/fuzz/manifest.toml target/fuzz/Cargo.toml
	cp Cargo.lock target/fuzz
	target/fuzz/bin/cargo-fuzz run --fuzz-dir target/fuzz --target-dir target/fuzz --sanitizer none \
		gateway target/fuzz/corpus -- -max_total_time=$(FUZZ_SECONDS) -max_len=600

lint: lint-rust lint-macos lint-scripts

lint-rust:
	@scripts/prerequisites build
	cargo fmt --all --check
	rustfmt --edition 2024 --check *-svc/spec.rs
	python3 scripts/layout.py check
	cargo clippy --locked --workspace --all-targets --features agents -- -D warnings

lint-macos:
	@scripts/prerequisites build
	scripts/check-target aarch64-apple-darwin

# It needs rustup, so only the Linux workflow runs it.
lint-arm:
	@scripts/prerequisites build
	scripts/check-target aarch64-unknown-linux-gnu

lint-scripts: target/linters target/page-linters target/actionlint
	PATH="$$PATH:target/actionlint/bin:target/linters/bin" actionlint
	target/page-linters/node_modules/.bin/tsc --project tools/console
	cd tools/console && ../../target/page-linters/node_modules/.bin/biome ci --error-on-warnings
	target/linters/bin/ruff check
	target/linters/bin/ruff format --check
	target/linters/bin/mypy
	target/linters/bin/shellcheck --external-sources .ci/run deploy/deb/p* tests/hosts/[ckmp]* tests/hosts/guest/[iku]* tests/hosts/guest/machine \
		scripts/check-target scripts/cross scripts/dist scripts/prerequisites tests/as-user tests/agents/install \
		tests/skipped tests/stages tests/fixtures/stored/make tests/bench/*.sh tests/bench/peers/install tests/fixtures/clients/*.sh tools/verify/src/*.sh \
		examples/python-gateway/generate examples/python-gateway/project/pay.sh

target/linters target/packagers: target/%: scripts/%.txt
	@scripts/prerequisites venv
	python3 -m venv $@
	$@/bin/pip install --quiet --requirement $<
	@touch $@

target/page-linters:
	@scripts/prerequisites lint
	npm install --prefix $@ --ignore-scripts --no-audit --no-fund --loglevel=error @biomejs/biome@2.6.11 typescript@7.1.2

target/actionlint:
	command -v actionlint || micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge actionlint
	@mkdir -p $@
