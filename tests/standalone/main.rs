//! Tests of the programs and the repository that need no lab.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "tests"
)]

mod dependencies;
mod flags;
mod help;
mod large_fleet;
mod manual;
mod released;
mod rights;
mod teardown;
