//! Watches Machines, decides each one's next step, calls a service, and writes the answer down.
//! It has no workload client, reads no Secret and knows no cloud.

mod args;
mod events;
mod fleet;
mod hooks;
mod leader;
mod metrics;
mod providers;
mod records;
mod removal;
mod scale_down;
mod shard;
mod tasks;
mod teardown;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, bail};
pub use args::Args;
use kube::Client;
use offramp::client::{DrainClient, InfraTeardownClient, NodeDeletionClient, ScalePlannerClient};
use offramp::text;
use offramp_kinds::{api::has_code, capi};
use offramp_runtime::{Program, admin};

use crate::{events::Events, metrics::Metrics, providers::Providers, removal::Timeouts};

/// What every part of the orchestrator shares.
pub(crate) struct Context {
    client: Client,
    drain: DrainClient,
    node_deletion: NodeDeletionClient,
    scale_planner: Option<ScalePlannerClient>,
    infra_teardown: Option<InfraTeardownClient>,
    teardown_timeout: Duration,
    providers: Providers,
    events: Events,
    metrics: Metrics,
    timeouts: Timeouts,
    cluster_selector: kube::core::Selector,
}

pub async fn run(args: Args, program: Program) -> anyhow::Result<()> {
    if args.insecure {
        offramp_runtime::require_loopback("--admin-listen", args.admin_listen)?;
    }
    args.namespaces
        .iter()
        .try_for_each(|namespace| text::check_name("--namespaces:", namespace))?;
    let drain = args.connect("--drain", &args.drain)?;
    let node_deletion = args.connect("--node-deletion", &args.node_deletion)?;
    let infra_teardown = args
        .infra_teardown
        .as_ref()
        .map(|url| args.connect("--infra-teardown", url))
        .transpose()?;
    let mut connections = vec![
        ("drain", drain.clone()),
        ("node-deletion", node_deletion.clone()),
    ];
    connections.extend(
        infra_teardown
            .clone()
            .map(|connection| ("infra-teardown", connection)),
    );
    let scale_planner = args
        .scale_planner
        .as_ref()
        .map(|url| args.connect("--scale-planner", url))
        .transpose()?;
    connections.extend(
        scale_planner
            .clone()
            .map(|connection| ("scale-planner", connection)),
    );
    let metrics = Metrics::new(connections);

    let client = program.kube_client().await?;
    let election = leader::Election::new(client.clone(), args.lease_duration)?;
    require_served(
        &client,
        capi::API_VERSION,
        "machines",
        "offramp needs Cluster API v1.11 or later",
    )
    .await?;
    require_served(
        &client,
        "offramp.dev/v1alpha1",
        "machineremovals",
        "install offramp's CRDs",
    )
    .await?;
    admin::serve(args.admin_listen).await?.set(true);

    let never_if_zero = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
    let context = Arc::new(Context {
        drain: DrainClient::new(drain),
        node_deletion: NodeDeletionClient::new(node_deletion),
        scale_planner: scale_planner.map(ScalePlannerClient::new),
        infra_teardown: infra_teardown.map(InfraTeardownClient::new),
        teardown_timeout: args.teardown_timeout,
        providers: Providers::new(client.clone()),
        events: Events::new(client.clone()),
        timeouts: Timeouts {
            unreachable: never_if_zero(args.unreachable_cluster_timeout),
            fallback: never_if_zero(args.fallback_after),
        },
        cluster_selector: args.cluster_selector.unwrap_or_default(),
        metrics,
        client,
    });
    let lead = async || {
        let _leading = context.metrics.leading();
        tokio::join!(
            shard::run_all(&context, &args.namespaces),
            records::expire(&context.client),
            context.metrics.follow_retries()
        );
    };
    election.run(lead, &program.shutdown).await
}

async fn require_served(
    client: &Client,
    api_version: &str,
    resource: &str,
    remedy: &str,
) -> anyhow::Result<()> {
    let listing = tokio::time::timeout(
        Duration::from_secs(30),
        client.list_api_group_resources(api_version),
    );
    match listing
        .await
        .context("the management API does not answer")?
    {
        Ok(list) if list.resources.iter().any(|served| served.name == resource) => Ok(()),
        Err(error) if !has_code(&error, 404) => {
            Err(error).context("cannot reach the management API")
        }
        _ => bail!("this cluster does not serve {resource} as {api_version}: {remedy}"),
    }
}

/// A request to the management API. kube itself would wait for ever on a silent one.
pub(crate) async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let silent = |elapsed: tokio::time::error::Elapsed| Err(kube::Error::Service(elapsed.into()));
    tokio::time::timeout(Duration::from_secs(15), request)
        .await
        .unwrap_or_else(silent)
}
