//! `status`: one screen for the fleet.

mod cluster;
mod health;
mod standstill;

use std::collections::BTreeMap;

use jiff::Timestamp;
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_kinds::capi::{Cluster, Machine, MachineDeployment, MachineSet};
use offramp_kinds::marks::{self, pace};
use offramp_kinds::reference;
use serde::Serialize;

use self::cluster::ClusterStatus;
use self::health::{Chart, Installation};
use self::standstill::Standstill;
use crate::Ending;
use crate::maintenances::{self, MaintenanceView};
use crate::page::Page;
use crate::removals::{Progress, Records, Sources, is_deleting_or_held};
use crate::session::Session;
use crate::source::{Source, absent_if};
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts};

const CLUSTERS_SHOWN: usize = 50;
const EXAMPLES: &str = "Examples:
  kubectl offramp status
  kubectl offramp status --watch -n fleet";

/// Show whether offramp is healthy, and each Cluster's settings and removals
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Only cluster/NAME
    #[arg(num_args = 0..=2)]
    target: Vec<String>,
    /// Keep showing it as it changes
    #[arg(short, long)]
    watch: bool,
    /// Accepted for kubectl's sake: without -n, every namespace is searched
    #[arg(short = 'A', long = "all-namespaces")]
    _all_namespaces: bool,
}

#[derive(Serialize)]
struct Status {
    /// None if their Leases or Deployments cannot be listed.
    installations: Option<Vec<Installation>>,
    /// Those that need attention come first.
    clusters: Vec<ClusterStatus>,
    maintenances: Vec<MaintenanceView>,
}

/// Empty for a user who may not list them.
struct Pools {
    deployments: Source<MachineDeployment>,
    /// Those that belong to no MachineDeployment. The others have copies of its annotations.
    sets: Source<MachineSet>,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let target = Target::optional(&args.target, Kind::Cluster, session)?;
    let target = target.map(|it| it.only(&[Kind::Cluster])).transpose()?;
    let namespace = target
        .as_ref()
        .map_or(session.chosen_namespace()?, |it| it.namespace.as_deref());
    let search = session.search(namespace, args.watch).await?;
    let maintenances = maintenances::open(&search).await;
    let is_of_note = |it: &Machine| {
        is_deleting_or_held(it)
            || pace::is_held(it)
            || !marks::invalid_machine_settings(it, None).is_empty()
    };
    let machines = absent_if(
        maintenances.is_some(),
        search.open_required(is_of_note).await,
    )?;
    let clusters = absent_if(maintenances.is_some(), search.open_required(|_| true).await)?;
    let sources = Sources::open_with(&search, machines, clusters, Records::Unfinished).await;
    let stands_alone = |it: &MachineSet| it.deployment().is_none();
    let pools = Pools {
        deployments: search
            .open_or_fall_back(|_| true)
            .await
            .0
            .unwrap_or_default(),
        sets: search
            .open_or_fall_back(stands_alone)
            .await
            .0
            .unwrap_or_default(),
    };
    let chart = Chart::open(&search).await;
    let build_answer = async || {
        sources.check_watches()?;
        let now = Timestamp::now();
        let installations = chart.installations(&sources.leaders, now);
        let mut status = Status {
            clusters: clusters_by_urgency(&sources, &pools, installations.as_deref(), now),
            maintenances: maintenances::in_progress(&maintenances),
            installations,
        };
        if let Some(Target { name, .. }) = &target {
            status
                .clusters
                .retain(|it| it.name.ends_with(&format!("/{name}")));
            status
                .maintenances
                .retain(|it| it.cluster.as_ref() == Some(name));
            if status.clusters.is_empty() {
                return Err(Failure::new(
                    ErrorReason::ClusterNotFound,
                    format!("Cluster {name} does not exist"),
                )
                .into());
            }
        }
        Ok(status)
    };
    watch::show(session, args.watch, build_answer).await?;
    Ok(Ending::Done)
}

