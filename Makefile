CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/offramp
export OFFRAMP_TOOLS ?= $(CACHE)/tools
export OFFRAMP_DIST_TOOLS ?= $(CACHE)/dist-tools
# Cargo tells fresh from stale by relative paths and file times. So in a shared folder, one checkout would run another's build.
CHECKOUT := $(firstword $(shell pwd -P | cksum))
export CARGO_TARGET_DIR ?= $(CACHE)/target/$(CHECKOUT)
BIN := $(OFFRAMP_TOOLS)/bin
# The AWS provider's generated dependencies are huge, and build far sooner without optimisation.
UNOPTIMISED := github.com/aws/... github.com/openshift/... github.com/openshift-online/...
GO_FLAGS := -buildvcs=false $(foreach packages,$(UNOPTIMISED),'-gcflags=$(packages)=-N -l')
WITH_TOOLS := PATH="$(BIN):$$PATH" CGO_ENABLED=0 GOFLAGS="$(GO_FLAGS)"
GO_MODULES := proto/go tests/capi-host tests/capi-host-v1.14 tests/capa-host
GENERATED := proto/go/offramp docs/api.md
# Scenarios mostly wait, so several share one lab even on two cores.
TEST_THREADS ?= 6
TESTS_WITHOUT_LAB := --test crds --test simulation --test standalone
# The scenarios in which Cluster API's own behaviour matters most.
MAIN_SCENARIOS := removal:: dead_nodes:: hands_off:: failing_services:: scale_down:: way_out:: \
  fleet::pace:: fleet::rollouts:: surge::exits::
SCRIPTS := .ci/run tests/install-tools tests/release-check tests/pods/build-images tests/pods/isolate tests/pods/node \
  deploy/dist/build deploy/dist/image deploy/dist/index

# Where `make dist` puts the artefacts, and the repository that their chart and install.yaml pull the image from.
DIST ?= dist
IMAGE ?= offramp
# Naming the target keeps static linking away from the compiler's own plugins, which cannot be static.
TARGET = $(shell rustc --print host-tuple)
PROGRAMS = $(CARGO_TARGET_DIR)/$(TARGET)/release
ifeq ($(shell uname -s),Linux)
AS_RELEASE = CARGO_BUILD_TARGET=$(TARGET) RUSTFLAGS='-C target-feature=+crt-static'
RELEASE_PACKAGES := --workspace
dist: dist-tools
else
AS_RELEASE = CARGO_BUILD_TARGET=$(TARGET)
RELEASE_PACKAGES := --package kubectl-offramp
endif

.DEFAULT_GOAL := build
.PHONY: build demo unit test test-pods test-capi-v1.14 soak bench lint generate programs dist release-check \
  soak-simulation soak-scenarios lab-image tools dist-tools prerequisites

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

# The chart as real Pods, from the artefacts of `make dist`. It needs root; tests/pods/isolate says why.
test-pods bench lab-image: export OFFRAMP_ARTEFACTS := $(CACHE)/pods
test-pods:
	@tests/pods/isolate true
	$(MAKE) build dist DIST="$(OFFRAMP_ARTEFACTS)" IMAGE=lab.test/offramp
	$(MAKE) lab-image
	$(AS_RELEASE) tests/pods/build-images "$(OFFRAMP_ARTEFACTS)" "$(PROGRAMS)"
	tar -xzf "$(OFFRAMP_ARTEFACTS)"/kubectl-offramp-*.tar.gz -C "$(OFFRAMP_ARTEFACTS)" kubectl-offramp
	OFFRAMP_CLI="$(OFFRAMP_ARTEFACTS)/kubectl-offramp" cargo --config 'target.$(TARGET).runner="$(CURDIR)/tests/pods/isolate"' \
	  test --locked --workspace --test pods -- --ignored --test-threads=1 $(ONLY)

lab-image: tools dist-tools programs
	@tests/install-tools pods "$(OFFRAMP_TOOLS)"
	cd proto/go && $(WITH_TOOLS) go build -o $(BIN)/go-controller ./example
	mkdir -p "$(OFFRAMP_ARTEFACTS)"
	deploy/dist/image tests/pods/Containerfile "$(OFFRAMP_ARTEFACTS)/lab.oci.tar" latest \
	  $(BIN)/busybox $(BIN)/go-controller $(PROGRAMS)/offramp-lab-server

