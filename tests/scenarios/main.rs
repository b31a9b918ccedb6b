//! End-to-end scenarios, with offramp's programs as separate processes.
//!
//! Each test sets up a `Scene` of the lab (`tests/lab`), starts the programs that it needs, and checks the outcome in
//! the objects, the records and the audit logs. By convention, Machine `old` is the one that is removed, and Machine
//! `spare` takes its pods. `spare` is usually created last, so that the pods start on `old`.
//!
//! In the audit logs, `capi-host` is Cluster API, and the agents that contain `offramp` are the programs under test.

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
mod last_steps;
mod maintenance;
mod outages;
mod own_troubles;
mod refused_writes;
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
mod teardown_volumes;
mod way_out;
