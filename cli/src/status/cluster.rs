//! One Cluster's row of `status`, and the lines beneath it.

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ObjectRef, text};
use offramp_kinds::capi::{Cluster, MachineDeployment, Pool};
use offramp_kinds::marks::{self, Mode, ScaleDownPlan, pace};
use serde::Serialize;

use super::standstill::Standstill;
use crate::blockers;
use crate::why::network;

const LINES_OF_A_KIND: usize = 3;
const SETTINGS_SHOWN: usize = 10;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClusterStatus {
    pub name: String,
    /// What its label asks for: observe, manage, or none.
    mode: String,
    /// What its teardown label asks for: plan or delete.
    pub teardown: Option<&'static str>,
    released: bool,
    paused: bool,
    #[serde(flatten)]
    pace: PaceStatus,
    /// Only a Cluster that is managed has its drains paced.
    pace_in_force: bool,
    /// Those that have a pace of their own.
    machine_deployments: Vec<PacedPool>,
    pub invalid_settings: Vec<Blocker>,
    /// The scale-downs whose marks are on their Machines, and whose count has not been lowered.
    marked_scale_downs: Vec<MarkedScaleDown>,
    /// What would hold a removal that has not begun.
    pub ahead: Vec<Blocker>,
    pub standstill: Option<Standstill>,
    pub queued: usize,
    pub running: usize,
    pub need_a_person: usize,
    /// A warning, if the Cluster has opted in but is still marked as released.
    #[serde(skip)]
    still_released: Option<String>,
    /// The way out, if its deletion waits for a VPC that nothing sweeps.
    #[serde(skip)]
    waits_for_network: Option<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct PaceStatus {
    max_concurrent_drains: Option<String>,
    drain_window: Option<String>,
    window_open: bool,
}

#[derive(Serialize)]
struct PacedPool {
    name: String,
    #[serde(flatten)]
    pace: PaceStatus,
}

#[derive(Serialize)]
struct MarkedScaleDown {
    set: ObjectRef,
    machines: Vec<String>,
    #[serde(skip)]
    replicas: i32,
}

impl PaceStatus {
    fn of(object: &impl ResourceExt, pace: pace::Pace, now: Timestamp) -> Self {
        let setting =
            |annotation: &str| Some(object.annotations().get(annotation)?.trim().to_owned());
        Self {
            max_concurrent_drains: pace.limit.and(setting(pace::MAX_CONCURRENT_DRAINS)),
            drain_window: pace.windows.as_ref().and(setting(pace::DRAIN_WINDOW)),
            window_open: pace.is_window_open(now),
        }
    }

    /// None if it has neither a limit nor a window.
    fn describe(&self) -> Option<String> {
        let limit = self
            .max_concurrent_drains
            .iter()
            .map(|limit| format!("{limit} at once"));
        let state = if self.window_open { "open" } else { "closed" };
        let window = self.drain_window.iter().map(|_| format!("window {state}"));
        Some(Vec::from_iter(limit.chain(window)).join(", ")).filter(|it| !it.is_empty())
    }
}

impl ClusterStatus {
    pub(super) fn of(cluster: &Cluster, now: Timestamp) -> Self {
        let waits_for_network = || {
            format!(
                "its deletion waits for the AWS provider. {}",
                network::remedy(cluster)
            )
        };
        let has_typo_in_mode =
            cluster.labels().contains_key(marks::MODE) && marks::labelled_mode(cluster).is_none();
        Self {
            name: cluster.to_ref().to_string(),
            mode: marks::labelled_mode(cluster)
                .map_or("none", Mode::name)
                .to_owned(),
            teardown: marks::labelled_teardown_mode(cluster).map(marks::TeardownMode::name),
            waits_for_network: network::is_waited_for(cluster).then(waits_for_network),
            released: marks::is_released(cluster),
            paused: cluster.spec.paused,
            pace: PaceStatus::of(cluster, pace::Pace::of(cluster), now),
            // A typo lifts no pace.
            pace_in_force: marks::cluster_mode(cluster) == Some(Mode::Manage)
                || (has_typo_in_mode && !marks::is_released(cluster)),
            invalid_settings: marks::invalid_settings(cluster),
            still_released: marks::still_released(cluster),
            ..Self::default()
        }
    }

    /// For a removal that has outlived its Cluster.
    pub(super) fn gone(name: String) -> Self {
        Self {
            name,
            mode: "none".to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn add_pool(&mut self, pool: &MachineDeployment, cluster: &Cluster, now: Timestamp) {
        let pace = PaceStatus::of(pool, pace::Pace::of_pool(Some(pool)), now);
        if pace.describe().is_some() {
            let name = pool.name_any();
            self.machine_deployments.push(PacedPool { name, pace });
        }
        self.invalid_settings
            .extend(marks::invalid_pool_settings(pool, Some(cluster)));
        self.add_plan(offramp_kinds::reference(pool), pool);
    }

    pub(super) fn add_plan(&mut self, set: ObjectRef, pool: &Pool) {
        let plan = ScaleDownPlan::of(pool).filter(|it| !it.machines.is_empty());
        self.marked_scale_downs
            .extend(plan.map(|plan| MarkedScaleDown {
                set,
                machines: Vec::from_iter(plan.machines),
                replicas: pool.spec.replicas,
            }));
    }

    pub(super) fn describe_mode(&self) -> String {
        let words = [
            Some(self.mode.as_str()),
            self.released.then_some("released"),
            self.paused.then_some("paused"),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub(super) fn describe_pace(&self) -> String {
        let by_pool = (!self.machine_deployments.is_empty()).then(|| "by pool".to_owned());
        match self.pace.describe().or(by_pool) {
            Some(pace) if self.pace_in_force => pace,
            Some(_) => "not in force".to_owned(),
            None => "-".to_owned(),
        }
    }

    /// What stands beneath its row: its problems, and then its MachineDeployments' paces.
    pub(super) fn lines(&self) -> Vec<String> {
        let pools = self
            .machine_deployments
            .iter()
            .filter(|_| self.pace_in_force);
        let paces = pools.map(|it| {
            format!(
                "machinedeployment/{}: {}",
                it.name,
                it.pace.describe().unwrap_or_default()
            )
        });
        [
            self.problems(),
            capped(paces, SETTINGS_SHOWN, "with a pace"),
        ]
        .concat()
    }

    pub(super) fn problems(&self) -> Vec<String> {
        let with_remedy = |facts: String, it: &Blocker| {
            format!("{}. {}", text::escape_backticks(&facts), it.remedy)
        };
        // A template gives all its Machines the same mistake.
        let invalid = blockers::grouped(&self.invalid_settings)
            .into_iter()
            .filter_map(|group| {
                let first = group.first()?;
                let is_own = first.object.as_ref().is_some_and(|it| it.kind == "Cluster");
                let place = if is_own {
                    String::new()
                } else {
                    format!(" on {}", blockers::subjects(&group))
                };
                Some(with_remedy(
                    format!("invalid{place}: {}", first.message),
                    first,
                ))
            });
        let marked = self.marked_scale_downs.iter().map(|it| {
            let (machines, clear) = (
                text::capped_list(&it.machines, 5),
                marks::clear_plan_command(&it.set, it.replicas),
            );
            let facts = format!(
                "a scale-down of {} has marked {machines} to go next",
                it.set
            );
            format!("{}. To clear that: {clear}", text::escape_backticks(&facts))
        });
        // The standstill says more of a missing orchestrator.
        let is_news = |it: &&Blocker| {
            self.standstill.is_none() || it.reason() != BlockerReason::ServiceFailing
        };
        let ahead = self
            .ahead
            .iter()
            .filter(is_news)
            .map(|it| with_remedy(blockers::why(it), it));
        [
            self.standstill
                .iter()
                .flat_map(|it| it.describe(&self.name))
                .collect(),
            capped(invalid, SETTINGS_SHOWN, "invalid"),
            self.still_released
                .iter()
                .chain(&self.waits_for_network)
                .cloned()
                .collect(),
            capped(marked, LINES_OF_A_KIND, "marked"),
            capped(ahead, LINES_OF_A_KIND, "on hold"),
        ]
        .concat()
    }
}

fn capped(lines: impl Iterator<Item = String>, most: usize, what: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(lines);
    if let more @ 1.. = lines.len().saturating_sub(most) {
        lines.truncate(most);
        lines.push(format!("and {more} more {what}"));
    }
    lines
}
