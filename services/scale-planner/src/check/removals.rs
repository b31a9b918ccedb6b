//! What would stop a Machine's removal before its drain begins: a hold, the queue, or an orchestrator that is not there.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client};
use offramp::scale_planner::v1::{Cause, Finding, Severity};
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_clusters::with_timeout;
use offramp_forecast::MAX_NODES_IN_FINDING;
use offramp_kinds::capi::{Cluster, DeletionStage, Machine, MachineDeployment, hold_blocker};
use offramp_kinds::marks::{self, Mode, pace};
use offramp_kinds::records::{Step, condition};
use offramp_kinds::{is_deleting, kubectl, reference};

use crate::plan::count_of;

/// A Cluster's Machines that are meant to be managed.
#[derive(Default)]
pub(super) struct Removals {
    cluster: Cluster,
    /// The MachineDeployment that is checked, if one is.
    pool: Option<MachineDeployment>,
    machines: Vec<Machine>,
    /// Of all its Machines, managed or not.
    machine_count: usize,
    /// It is known that no orchestrator leads.
    is_leaderless: bool,
}

impl Removals {
    pub(super) async fn read<'a>(
        client: &Client,
        cluster: &Cluster,
        pool: Option<&MachineDeployment>,
        machines: impl Iterator<Item = &'a Machine>,
    ) -> Self {
        let mut removals = Self::new(cluster, pool, machines);
        if removals.machines.iter().any(marks::has_hook) {
            let named = ListParams::default().fields(&format!("metadata.name={}", marks::LEASE));
            // Whoever may not list Leases cannot know. The deployed planner may not, and shows by running that offramp
            // is installed.
            let leases = with_timeout(Api::<Lease>::all(client.clone()).list(&named)).await;
            let is_led = |lease: &Lease| marks::leader(lease, Timestamp::now()).is_some();
            removals.is_leaderless = leases.is_ok_and(|leases| !leases.iter().any(is_led));
        }
        removals
    }

    fn new<'a>(
        cluster: &Cluster,
        pool: Option<&MachineDeployment>,
        machines: impl Iterator<Item = &'a Machine>,
    ) -> Self {
        let mut removals = Self {
            cluster: cluster.clone(),
            pool: pool.cloned(),
            ..Self::default()
        };
        for machine in machines {
            removals.machine_count += 1;
            if marks::machine_mode(cluster, pool, machine) == Some(Mode::Manage) {
                removals.machines.push(machine.clone());
            }
        }
        removals
    }

    /// The Nodes that Cluster API would drain whatever the Cluster's label says, because their Machines have no hook.
    pub(super) fn unhooked_nodes(&self) -> BTreeSet<&str> {
        let unhooked = self.machines.iter().filter(|it| !marks::has_hook(it));
        unhooked.filter_map(Machine::node_name).collect()
    }

    /// Each finding with all of its Nodes. Only the Nodes that `is_judged` count. `forecast_for` says what would hold the
    /// drain of a Node that is leaving already.
    pub(super) fn findings(
        &self,
        is_judged: impl Fn(&str) -> bool,
        forecast_for: impl Fn(&str) -> Option<Finding>,
    ) -> Vec<(Finding, BTreeSet<&str>)> {
        let nodes_where = |is_wanted: &dyn Fn(&Machine) -> bool| -> BTreeSet<&str> {
            let nodes = self
                .machines
                .iter()
                .filter(|it| is_wanted(it))
                .filter_map(Machine::node_name);
            nodes.filter(|node| is_judged(node)).collect()
        };
        let mut findings = Vec::new();
        for machine in self
            .machines
            .iter()
            .filter(|it| marks::has_effective_hold(it))
        {
            let node = machine.node_name().filter(|node| is_judged(node));
            findings.push((
                blocks(Cause::Held, hold_blocker(machine)),
                node.into_iter().collect(),
            ));
        }
        if self.is_leaderless {
            findings.push((self.without_leader(), nodes_where(&marks::has_hook)));
        }
        // One Machine without the hook may be new, or paused. An orchestrator would have given it to some.
        if !self.machines.iter().any(marks::has_hook) {
            findings.push((self.without_hooks(), nodes_where(&|it| !is_deleting(it))));
        }
        if let Some(finding) = self.queue(forecast_for) {
            let waits =
                |it: &Machine| marks::has_hook(it) && !is_deleting(it) && !pace::is_urgent(it);
            findings.push((finding, nodes_where(&waits)));
        }
        findings.retain(|(_, nodes)| !nodes.is_empty());
        for (finding, nodes) in &mut findings {
            finding.node_count = count_of(nodes.len());
            finding.nodes = nodes
                .iter()
                .take(MAX_NODES_IN_FINDING)
                .map(|it| (*it).to_owned())
                .collect();
        }
        findings
    }

    fn without_leader(&self) -> Finding {
        let cluster = reference(&self.cluster);
        let release = kubectl::command(&[
            "offramp",
            "release",
            "--cluster",
            &format!("{}/{}", cluster.namespace, cluster.name),
        ]);
        let (cause, reason) = (Cause::NotRunning, BlockerReason::ServiceFailing);
        Finding {
            severity: Severity::Blocks.into(),
            cause: cause.into(),
            reason: reason.into(),
            workload: Some(cluster),
            message: "its Machines have offramp's hook, and no orchestrator leads to take it off".to_owned(),
            remedy: format!(
                "Start the orchestrator. Or: Leave its Machines to Cluster API, with no hold, pace or surge, in the \
                 management cluster: {release}"
            ),
            doubt: "An orchestrator may be starting, and the chart's fall-back hands deleted Machines over after a while."
                .to_owned(),
            ..Finding::default()
        }
    }

    fn without_hooks(&self) -> Finding {
        let cluster = reference(&self.cluster);
        let unlabel = kubectl::on_object("label", &cluster, &[&format!("{}-", marks::MODE)]);
        Finding {
            severity: Severity::Hurts.into(),
            cause: Cause::NotRunning.into(),
            workload: Some(cluster),
            message: "it is labelled manage, but no orchestrator has put its hook on the Machines, so Cluster API would drain \
                      them with no hold, pace or surge"
                .to_owned(),
            remedy: format!(
                "Install offramp, and let it watch this Cluster. Or: Take the label off, in the management cluster: {unlabel}"
            ),
            doubt: "The label may be new, or the Cluster paused.".to_owned(),
            ..Finding::default()
        }
    }

    /// A blocked drain keeps its slot, and a Machine that was deleted earlier gets one first.
    fn queue(&self, forecast_for: impl Fn(&str) -> Option<Finding>) -> Option<Finding> {
        let pacing = pace::Pacing::of(&self.cluster, self.pool.as_ref());
        if let Some(invalid) = pacing.invalid().next().cloned() {
            let (cause, reason) = (Cause::Queued, BlockerReason::InvalidConfiguration);
            return Some(Finding {
                reason: reason.into(),
                ..in_management_cluster(blocks(cause, invalid))
            });
        }
        // A window opens by itself, so only the limits count.
        let of_pool = self
            .pool
            .as_ref()
            .zip(pacing.pool.limit)
            .and_then(|(pool, limit)| {
                let machines = Vec::from_iter(
                    self.machines
                        .iter()
                        .filter(|it| it.deployment() == pool.metadata.name.as_deref()),
                );
                stopped_queue(
                    reference(pool),
                    limit.of(|| machines.len()),
                    machines,
                    &forecast_for,
                )
            });
        let slots = pacing.cluster.limit.map(|it| it.of(|| self.machine_count));
        of_pool.or_else(|| {
            stopped_queue(
                reference(&self.cluster),
                slots?,
                self.machines.iter().collect(),
                &forecast_for,
            )
        })
    }
}

