//! The chart as real Pods, from the artefacts of `make dist`. `make test-pods` builds those, and runs these tests
//! one at a time inside the namespaces of `tests/pods/isolate`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "tests"
)]

mod installs;
mod maintenance;
mod support;
mod traffic;
mod upkeep;
