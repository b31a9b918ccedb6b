//! Finding out what holds each Machine, from the best source that the user may read: offramp's record, else
//! offramp's condition, else the Machine itself.
//!
//! Each kind is read once, so the number of requests does not grow with the number of Machines.

mod leaders;
mod node_previews;
mod records;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
pub(crate) use leaders::Leaders;
pub(crate) use node_previews::NodePreviews;
use offramp::{Blocker, BlockerReason, ClusterRef, Failure, ObjectRef, text};
use offramp_kinds::capi::{self, Cluster, DeletionStage, Machine};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{
    MachineRemoval, Outcome, RemovalStatus, State, Step, condition, spelled_out,
};
use offramp_kinds::{
    Decoded, creation_time, deletion_time, is_deleting, kubectl, patience, reference, time,
};
pub(crate) use records::{Records, is_finished};
use serde::Serialize;

use crate::session::Session;
use crate::source::{Search, Source};
use crate::{Ending, page, target};

/// This long after a Machine's deletion, a working orchestrator has either taken its hook off or set its condition.
/// If it has done neither, it is reported as down or overloaded.
const CONDITION_DUE: Duration = Duration::from_secs(30);
const NO_ORCHESTRATOR: &str = "no orchestrator is working on it";

/// What is known about the removal of one Machine, from whichever source could be read.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RemovalView {
    pub namespace: String,
    pub cluster: String,
    pub machine: String,
    pub node: String,
    pub managed: bool,
    pub step: String,
    /// None for a Machine that is neither being deleted nor drained ahead.
    pub since: Option<Timestamp>,
    pub blockers: Vec<Blocker>,
    pub blocker_count: usize,
    #[serde(
        skip_serializing_if = "Option::is_none",
        serialize_with = "spelled_out"
    )]
    pub record: Option<RemovalStatus>,
    /// Set if Cluster API is draining the Machine, and neither a record nor a condition of offramp's says what holds it.
    /// Only a preview of the Node can then name the pods that block; see `NodePreviews`.
    #[serde(skip)]
    pub needs_preview: Option<Arc<Decoded<Machine>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Queued,
    Running,
    NeedsPerson,
}

impl RemovalView {
    pub(crate) fn name(&self) -> String {
        target::machine_argument(&self.namespace, &self.machine)
    }

    /// A Machine behind a drain that needs a person counts as queued, because the person is needed at that drain.
    pub(crate) fn progress(&self) -> Progress {
        let needs_person =
            |it: &Blocker| !it.waiting_can_help && it.reason() != BlockerReason::Queued;
        if self.blockers.iter().any(needs_person) {
            Progress::NeedsPerson
        } else if [State::Queued.name(), State::DrainedAhead.name()].contains(&self.step.as_str())
            || self.is_waiting_to_begin()
        {
            Progress::Queued
        } else {
            Progress::Running
        }
    }

    /// Its Node is empty, and it waits to be deleted.
    pub(crate) fn is_drained_ahead(&self) -> bool {
        let is_empty = |it: &RemovalStatus| it.outcome(Step::DrainAhead) == Some(Outcome::Done);
        self.step == State::DrainedAhead.name() && self.record.as_ref().is_some_and(is_empty)
    }

    /// offramp holds the Machine, and has not yet decided whether it must queue. Nothing has been evicted. If this
    /// counted as draining, a scale-down would seem to pass its limit for a moment.
    fn is_waiting_to_begin(&self) -> bool {
        let is_at_hook = self.record.is_none() && self.step == "WaitingForPreDrainHook";
        self.managed && (self.step == State::Pending.name() || is_at_hook)
    }

    /// For blockers that no orchestrator keeps up to date.
    fn time_blockers(&mut self) {
        self.blockers = timed(std::mem::take(&mut self.blockers));
    }

    fn put_first(&mut self, blocker: Blocker) {
        self.blockers.insert(0, blocker);
        self.blocker_count += 1;
    }

    pub(crate) fn of_record(record: &MachineRemoval) -> Self {
        let (spec, status) = (&record.spec, record.status.clone().unwrap_or_default());
        Self {
            namespace: spec.namespace.clone(),
            cluster: spec.cluster.clone(),
            machine: spec.machine.clone(),
            node: status.node.clone(),
            managed: spec.mode == Mode::Manage,
            step: status.stage().to_owned(),
            since: creation_time(record),
            blockers: status.blockers.iter().map(Blocker::from).collect(),
            blocker_count: status.blocker_count as usize,
            record: Some(status),
            ..Self::default()
        }
    }
}

