//! `why` for a MachineDeployment: how far its rollout or scale-down is, and what holds it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::{Timestamp, Unit};
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, text};
use offramp_kinds::capi::{self, Machine, MachineDeployment, MachineSet};
use offramp_kinds::records::{MachineRemoval, State};
use offramp_kinds::{is_deleting, marks, time};
use serde::Serialize;

use super::{render, rollout_end};
use crate::Ending;
use crate::blockers;
use crate::page::Page;
use crate::removals::{
    NodePreviews, Progress, Records, RemovalView, Sources, is_finished, sort_as_queued,
};
use crate::session::Session;
use crate::source::{Search, Source};
use crate::target::Target;
use crate::watch::{self, Answer, Facts, Follow};

/// How far back removals count as done, if Cluster API does not say when the present change began.
const RECENTLY: Duration = Duration::from_secs(24 * 3600);
const NAMES_SHOWN: usize = 4;
const CAUSES_SHOWN: usize = 10;

/// Each list holds names of Machines.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Rollout {
    namespace: String,
    machine_deployment: String,
    cluster: String,
    replicas: i32,
    done_since: Timestamp,
    done: Vec<String>,
    draining: Vec<String>,
    queued: Vec<String>,
    blocked: Vec<String>,
    /// Drained ahead, and not deleted yet.
    drained: Vec<String>,
    /// Out of date, and not touched yet.
    to_come: Vec<String>,
    /// Up to date, and not available.
    starting: Vec<String>,
    /// Only `--wait` finds that out.
    #[serde(skip)]
    is_complete: bool,
    causes: Vec<Cause>,
    /// What would hold the removal of a Machine that is not deleted yet.
    ahead: Vec<Blocker>,
    invalid_settings: Vec<Blocker>,
    removals: Vec<RemovalView>,
}

/// The blockers that have one reason and one budget, hook, finalizer or workload behind them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Cause {
    /// The first of them.
    blocker: Blocker,
    machines: Vec<String>,
}

pub(super) async fn show(
    session: &Session,
    search: Search,
    target: &Target,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let waits = follow == Follow::Wait;
    let current = target.namespace_or_current(session).await?;
    let pools = search
        .open_named::<MachineDeployment>(&target.name, &current)
        .await?;
    let found = pools.namespaces().collect();
    let namespace = target.choose_namespace(found, &current)?;
    let pool = || {
        let pool = pools.latest(|it| it.namespace().as_ref() == Some(&namespace));
        pool.ok_or_else(|| {
            let message = format!(
                "MachineDeployment {namespace}/{} does not exist",
                target.name
            );
            Failure::new(ErrorReason::SetNotFound, message)
        })
    };
    // Fail now if it does not exist, before anything else is read.
    pool()?;

    let search = search.within(&namespace);
    let of_pool = search.labelled(capi::DEPLOYMENT_NAME_LABEL, &target.name);
    let machines = of_pool.open_required(|_: &Machine| true).await?;
    let sets = match waits {
        true => Some(of_pool.open_required(|_: &MachineSet| true).await?),
        false => None,
    };
    // Records from an earlier release do not name their MachineDeployment, so the unfinished are matched by Machine.
    let sources = Sources::open(&search, machines, Records::Unfinished).await;
    let records = Records::OfMachineDeployment(target.name.clone())
        .open(&search)
        .await;
    let previews = NodePreviews::new(session.workloads().await?.clone());
    let (last_busy, change_began) = (Cell::new(Timestamp::now()), Cell::new(None));
    let build_answer = async || {
        sources.check_watches()?;
        records.check_watch()?;
        pools.check_watch()?;
        sets.iter().try_for_each(Source::check_watch)?;
        let (pool, machines, now) = (pool()?, sources.machines.objects(), Timestamp::now());
        let cluster = sources.clusters.latest(|it| it.to_ref() == pool.cluster());
        let cluster = cluster.as_ref().map(|it| &it.object);
        // Cluster API forgets the start once the change is over.
        change_began.set(start_of_change(&pool).or(change_began.get()));
        let mut rollout = Rollout::of(&pool, change_began.get(), &sources, &records, now);
        rollout.invalid_settings = marks::invalid_pool_settings(&pool, cluster);
        previews.explain(&mut rollout.removals).await;
        let mut others = rollout_end::blockers(&pool, cluster, &machines, now);
        let waits_for_deletion = |it: &RemovalView| {
            it.record
                .as_ref()
                .is_some_and(|it| it.ahead && it.state() != State::Draining)
        };
        let is_idle = others.is_empty() && rollout.removals.iter().all(waits_for_deletion);
        let is_complete =
            |sets: &Source<_>| rollout_end::is_complete(&pool, &sets.objects(), &machines);
        rollout.is_complete =
            is_idle && rollout.removals.is_empty() && sets.as_ref().is_some_and(is_complete);
        let waits_for_window = rollout
            .removals
            .iter()
            .flat_map(|it| &it.blockers)
            .any(|it| it.reason() == BlockerReason::WindowClosed);
        if pool.is_observed() && (!is_idle || waits_for_window) {
            last_busy.set(now);
        } else if !pool.is_observed() || (waits && !rollout.is_complete) {
            others.push((
                target.name.clone(),
                rollout_end::stall(&pool, cluster, last_busy.get(), now),
            ));
        }
        rollout.group_by_progress(others);
        Ok(rollout)
    };
    watch::follow(session, follow, build_answer).await
}