test-capi-v1.14: build
	@$(WITH_TOOLS) tests/install-tools capi-v1.14 "$(OFFRAMP_TOOLS)"
	OFFRAMP_CAPI_HOST=capi-host-v1.14 cargo test --locked --workspace --test scenarios -- \
	  --test-threads=$(TEST_THREADS) $(or $(ONLY),$(MAIN_SCENARIOS))

# The scenarios mostly wait, so the simulation runs beside them, at the lowest priority.
soak: build
	$(MAKE) --jobs=2 soak-simulation soak-scenarios

# The simulation is several times faster with its dependencies optimised. Its four tests start together and print at
# once, so that a failure shows without waiting for the longest.
soak-simulation:
	OFFRAMP_SEEDS=1000000 CARGO_PROFILE_RELEASE_OPT_LEVEL=3 nice -n 19 \
	  cargo test --locked --release --package offramp-decide --test simulation -- --nocapture --test-threads=4

soak-scenarios: build
	OFFRAMP_ACCOUNTS=600 cargo test --locked --workspace --test standalone teardown::generated
	OFFRAMP_ACCOUNTS=600 cargo test --locked --workspace --test scenarios of_generated_volumes
	OFFRAMP_SOAK_REMOVALS=200 cargo test --locked --workspace --test scenarios -- --nocapture soak::
	OFFRAMP_FORECASTS=300 cargo test --locked --workspace --test scenarios -- --nocapture check::reality
	cargo test --locked --workspace --test scenarios -- --ignored

# make bench ONLY=planner runs one group. docs/benchmarks.md lists them. ONLY=traffic has real Pods, so it needs root.
WITH_PODS = $(filter traffic,$(ONLY))
bench: tools programs $(if $(WITH_PODS),lab-image)
	$(if $(WITH_PODS),tests/pods/isolate) $(PROGRAMS)/offramp-bench $(ONLY)

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	for protos in tests/released/*/protos.binpb; do $(BIN)/buf breaking --against "$$protos" || exit 1; done
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(WITH_TOOLS) buf generate --output "$$fresh" && \
	  for path in $(GENERATED); do diff -r "$$path" "$$fresh/$$path" || { echo "stale: run make generate"; exit 1; }; done
	$(BIN)/helm lint --strict --quiet deploy/chart
	$(BIN)/shellcheck $(SCRIPTS)
	$(WITH_TOOLS) actionlint .github/workflows/*.yaml
	$(BIN)/cargo-deny --workspace --locked check --hide-inclusion-graph licenses bans sources
	$(BIN)/ruff check --no-cache tests/moto
	$(BIN)/ruff format --no-cache --check tests/moto
	$(BIN)/mypy --config-file tests/moto/pyproject.toml tests/moto
	test -z "$$($(BIN)/gofmt -l $(GO_MODULES) | tee /dev/stderr)"
	for module in $(GO_MODULES); do (cd $$module && $(WITH_TOOLS) go vet ./...) || exit 1; done

generate: tools
	rm -rf $(GENERATED)
	$(WITH_TOOLS) buf generate
	OFFRAMP_GENERATE=1 cargo test --locked --workspace --test crds

programs: prerequisites
	$(AS_RELEASE) cargo build --locked $(RELEASE_PACKAGES) --release

dist: programs
	deploy/dist/build "$(PROGRAMS)" "$(DIST)" "$(IMAGE)"

release-check: build dist
	@tests/install-tools registry "$(OFFRAMP_DIST_TOOLS)"
	$(WITH_TOOLS) tests/release-check "$(abspath $(DIST))"
	$(MAKE) test-pods

tools: prerequisites
	@$(WITH_TOOLS) tests/install-tools lab "$(OFFRAMP_TOOLS)"

dist-tools: prerequisites
	@tests/install-tools dist "$(OFFRAMP_DIST_TOOLS)"

prerequisites:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or later, with rustup"; exit 1; }
	@command -v cc >/dev/null || { echo "cc is missing: install a C compiler, such as gcc"; exit 1; }
	@command -v micromamba >/dev/null || { echo "micromamba is missing: it installs the programs of the lab, and those that pack a release"; exit 1; }