/// Makes the blockers that have stood past their time ones that need a person, and puts all such first.
pub(crate) fn timed(blockers: Vec<Blocker>) -> Vec<Blocker> {
    let now = Timestamp::now();
    let mut blockers = Vec::from_iter(
        blockers
            .into_iter()
            .map(|it| patience::apply_by_age(it, now)),
    );
    blockers.sort_by_key(|it| it.waiting_can_help);
    blockers
}

/// The Machines that [`Sources::in_progress`] and [`Sources::ahead`] need.
pub(crate) fn is_deleting_or_held(machine: &Machine) -> bool {
    is_deleting(machine) || marks::has_effective_hold(machine)
}

pub(crate) async fn warn_if_unattended(
    machines: impl Iterator<Item = String>,
    cluster: &ClusterRef,
    session: &Session,
) -> anyhow::Result<()> {
    if let Some(blocker) = unattended(&session.search(None, false).await?, cluster, machines).await
    {
        page::warn(&text::printable(&format!(
            "warning: {}. {}",
            blocker.message, blocker.remedy
        )));
    }
    Ok(())
}

/// Whether it is known that no orchestrator leads.
pub(crate) async fn is_leaderless(search: &Search) -> bool {
    Leaders::open(search, &Source::default())
        .await
        .are_all_absent()
}

/// What would hold the removal of the named Machines, if one has the hook and it is known that no orchestrator leads.
async fn unattended(
    search: &Search,
    cluster: &ClusterRef,
    machines: impl Iterator<Item = String>,
) -> Option<Blocker> {
    if !is_leaderless(search).await {
        return None;
    }
    let names = machines.map(|name| (cluster.namespace.clone(), name));
    let machines: Source<Machine> = search.get_each(names.collect()).await;
    let is_hooked = machines.objects().iter().any(|it| marks::has_hook(it));
    is_hooked.then(|| no_orchestrator(cluster))
}

/// How `--wait` ends: blocked once a removal needs a person, and done once none is left. None while they go on.
pub(crate) fn ending(removals: &[RemovalView]) -> Option<Ending> {
    let needs_person = removals
        .iter()
        .any(|it| it.progress() == Progress::NeedsPerson);
    (needs_person || removals.is_empty()).then(|| Ending::blocked_if(needs_person))
}

pub(crate) fn sort_as_queued(removals: &mut [RemovalView]) {
    removals.sort_by_cached_key(|it| (it.since, it.namespace.clone(), it.machine.clone()));
}

pub(crate) struct Sources {
    pub machines: Source<Machine>,
    pub clusters: Source<Cluster>,
    /// Empty where offramp is not installed, or its records may not be read.
    pub records: Source<MachineRemoval>,
    pub leaders: Leaders,
}

impl Sources {
    pub(crate) async fn open(search: &Search, machines: Source<Machine>, records: Records) -> Self {
        let clusters = match search.open_or_fall_back(|_| true).await {
            (Ok(clusters), _) => clusters,
            // Clusters are needed only to report a pause. If they cannot be listed, get those of these Machines, and do
            // without any that cannot be read.
            (Err(_), _) => {
                let clusters = machines.objects().into_iter().map(|it| it.cluster());
                let names = clusters.map(|it| (it.namespace, it.name));
                search.get_each(names.collect()).await
            }
        };
        Self::open_with(search, machines, clusters, records).await
    }

    pub(crate) async fn open_with(
        search: &Search,
        machines: Source<Machine>,
        clusters: Source<Cluster>,
        records: Records,
    ) -> Self {
        let records = records.open(search).await;
        let leaders = Leaders::open(search, &records).await;
        Self {
            machines,
            clusters,
            records,
            leaders,
        }
    }

    pub(crate) fn check_watches(&self) -> Result<(), Failure> {
        self.machines.check_watch()?;
        self.clusters.check_watch()?;
        self.records.check_watch()
    }

    /// A removal for each deleting Machine, and for each other unfinished record, in the order of the queue.
    pub(crate) fn in_progress(&self) -> Vec<RemovalView> {
        let (mut removals, records_left) = self.describe(self.machines.matching(is_deleting));
        removals.extend(records_left);
        sort_as_queued(&mut removals);
        removals
    }

    /// What would hold a removal that has not begun, by Cluster: no orchestrator for a managed one, and holds on live
    /// Machines.
    pub(crate) fn ahead(&self) -> Vec<(ClusterRef, Blocker)> {
        let are_all_absent = self.leaders.are_all_absent();
        let mut unattended = (self.clusters).matching(|it| {
            are_all_absent && marks::cluster_mode(it) == Some(Mode::Manage) && !is_deleting(it)
        });
        unattended.sort_by_key(|it| it.to_ref().to_string());
        let mut held = self
            .machines
            .matching(|it| marks::has_effective_hold(it) && !is_deleting(it));
        held.sort_by_key(|it| (it.namespace(), it.name_any()));
        let unattended = unattended
            .iter()
            .map(|it| (it.to_ref(), no_orchestrator(&it.to_ref())));
        unattended
            .chain(held.iter().map(|it| (it.cluster(), capi::hold_blocker(it))))
            .collect()
    }

