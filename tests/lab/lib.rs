//! The lab: real control planes, the real reconcilers of Cluster API and its AWS provider, and real Jaeger, with
//! simulated kubelets and cloud. Everything listens on loopback, and every process is ended by the value that started
//! it.
//!
//! - A [`Lab`] is a management cluster and a workload cluster. Most tests share one.
//! - A [`Scene`] is one test's part of a lab: a namespace in each cluster, and usually a Cluster object.
//! - A "side" is `"management"` or `"workload"`, and picks the kubeconfig that a command runs with.
//! - Changes that are "laid over" a manifest are merged into it by [`api::merged`].

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a broken lab must end the test at once"
)]

pub mod api;
pub mod api_link;
pub mod apps;
pub mod audit;
pub mod aws;
pub mod capa;
mod capi;
pub mod control_plane;
pub mod install;
pub mod jaeger;
pub mod kubeadm;
mod lab;
pub mod moto;
pub mod process;
pub mod prometheus;
pub mod real_nodes;
mod records;
pub mod relay;
pub mod released;
mod scene;
pub mod sim;
pub mod tools;
pub mod traffic;
mod wait;
pub mod webhook;
pub mod webhook_service;

pub use capi::{UNVALIDATED, runs_capi_v1_14};
pub use lab::{Lab, install_crd, provider_crd};
pub use scene::{CLUSTER, Scene, provider_ref, token};
pub use wait::{eventually, seconds, stays, within};
