CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/offramp
export OFFRAMP_TOOLS ?= $(CACHE)/tools
export CARGO_TARGET_DIR ?= $(CACHE)/target
BIN := $(OFFRAMP_TOOLS)/bin
# The AWS provider's generated dependencies are huge, and build far sooner without optimisation.
UNOPTIMISED := github.com/aws/... github.com/openshift/... github.com/openshift-online/...
GO_FLAGS := -buildvcs=false $(foreach packages,$(UNOPTIMISED),'-gcflags=$(packages)=-N -l')
WITH_TOOLS := PATH="$(BIN):$$PATH" CGO_ENABLED=0 GOFLAGS="$(GO_FLAGS)"
GO_MODULES := proto/go tests/capi-host tests/capa-host
GENERATED := proto/go/offramp docs/api.md
# Scenarios mostly wait, so several share one lab even on two cores.
TEST_THREADS ?= 6
TESTS_WITHOUT_LAB := --test crds --test simulation --test standalone

.PHONY: build demo unit test soak bench lint generate release-check tools prerequisites

build: tools
	cargo build --locked --workspace --all-targets
	cd proto/go && $(WITH_TOOLS) go build -o $(BIN)/go-controller ./example

# make demo STAY=1 stays up for exploring.
demo: build
	@$(CARGO_TARGET_DIR)/debug/offramp-demo $(if $(STAY),--stay)

# Every test that needs no lab. It needs only cargo. Some tests run the programs, so those are built first.
unit:
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace --no-fail-fast --lib --bins $(TESTS_WITHOUT_LAB) -- --test-threads=$(TEST_THREADS) $(ONLY)

# make test ONLY=blockers runs the tests whose names contain that.
test: build
	cargo test --locked --workspace --no-fail-fast -- --test-threads=$(TEST_THREADS) $(ONLY)

soak: build
	OFFRAMP_SEEDS=1000000 cargo test --locked --workspace --test simulation
	OFFRAMP_ACCOUNTS=600 cargo test --locked --workspace --test standalone teardown::generated
	OFFRAMP_SOAK_REMOVALS=200 cargo test --locked --workspace --test scenarios -- --nocapture soak::
	OFFRAMP_FORECASTS=60 cargo test --locked --workspace --test scenarios -- --nocapture check::reality

# make bench ONLY=planner runs one group: drains, tight-budget, dead-node, slow-pods, slow-api, dry-run, mass-deletion, fleet, planner, large-cluster, teardown or leaks.
bench: tools
	cargo build --locked --workspace --release
	$(CARGO_TARGET_DIR)/release/offramp-bench $(ONLY)

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	for protos in tests/released/*/protos.binpb; do $(BIN)/buf breaking --against "$$protos" || exit 1; done
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(WITH_TOOLS) buf generate --output "$$fresh" && \
	  for path in $(GENERATED); do diff -r "$$path" "$$fresh/$$path" || { echo "stale: run make generate"; exit 1; }; done
	$(BIN)/helm lint --strict --quiet deploy/chart
	$(BIN)/shellcheck .ci/run tests/install-tools tests/release-check
	$(BIN)/ruff check --no-cache tests/moto
	$(BIN)/ruff format --no-cache --check tests/moto
	$(BIN)/mypy --config-file tests/moto/pyproject.toml tests/moto
	test -z "$$($(BIN)/gofmt -l $(GO_MODULES) | tee /dev/stderr)"
	for module in $(GO_MODULES); do (cd $$module && $(WITH_TOOLS) go vet ./...) || exit 1; done

generate: tools
	rm -rf $(GENERATED)
	$(WITH_TOOLS) buf generate
	OFFRAMP_GENERATE=1 cargo test --locked --workspace --test crds

release-check: build
	$(WITH_TOOLS) tests/release-check

tools: prerequisites
	@$(WITH_TOOLS) tests/install-tools "$(OFFRAMP_TOOLS)"

prerequisites:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or later, with rustup"; exit 1; }
	@command -v cc >/dev/null || { echo "cc is missing: install a C compiler, such as gcc"; exit 1; }
	@command -v micromamba >/dev/null || { echo "micromamba is missing: it installs Kubernetes, etcd, Go and Jaeger for the lab"; exit 1; }