    pub(crate) fn ahead_in(&self, cluster: &ClusterRef) -> Vec<Blocker> {
        let own = self.ahead().into_iter().filter(|(it, _)| it == cluster);
        own.map(|(_, blocker)| blocker).collect()
    }

    /// Returns a removal for each of `machines`, and one for each unfinished record that belongs to none of them.
    pub(crate) fn describe(
        &self,
        machines: Vec<Arc<Decoded<Machine>>>,
    ) -> (Vec<RemovalView>, Vec<RemovalView>) {
        let unfinished = self.records.matching(|it| !is_finished(it)).into_iter();
        let mut records: HashMap<_, _> = unfinished
            .map(|record| (record.spec.machine_uid.clone(), record))
            .collect();
        let clusters: HashMap<ClusterRef, _> = (self.clusters.objects().into_iter())
            .map(|cluster| (cluster.to_ref(), cluster))
            .collect();
        let leaderless = self.leaders.without_leader(self.records.namespaces());
        let are_all_absent = self.leaders.are_all_absent();
        let mut removals = Vec::new();
        for machine in machines {
            let cluster = clusters.get(&machine.cluster()).map(|it| &it.object);
            removals.push(match records.remove(&machine.uid().unwrap_or_default()) {
                Some(record) if !is_overtaken(&machine, &record, &leaderless) => {
                    with_record(machine, &record, &leaderless)
                }
                _ => without_record(machine, cluster, are_all_absent),
            });
        }
        let of_record = |record: Arc<Decoded<MachineRemoval>>| {
            let mut removal = RemovalView::of_record(&record);
            if leaderless.contains(&record.namespace().unwrap_or_default()) {
                removal.time_blockers();
            }
            removal
        };
        (removals, records.into_values().map(of_record).collect())
    }
}

/// Whether the hook has come off while no orchestrator was there to record that, as in a `fall-back`.
fn is_overtaken(machine: &Machine, record: &MachineRemoval, leaderless: &BTreeSet<String>) -> bool {
    let has_handed_over = record
        .status
        .as_ref()
        .is_some_and(|it| it.handover.is_some());
    leaderless.contains(&record.namespace().unwrap_or_default())
        && !marks::has_hook(machine)
        && !has_handed_over
}

/// `leaderless` holds the namespaces of the offramp installations that have no leader.
fn with_record(
    machine: Arc<Decoded<Machine>>,
    record: &MachineRemoval,
    leaderless: &BTreeSet<String>,
) -> RemovalView {
    let mut removal = RemovalView::of_record(record);
    removal.since = deletion_time(&*machine).or(removal.since);
    if leaderless.contains(&record.namespace().unwrap_or_default()) {
        removal.time_blockers();
        if marks::has_hook(&machine) {
            removal.put_first(held_by_offramp(&machine, NO_ORCHESTRATOR));
        }
    }
    // The record trails a new hold by some seconds, and with no leader never has it.
    if marks::has_effective_hold(&machine)
        && removal
            .blockers
            .first()
            .is_none_or(|it| it.reason() != BlockerReason::Held)
    {
        let before = removal.blockers.len();
        removal
            .blockers
            .retain(|it| it.reason() != BlockerReason::Held);
        removal.blocker_count = removal
            .blocker_count
            .saturating_sub(before - removal.blockers.len());
        removal.put_first(capi::hold_blocker(&machine));
    }
    // After a fall-back the drain service may be down, and then the record can only quote Cluster API.
    let only_quotes = removal
        .blockers
        .iter()
        .all(|it| it.reason() == BlockerReason::WaitingForClusterApi);
    let has_drained = record
        .status
        .as_ref()
        .and_then(|it| it.handover)
        .is_some_and(|it| it.drained);
    if machine.deletion_stage() == DeletionStage::Draining && only_quotes && !has_drained {
        removal.needs_preview = Some(machine);
    }
    removal
}