impl Rollout {
    fn of(
        pool: &MachineDeployment,
        change_began: Option<Timestamp>,
        sources: &Sources,
        records: &Source<MachineRemoval>,
        now: Timestamp,
    ) -> Self {
        let machines = sources.machines.objects();
        let existing: BTreeSet<_> = machines.iter().filter_map(|it| it.uid()).collect();
        let unfinished = sources.records.matching(|it| !is_finished(it));
        let recorded: BTreeSet<_> = unfinished
            .iter()
            .map(|it| it.spec.machine_uid.clone())
            .collect();
        let (leaving, staying): (Vec<_>, Vec<_>) = machines
            .into_iter()
            .partition(|it| is_deleting(&**it) || recorded.contains(&it.uid().unwrap_or_default()));
        let names = |is_wanted: fn(&Machine) -> bool| {
            staying
                .iter()
                .filter(|it| is_wanted(it))
                .map(|it| it.name_any())
                .collect()
        };

        // Rounded to the hour, so that `--watch` does not see the answer change every second.
        let recently = time::earlier(now, RECENTLY);
        let recently = recently.round(Unit::Hour).unwrap_or(recently);
        let done_since = change_began.unwrap_or(recently);
        let gone = records.matching(|record| {
            let ended = record
                .status
                .as_ref()
                .and_then(|it| it.completion_time.as_ref());
            !existing.contains(&record.spec.machine_uid)
                && ended.is_none_or(|ended| ended.0 >= done_since)
        });
        let mut done: Vec<_> = gone.iter().map(|it| it.spec.machine.clone()).collect();
        done.sort();

        // A Machine that is gone counts as done. But its removal can still hold up the next drain, as while the moved
        // pods are not Ready, so an unfinished record is listed too.
        let (mut removals, _) = sources.describe(leaving);
        let unfinished = gone.iter().filter(|it| !is_finished(it));
        removals.extend(unfinished.map(|record| RemovalView::of_record(record)));
        sort_as_queued(&mut removals);
        Self {
            namespace: pool.namespace().unwrap_or_default(),
            machine_deployment: pool.name_any(),
            cluster: pool.spec.cluster_name.clone(),
            replicas: pool.spec.replicas,
            to_come: names(Machine::is_outdated),
            starting: names(rollout_end::is_starting),
            ahead: sources.ahead_in(&pool.cluster()),
            done_since,
            done,
            removals,
            ..Self::default()
        }
    }

    /// `others` are the blockers of no removal, each with what it holds.
    fn group_by_progress(&mut self, others: Vec<(String, Blocker)>) {
        for removal in &self.removals {
            if self.done.binary_search(&removal.machine).is_ok() {
                continue;
            }
            let list = match removal.progress() {
                Progress::Queued if removal.is_drained_ahead() => &mut self.drained,
                Progress::Queued => &mut self.queued,
                Progress::Running => &mut self.draining,
                Progress::NeedsPerson => &mut self.blocked,
            };
            list.push(removal.machine.clone());
        }
        let of_removals = self
            .removals
            .iter()
            .flat_map(|it| it.blockers.iter().map(|blocker| (&it.machine, blocker)));
        self.causes = causes(of_removals);
        self.causes
            .extend(causes(others.iter().map(|(name, blocker)| (name, blocker))));
        self.causes.sort_by_key(Cause::rank);
    }