/// `paced` is the object whose limit it is, and `machines` are those that it counts.
fn stopped_queue(
    paced: ObjectRef,
    slots: usize,
    machines: Vec<&Machine>,
    forecast_for: impl Fn(&str) -> Option<Finding>,
) -> Option<Finding> {
    let deleting = machines.into_iter().filter(|it| is_deleting(*it));
    let stuck: Vec<_> = deleting
        .filter_map(|it| Some((reference(it), why_stuck(it, &forecast_for)?)))
        .collect();
    let (holder, cause) = stuck
        .iter()
        .min_by_key(|(_, it)| !it.doubt.is_empty())
        .filter(|_| stuck.len() >= slots)?;
    let sure = stuck.iter().filter(|(_, it)| it.doubt.is_empty()).count();
    let doubts = stuck.iter().map(|(_, it)| it.doubt.clone());
    Some(Finding {
        severity: Severity::Blocks.into(),
        cause: Cause::Queued.into(),
        reason: BlockerReason::Queued.into(),
        workload: Some(paced.clone()),
        related: stuck
            .iter()
            .take(10)
            .map(|(machine, _)| machine.clone())
            .collect(),
        message: format!(
            "the {} allows {} at a time, and no slot will come free by itself. {holder} is held by {}: {}",
            paced.kind,
            text::count(slots, "drain"),
            cause.reason().label(),
            cause.message
        ),
        remedy: cause.remedy.clone(),
        doubt: doubts.filter(|_| sure < slots).max().unwrap_or_default(),
        ..Finding::default()
    })
}

/// Why the deleting Machine's drain will not end by itself: what the orchestrator says on it, or else the forecast.
fn why_stuck(machine: &Machine, forecast_for: impl Fn(&str) -> Option<Finding>) -> Option<Finding> {
    if machine.deletion_stage() > DeletionStage::VolumeDetach {
        return None;
    }
    if marks::has_effective_hold(machine) {
        let doubt = "A held Machine has a slot only if its drain had begun.".to_owned();
        return Some(Finding {
            doubt,
            ..blocks(Cause::Held, hold_blocker(machine))
        });
    }
    let steps_with_a_slot = [Step::Drain.name(), Step::VolumeWait.name()];
    let shown = machine
        .condition(marks::CONDITION)
        .filter(|it| steps_with_a_slot.contains(&it.reason.as_str()));
    let blockers = shown
        .map(|it| condition::read(&it.message).0)
        .unwrap_or_default();
    let lasting = blockers.into_iter().find(|it| !it.waiting_can_help);
    let said = lasting.map(|it| in_management_cluster(blocks(Cause::Queued, it)));
    said.or_else(|| forecast_for(machine.node_name()?))
}

fn blocks(cause: Cause, blocker: Blocker) -> Finding {
    Finding {
        severity: Severity::Blocks.into(),
        cause: cause.into(),
        reason: blocker.reason,
        workload: blocker.object,
        message: blocker.message,
        remedy: blocker.remedy,
        ..Finding::default()
    }
}

/// A removal's remedies are for the management cluster unless they say otherwise, and a finding's for the workload cluster.
fn in_management_cluster(finding: Finding) -> Finding {
    let remedy = format!(
        "Unless it says otherwise, do this in the management cluster. {}",
        finding.remedy
    );
    Finding { remedy, ..finding }
}
