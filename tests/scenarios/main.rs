//! End-to-end scenarios, with offramp's programs as separate processes.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "tests"
)]

mod bad_input;
mod bad_objects;
mod blockers;
mod check;
mod cli;
mod clients;
mod control_plane;
mod dead_nodes;
mod drain_view;
mod failing_services;
mod fleet;
mod gitops;
mod hands_off;
mod outages;
mod own_troubles;
mod released;
mod removal;
mod rivals;
mod scale_down;
mod scale_down_troubles;
mod security;
mod soak;
mod streams;
mod support;
mod surge;
mod teardown_cluster;
mod way_out;
