//! `fall-back`: while no orchestrator leads, takes offramp's hook off deleting Machines, so that Cluster API drains
//! them. The chart's CronJob runs it.
//!
//! It lifts no restriction, and leaves Clusters, live Machines and records as they are. To a leader that comes back,
//! such a Machine is like any other whose hook somebody has removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client, ResourceExt};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{WorkloadClusters, explain, find_node, request, with_timeout};
use offramp_kinds::api::is_stale;
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment};
use offramp_kinds::marks::{self, Pin, SHARD};
use offramp_kinds::node::NodeExt;
use offramp_kinds::records::{MachineRemoval, RemovalStatus};
use offramp_kinds::{reference, time};
use serde::Serialize;

use super::leaderless::Sighting;
use super::scope::{PASSES, PATCHES_AT_ONCE, Scope};
use super::stays::{self, NodeFinding, Shard, Verdict};
use super::surges;
use crate::{Ending, session::Session};

pub(crate) const ORCHESTRATOR: &str = "offramp-orchestrator";

/// If no orchestrator leads, let Cluster API drain the deleted Machines that nothing restricts
#[derive(clap::Args)]
#[command(
    after_help = "Give offramp's own namespace with -n.\n\nExample:\n  kubectl offramp fall-back -n offramp-system"
)]
pub(crate) struct Args {
    /// How long there must have been no leader
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = time::parse_duration)]
    after: Duration,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    leaderless: bool,
    handed_over: BTreeSet<String>,
    /// Each Machine that keeps its hook, and why.
    staying: BTreeMap<String, &'static str>,
    /// Each Machine or namespace that met an error.
    failed: BTreeMap<String, String>,
    warnings: Vec<String>,
}

enum Attempt {
    HandedOver {
        loses_deadline: bool,
    },
    Stays(&'static str),
    /// The Machine has changed since it was judged, perhaps by a hold.
    Outdated,
}

struct FallBack {
    workloads: Arc<WorkloadClusters>,
    records: Api<MachineRemoval>,
    lease: Sighting,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let (client, home) = (session.client().await?, session.namespace().await?);
    let lease = Sighting::take(&client, &home).await?;
    let shard = read_shard(&client, &home).await?;
    let mut outcome = Outcome {
        leaderless: lease.proves_no_leader_for(args.after).await?,
        ..Outcome::default()
    };
    if outcome.leaderless {
        let fall_back = FallBack {
            workloads: session.workloads().await?.clone(),
            records: Api::namespaced(client, &home),
            lease,
        };
        fall_back.hand_over_shard(&shard, &mut outcome).await;
    }

    session.show(&outcome, |page, outcome| {
        let after = time::brief(args.after);
        if !outcome.leaderless {
            return page.line(&format!(
                "An orchestrator has led within {after}, so nothing was changed. --after sets that time."
            ));
        }
        let machines = text::count(outcome.handed_over.len(), "Machine");
        page.line(&format!(
            "No orchestrator has led for {after}. {machines} handed to Cluster API."
        ));
        for machine in &outcome.handed_over {
            page.hanging("Handed over: ", machine);
        }
        for (machine, why) in &outcome.staying {
            page.hanging("Stays: ", &format!("{machine}, because {why}"));
        }
        for (object, cause) in &outcome.failed {
            page.hanging("Failed: ", &format!("{object}: {cause}"));
        }
        for warning in &outcome.warnings {
            page.hanging("Warning: ", warning);
        }
    })?;
    let failed = outcome.failed.len();
    anyhow::ensure!(
        failed == 0,
        "{} failed; the rest is done",
        text::count(failed, "object")
    );
    Ok(Ending::Done)
}

/// It is read from the cluster, so that a run by hand cannot reach into a shard whose orchestrator is well.
async fn read_shard(client: &Client, home: &str) -> anyhow::Result<Shard> {
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), home);
    let doing = format!(
        "reading which Clusters are this installation's, from {SHARD} on ServiceAccount {home}/{ORCHESTRATOR}"
    );
    let account = request(&doing, accounts.get(ORCHESTRATOR)).await?;
    let shard = account
        .annotations()
        .get(SHARD)
        .context("the chart sets that annotation, and it is missing");
    shard
        .and_then(|shard| Ok(serde_json::from_str(shard)?))
        .context(doing)
}

impl FallBack {
    async fn hand_over_shard(&self, shard: &Shard, outcome: &mut Outcome) {
        let selector = Some(shard.cluster_selector.trim()).filter(|it| !it.is_empty());
        let named = shard
            .namespaces
            .iter()
            .map(|namespace| Some(namespace.as_str()));
        for namespace in named.chain(shard.namespaces.is_empty().then_some(None)) {
            if let Err(failure) = self.hand_over_namespace(namespace, selector, outcome).await {
                outcome.failed.insert(
                    namespace.unwrap_or("all namespaces").to_owned(),
                    failure.message,
                );
            }
        }
    }