fn clusters_by_urgency(
    sources: &Sources,
    pools: &Pools,
    installations: Option<&[Installation]>,
    now: Timestamp,
) -> Vec<ClusterStatus> {
    let objects = sources.clusters.objects();
    let mut rows = BTreeMap::<String, (Option<&Cluster>, ClusterStatus)>::new();
    for cluster in &objects {
        let mut row = ClusterStatus::of(cluster, now);
        row.standstill =
            installations.and_then(|it| Standstill::of(cluster, it, sources, &pools.deployments));
        rows.insert(row.name.clone(), (Some(cluster), row));
    }
    for pool in pools.deployments.objects() {
        if let Some((Some(cluster), row)) = rows.get_mut(&pool.cluster().to_string()) {
            row.add_pool(&pool, cluster, now);
        }
    }
    for set in pools.sets.objects() {
        if let Some((_, row)) = rows.get_mut(&set.cluster().to_string()) {
            row.invalid_settings
                .extend(marks::misplaced_settings("MachineSet", &set.metadata));
            row.add_plan(reference(&*set), &set);
        }
    }
    for machine in sources.machines.objects() {
        if let Some((cluster, row)) = rows.get_mut(&machine.cluster().to_string()) {
            row.invalid_settings
                .extend(marks::invalid_machine_settings(&machine, *cluster));
        }
    }
    for (name, blocker) in sources.ahead() {
        if let Some((_, row)) = rows.get_mut(&name.to_string()) {
            row.ahead.push(blocker);
        }
    }
    for removal in sources.in_progress() {
        let name = ClusterRef::new(&removal.namespace, &removal.cluster).to_string();
        let (_, row) = rows
            .entry(name.clone())
            .or_insert((None, ClusterStatus::gone(name)));
        match removal.progress() {
            Progress::Queued => row.queued += 1,
            Progress::Running => row.running += 1,
            Progress::NeedsPerson => row.need_a_person += 1,
        }
    }
    let mut rows = Vec::from_iter(rows.into_values().map(|(_, row)| row));
    rows.sort_by_cached_key(|it| {
        (
            it.need_a_person == 0,
            it.problems().is_empty(),
            it.queued + it.running == 0,
        )
    });
    rows
}

impl Status {
    fn health(&self) -> Vec<(String, String)> {
        let unknown = |finding: &str| vec![("offramp".to_owned(), finding.to_owned())];
        match self.installations.as_deref() {
            None => unknown(
                "its health is unknown, because Leases and Deployments cannot be listed in all namespaces",
            ),
            Some([]) => unknown("not installed in this cluster"),
            Some(installations) => installations
                .iter()
                .flat_map(|it| {
                    let fall_back = it
                        .describe_fall_back()
                        .map(|text| (format!("fall-back in {}", it.namespace), text));
                    [(format!("offramp in {}", it.namespace), it.describe())]
                        .into_iter()
                        .chain(fall_back)
                })
                .collect(),
        }
    }
}

impl Answer for Status {
    fn render(&self, page: &mut Page, now: Timestamp) {
        for (name, finding) in self.health() {
            page.line(&format!("{name}: {finding}"));
        }
        maintenances::table(page, &self.maintenances, false, now);
        page.gap();
        if self.clusters.is_empty() {
            return page.line("There is no Cluster.");
        }
        let row = |cluster: &ClusterStatus| {
            vec![
                cluster.name.clone(),
                cluster.describe_mode(),
                cluster.teardown.unwrap_or("-").to_owned(),
                cluster.describe_pace(),
                cluster.queued.to_string(),
                cluster.running.to_string(),
                cluster.need_a_person.to_string(),
            ]
        };
        let shown = &self.clusters[..self.clusters.len().min(CLUSTERS_SHOWN)];
        let header = [
            "CLUSTER",
            "MODE",
            "TEARDOWN",
            "PACE",
            "QUEUED",
            "RUNNING",
            "NEED A PERSON",
        ];
        page.table_with(&header, shown, row, |page, cluster| {
            for line in cluster.lines() {
                page.remedy("  ", &line);
            }
        });
        page.more_rows(self.clusters.len() - shown.len());
        if self.clusters.iter().any(|it| it.need_a_person > 0) {
            page.gap();
            page.line("To see what they need: kubectl offramp why");
        }
    }

    fn facts(&self) -> Facts {
        let of_cluster = |it: &ClusterStatus| {
            let mut parts = vec![format!(
                "mode {}; pace {}; {} queued, {} running, {} need a person",
                it.describe_mode(),
                it.describe_pace(),
                it.queued,
                it.running,
                it.need_a_person
            )];
            parts.extend(it.teardown.map(|mode| format!("teardown {mode}")));
            parts.extend(it.lines());
            (it.name.clone(), parts.join("; "))
        };
        self.clusters
            .iter()
            .map(of_cluster)
            .chain(self.maintenances.iter().map(MaintenanceView::fact))
            .chain(self.health())
            .collect()
    }
}
