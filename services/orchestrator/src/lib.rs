//! Watches Machines and NodeMaintenances, decides each one's next step, calls a service, and writes the answer down.
//! It has no workload client, reads no Secret and knows no cloud.
//!
//! Imports go one way:
//!
//! ```text
//! shard ──→ act ──→ watch ───→ offramp-decide
//!            └────→ report ──→ offramp-kinds
//! ```
//!
//! `watch` keeps the caches. `offramp-decide` is pure. `act` runs a task for each object, which asks it
//! what to do and does that. `report` turns records into Events and metrics.

mod act;
mod args;
mod leader;
mod report;
mod shard;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
pub use args::Args;
use kube::Client;
use offramp::client::{
    Connection, DrainClient, InfraTeardownClient, NodeDeletionClient, ScalePlannerClient,
};
use offramp::text;
use offramp_decide::removal::Settings;
use offramp_kinds::records::MachineRemoval;
use offramp_runtime::{Program, admin};

use crate::act::Context;
use crate::leader::Election;
use crate::report::{Events, Metrics};
use crate::watch::Providers;

pub async fn run(args: Args, program: Program) -> anyhow::Result<()> {
    if args.insecure {
        offramp_runtime::require_loopback("--admin-listen", args.admin_listen)?;
    }
    for namespace in &args.namespaces {
        text::check_name("--namespaces:", namespace)?;
    }
    let mut connections = Vec::new();
    let mut connect = |service: &'static str, url: &str| -> anyhow::Result<Connection> {
        let connection = args.connect(&format!("--{service}"), url)?;
        connections.push((service, connection.clone()));
        Ok(connection)
    };
    let drain = connect("drain", &args.drain)?;
    let node_deletion = connect("node-deletion", &args.node_deletion)?;
    let mut if_given = |service, url: Option<&str>| url.map(|it| connect(service, it)).transpose();
    let infra_teardown = if_given("infra-teardown", args.infra_teardown.as_deref())?;
    let scale_planner = if_given("scale-planner", args.scale_planner.as_deref())?;

    let election = Election::new(&program, args.lease_duration).await?;
    let client =
        offramp_kinds::client::with_limits(Client::try_from(program.kube_config().await?)?);
    let has_crds = watch::is_served::<MachineRemoval>(&client)
        .await
        .context("cannot reach the management API")?;
    anyhow::ensure!(
        has_crds,
        "this cluster does not serve machineremovals: install offramp's CRDs"
    );

    let never_if_zero = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
    let context = Arc::new(Context {
        drain: DrainClient::new(drain),
        node_deletion: NodeDeletionClient::new(node_deletion),
        scale_planner: scale_planner.map(ScalePlannerClient::new),
        infra_teardown: infra_teardown.map(InfraTeardownClient::new),
        removal_settings: Settings {
            fallback_after: never_if_zero(args.fallback_after),
            unreachable_cluster_timeout: never_if_zero(args.unreachable_cluster_timeout),
        },
        teardown_timeout: args.teardown_timeout,
        providers: Providers::new(client.clone()),
        events: Events::new(client.clone()),
        metrics: Arc::new(Metrics::new(connections)),
        client,
    });
    let probes = admin::serve(args.admin_listen).await?;
    probes.readiness.set(true);

    let selector = args.cluster_selector.unwrap_or_default();
    let lead = async || {
        let _leading = context.metrics.leading();
        shard::run_all(&context, &args.namespaces, &selector).await;
    };
    tokio::select! {
        ended = election.run(lead, &probes.liveness, &program.shutdown) => ended,
        never = context.metrics.refresh() => never,
    }
}