    async fn hand_over_namespace(
        &self,
        namespace: Option<&str>,
        selector: Option<&str>,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        for pass in 1..=PASSES {
            let scope =
                Scope::select(self.workloads.management().clone(), namespace, selector).await?;
            let attempts: Vec<_> = stream::iter(scope.hooked_removals().await?)
                .map(async |(cluster, pool, machine)| {
                    (
                        self.hand_over(&cluster, pool.as_ref(), &machine).await,
                        machine,
                    )
                })
                .buffer_unordered(PATCHES_AT_ONCE)
                .collect()
                .await;
            let mut handed_over = Vec::new();
            let mut is_settled = true;
            for (attempt, machine) in attempts {
                let name = reference(&machine).to_string();
                outcome.staying.remove(&name);
                outcome.failed.remove(&name);
                match attempt {
                    Ok(Attempt::HandedOver { loses_deadline }) => {
                        let warning = format!(
                            "the hard deadline of {name} no longer applies, because Cluster API has none"
                        );
                        outcome.warnings.extend(loses_deadline.then_some(warning));
                        outcome.handed_over.insert(name);
                        handed_over.push(machine);
                    }
                    Ok(Attempt::Stays(why)) => {
                        outcome.staying.insert(name, why);
                    }
                    Ok(Attempt::Outdated) if pass < PASSES => is_settled = false,
                    Ok(Attempt::Outdated) => {
                        outcome.failed.insert(name, "it keeps changing".to_owned());
                    }
                    Err(failure) => {
                        outcome.failed.insert(name, failure.message);
                    }
                }
            }
            outcome
                .warnings
                .extend(surges::end(&handed_over, self.workloads.clone()).await);
            if is_settled {
                break;
            }
        }
        Ok(())
    }

    async fn hand_over(
        &self,
        cluster: &Cluster,
        pool: Option<&MachineDeployment>,
        machine: &Machine,
    ) -> Result<Attempt, Failure> {
        if let Verdict::Stays(why) = self.judge(cluster, pool, machine).await? {
            return Ok(Attempt::Stays(why));
        }
        if !self.lease.is_current().await? {
            return Ok(Attempt::Stays("an orchestrator is back"));
        }
        let client = self.workloads.management();
        let patch = marks::annotation_patch(machine, vec![(marks::HOOK, None)], Pin::Version);
        match with_timeout(marks::send_patch(client, machine, &patch)).await {
            Ok(()) => {}
            Err(error) if is_stale(&error) => return Ok(Attempt::Outdated),
            Err(error) => return Err(explain("taking the hook off", &error)),
        }
        if machine.condition(marks::CONDITION).is_some() {
            // It names blockers that are out of date. The Machine goes whether or not this works.
            let _ = with_timeout(marks::remove_condition(client, machine)).await;
        }
        let loses_deadline = stays::loses_deadline(cluster, machine);
        Ok(Attempt::HandedOver { loses_deadline })
    }

    async fn judge(
        &self,
        cluster: &Cluster,
        pool: Option<&MachineDeployment>,
        machine: &Machine,
    ) -> Result<Verdict, Failure> {
        if let Some(verdict) = stays::by_machine(cluster, machine) {
            return Ok(verdict);
        }
        let node_name = machine.node_name().unwrap_or_default();
        let uid = machine.uid().unwrap_or_default();
        let record = request("reading its record", self.records.get_opt(&uid)).await?;
        let record: RemovalStatus = record.and_then(|record| record.status).unwrap_or_default();
        let read_node = async {
            let target = self
                .workloads
                .resolve_shared(Some(&cluster.to_ref()))
                .await?;
            find_node(
                &target.workload.client,
                node_name,
                &machine.spec.provider_id,
            )
            .await
        };
        // Asking a cluster that is cut off would only hold up the Machines of others.
        let node = match cluster.is_probe_failing() {
            true => None,
            false => Some(read_node.await),
        };
        let node = match node {
            Some(Ok(Some(node))) if node.interruption().is_none() => NodeFinding::Present,
            Some(Ok(_)) => NodeFinding::Going,
            Some(Err(failure)) if failure.reason == ErrorReason::TargetMismatch => {
                NodeFinding::Mismatch
            }
            _ => NodeFinding::Unreadable,
        };
        Ok(stays::by_node(cluster, pool, machine, &record, node))
    }
}