    /// The last two are left out while they are empty, as they are in most scale-downs.
    fn lists(&self) -> Vec<(&'static str, &[String])> {
        let always = [
            ("done", &self.done),
            ("draining", &self.draining),
            ("blocked", &self.blocked),
            ("queued", &self.queued),
            ("to come", &self.to_come),
        ];
        let others = [("drained", &self.drained), ("starting", &self.starting)].into_iter();
        let lists = always
            .into_iter()
            .chain(others.filter(|(_, it)| !it.is_empty()));
        lists
            .map(|(label, machines)| (label, machines.as_slice()))
            .collect()
    }
}

fn start_of_change(pool: &MachineDeployment) -> Option<Timestamp> {
    let is_under_way = |it: &&capi::Condition| {
        ["RollingOut", "ScalingDown"].contains(&it.type_.as_str()) && it.status == "True"
    };
    let under_way = pool.status.conditions.iter().filter(is_under_way);
    under_way.filter_map(|it| it.last_transition_time).min()
}

impl Cause {
    /// Those that need a person come first. Apart from that, deliberate waits such as the queue come after the others, and
    /// then the cause that holds the most Machines comes first.
    fn rank(&self) -> impl Ord + use<> {
        (
            self.blocker.waiting_can_help,
            self.blocker.reason().is_deliberate_wait(),
            std::cmp::Reverse(self.machines.len()),
        )
    }
}

fn causes<'a>(blockers: impl Iterator<Item = (&'a String, &'a Blocker)>) -> Vec<Cause> {
    let mut causes = BTreeMap::<(i32, bool, String), Cause>::new();
    for (machine, blocker) in blockers {
        // A queued Machine's blocker names that Machine itself. Leave Machines out of the key, so that all queued
        // Machines share one cause.
        let holder = blocker.holder().filter(|holder| holder.kind != "Machine");
        let key = (
            blocker.reason,
            blocker.waiting_can_help,
            holder.map(ToString::to_string).unwrap_or_default(),
        );
        let cause = causes.entry(key).or_insert_with(|| Cause {
            blocker: blocker.clone(),
            machines: Vec::new(),
        });
        if cause.machines.last() != Some(machine) {
            cause.machines.push(machine.clone());
        }
    }
    causes.into_values().collect()
}

impl Answer for Rollout {
    fn render(&self, page: &mut Page, _now: Timestamp) {
        page.line(&format!(
            "MachineDeployment {}/{}, of Cluster {}, wants {}",
            self.namespace,
            self.machine_deployment,
            self.cluster,
            text::count(self.replicas.unsigned_abs() as usize, "Machine")
        ));
        page.gap();
        for (label, machines) in self.lists() {
            let names = match label {
                "done" => format!("since {}", time::moment(self.done_since)),
                _ => text::capped_list(machines, NAMES_SHOWN),
            };
            page.hanging(&format!("  {label:<8} {:>4}  ", machines.len()), &names);
        }
        if self.is_complete {
            page.gap();
            page.line("All its Machines are up to date and available.");
        }
        if !self.causes.is_empty() {
            page.gap();
            page.line("Blockers:");
        }
        for Cause { blocker, machines } in self.causes.iter().take(CAUSES_SHOWN) {
            page.hanging("  ", &blockers::heading(blocker, None));
            page.hanging("    holds:  ", &text::capped_list(machines, NAMES_SHOWN));
            page.hanging("    why:    ", &blockers::why(blocker));
            page.remedy("    remedy: ", &blocker.remedy);
        }
        if self.causes.len() > CAUSES_SHOWN {
            page.line(&format!(
                "  and {} more causes",
                self.causes.len() - CAUSES_SHOWN
            ));
        }
        for problem in &self.invalid_settings {
            page.gap();
            page.hanging("Invalid setting: ", &problem.message);
        }
        render::ahead(page, &self.ahead);
    }

    /// A replacement that finds no room may yet find it on a Machine that is starting.
    fn ending(&self) -> Option<Ending> {
        let may_find_room = |it: &Blocker| {
            it.reason() == BlockerReason::ReplacementUnschedulable && !self.starting.is_empty()
        };
        let needs_person = self
            .causes
            .iter()
            .any(|it| !it.blocker.waiting_can_help && !may_find_room(&it.blocker));
        (needs_person || self.is_complete).then(|| Ending::blocked_if(needs_person))
    }

    fn facts(&self) -> Facts {
        let counts = Vec::from_iter(
            self.lists()
                .iter()
                .map(|(label, machines)| format!("{} {label}", machines.len())),
        );
        let name = format!("machinedeployment/{}", self.machine_deployment);
        let mut facts: Facts = self.removals.iter().map(render::fact).collect();
        facts.extend(self.ahead.iter().map(render::fact_ahead));
        facts.insert(name, counts.join(", "));
        facts
    }
}