fn without_record(
    machine: Arc<Decoded<Machine>>,
    cluster: Option<&Cluster>,
    has_no_orchestrator: bool,
) -> RemovalView {
    let own_condition = machine.condition(marks::CONDITION);
    let mut removal = RemovalView {
        namespace: machine.cluster().namespace,
        cluster: machine.spec.cluster_name.clone(),
        machine: machine.name_any(),
        node: machine.node_name().unwrap_or_default().to_owned(),
        managed: marks::has_hook(&machine)
            || marks::own_exclusions(&machine).next().is_some()
            || own_condition.is_some(),
        since: deletion_time(&*machine),
        step: "NotDeleting".to_owned(),
        ..RemovalView::default()
    };
    let is_stranded = has_no_orchestrator && marks::has_hook(&machine);
    if !is_deleting(&*machine) {
        if marks::has_effective_hold(&machine) {
            removal.put_first(capi::hold_blocker(&machine));
        }
        if is_stranded {
            removal.put_first(no_orchestrator(&machine.cluster()));
        }
        return removal;
    }
    if let Some(shown) = own_condition {
        removal.step.clone_from(&shown.reason);
        (removal.blockers, removal.blocker_count) = condition::read(&shown.message);
        if is_stranded {
            removal.put_first(held_by_offramp(&machine, NO_ORCHESTRATOR));
        }
        return removal;
    }

    let deleting = machine
        .condition("Deleting")
        .filter(|it| it.status == "True");
    removal.step = deleting.map_or("Pending", |it| &it.reason).to_owned();
    let mut blockers = capi::machine_blockers(&machine, cluster);
    let is_paused = blockers
        .iter()
        .any(|it| it.reason() == BlockerReason::Paused);
    if marks::has_hook(&machine) && !is_paused {
        blockers.retain(|blocker| blocker.reason() == BlockerReason::Hook);
        let waited = removal
            .since
            .map(|since| time::elapsed(since, Timestamp::now()));
        if is_stranded {
            blockers.insert(0, held_by_offramp(&machine, NO_ORCHESTRATOR));
        } else if waited > Some(CONDITION_DUE) {
            let finding = "the orchestrator, which is down or overloaded, has not said why";
            blockers.insert(0, held_by_offramp(&machine, finding));
        }
    }
    removal.blocker_count = blockers.len();
    removal.blockers = timed(blockers);
    if machine.deletion_stage() == DeletionStage::Draining && !is_paused {
        removal.needs_preview = Some(machine);
    }
    removal
}

fn held_by_offramp(machine: &Machine, finding: &str) -> Blocker {
    let message = format!("offramp's hook holds the Machine, and {finding}");
    Blocker::lasting(BlockerReason::ServiceFailing, reference(machine), message)
        .with_remedy(restore_or_release(&machine.cluster()))
}

fn no_orchestrator(cluster: &ClusterRef) -> Blocker {
    let message = "no orchestrator of offramp's is running, so a Machine that has its hook cannot go, \
                   and Cluster API drains any other by itself";
    let object = ObjectRef::new("Cluster", &cluster.namespace, &cluster.name);
    Blocker::lasting(BlockerReason::ServiceFailing, object, message)
        .with_remedy(restore_or_release(cluster))
}

fn restore_or_release(cluster: &ClusterRef) -> String {
    let release = kubectl::command(&["offramp", "release", "--cluster", &cluster.to_string()]);
    format!(
        "Check offramp-orchestrator, and let kubectl offramp status say what its fall-back will do. \
         Or: Go on without it, which ends the Cluster's holds and its pace: {release}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_that_cluster_api_removes_needs_a_person_once_its_stage_has_outlasted_its_time() {
        let ago = |minutes: u64| time::earlier(Timestamp::now(), Duration::from_secs(minutes * 60));
        // How many minutes ago it was deleted and its volume wait began, and whether waiting can help.
        for (deleted, stage_began, can_help) in [(5, 4, true), (600, 29, true), (600, 31, false)] {
            let machine = serde_json::json!({
                "metadata": {"deletionTimestamp": ago(deleted)},
                "status": {
                    "conditions": [{"type": "Deleting", "status": "True", "reason": "WaitingForVolumeDetach"}],
                    "deletion": {"waitForNodeVolumeDetachStartTime": ago(stage_began)},
                },
            });
            let removal = without_record(
                Arc::new(serde_json::from_value(machine).unwrap()),
                None,
                false,
            );
            assert_eq!(
                removal.blockers[0].waiting_can_help, can_help,
                "{stage_began}"
            );
        }
    }

    #[test]
    fn a_removal_counts_as_running_only_once_it_has_begun() {
        for (managed, step, is_queued) in [
            (true, "Pending", true),
            (true, "WaitingForPreDrainHook", true),
            (true, "Queued", true),
            (true, "Drain", false),
            (false, "WaitingForPreDrainHook", false),
        ] {
            let removal = RemovalView {
                managed,
                step: step.to_owned(),
                ..RemovalView::default()
            };
            let progress = removal.progress();
            assert_eq!(matches!(progress, Progress::Queued), is_queued, "{step}");
        }
    }
}
