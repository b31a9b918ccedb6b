//! `status`: one screen for the fleet.

mod health;

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Blocker, ClusterRef};
use offramp_kinds::capi::Cluster;
use offramp_kinds::marks::{self, pace};
use serde::Serialize;

use self::health::{Installation, installations};
use crate::maintenances::{self, MaintenanceView};
use crate::page::Page;
use crate::removals::{Progress, Records, Sources, is_deleting_or_held};
use crate::session::Session;
use crate::source::absent_if;
use crate::watch::{self, Answer, Facts};
use crate::why::network;
use crate::{Ending, blockers};

const CLUSTERS_SHOWN: usize = 30;
const AHEAD_SHOWN: usize = 3;
const EXAMPLES: &str = "Examples:
  kubectl offramp status
  kubectl offramp status --watch -n fleet";

/// Show whether offramp is healthy, and each Cluster's settings and removals
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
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

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ClusterStatus {
    name: String,
    /// What its label asks for: observe, manage, or none.
    mode: String,
    /// What its teardown label asks for: plan or delete.
    teardown: Option<&'static str>,
    released: bool,
    paused: bool,
    max_concurrent_drains: Option<String>,
    drain_window: Option<String>,
    window_open: bool,
    invalid_settings: Vec<Blocker>,
    /// What would hold a removal that has not begun.
    ahead: Vec<Blocker>,
    queued: usize,
    running: usize,
    need_a_person: usize,
    /// A warning, if the Cluster has opted in but is still marked as released.
    #[serde(skip)]
    still_released: Option<String>,
    /// The way out, if its deletion waits for a VPC that nothing sweeps.
    #[serde(skip)]
    waits_for_network: Option<String>,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let search = session
        .search(session.chosen_namespace()?, args.watch)
        .await?;
    let maintenances = maintenances::open(&search).await;
    let machines = absent_if(
        maintenances.is_some(),
        search.open_required(is_deleting_or_held).await,
    )?;
    let clusters = absent_if(maintenances.is_some(), search.open_required(|_| true).await)?;
    let sources = Sources::open_with(&search, machines, clusters, Records::Unfinished).await;
    let programs = search
        .everywhere()
        .labelled("app.kubernetes.io/name", "offramp");
    let programs = programs.open(|_| true).await.ok();
    let build_answer = async || {
        sources.check_watches()?;
        Ok(Status {
            installations: programs.as_ref().and_then(|it| installations(&sources, it)),
            clusters: clusters_by_urgency(&sources, Timestamp::now()),
            maintenances: maintenances::in_progress(&maintenances),
        })
    };
    watch::show(session, args.watch, build_answer).await?;
    Ok(Ending::Done)
}

fn clusters_by_urgency(sources: &Sources, now: Timestamp) -> Vec<ClusterStatus> {
    let mut clusters: BTreeMap<String, ClusterStatus> = (sources.clusters.objects().iter())
        .map(|cluster| {
            (
                cluster.to_ref().to_string(),
                ClusterStatus::of(cluster, now),
            )
        })
        .collect();
    for removal in sources.in_progress() {
        let name = ClusterRef::new(&removal.namespace, &removal.cluster).to_string();
        // A removal can outlive its Cluster.
        let cluster = clusters.entry(name.clone()).or_insert(ClusterStatus {
            name,
            mode: "none".to_owned(),
            ..ClusterStatus::default()
        });
        match removal.progress() {
            Progress::Queued => cluster.queued += 1,
            Progress::Running => cluster.running += 1,
            Progress::NeedsPerson => cluster.need_a_person += 1,
        }
    }
    for (name, blocker) in sources.ahead() {
        if let Some(cluster) = clusters.get_mut(&name.to_string()) {
            cluster.ahead.push(blocker);
        }
    }
    let mut clusters: Vec<_> = clusters.into_values().collect();
    clusters.sort_by_cached_key(|it| {
        let has_no_problem = it.problems().is_empty();
        (
            it.need_a_person == 0,
            has_no_problem,
            it.queued + it.running == 0,
        )
    });
    clusters
}

impl ClusterStatus {
    fn of(cluster: &Cluster, now: Timestamp) -> Self {
        let pace = pace::Pace::of(cluster);
        let setting =
            |annotation: &str| Some(cluster.annotations().get(annotation)?.trim().to_owned());
        Self {
            name: cluster.to_ref().to_string(),
            mode: marks::labelled_mode(cluster)
                .map_or("none", marks::Mode::name)
                .to_owned(),
            teardown: marks::labelled_teardown_mode(cluster).map(marks::TeardownMode::name),
            waits_for_network: network::is_waited_for(cluster).then(|| {
                format!(
                    "its deletion waits for the AWS provider. {}",
                    network::remedy(cluster)
                )
            }),
            released: marks::is_released(cluster),
            paused: cluster.spec.paused,
            max_concurrent_drains: pace.limit.and(setting(pace::MAX_CONCURRENT_DRAINS)),
            drain_window: pace.windows.as_ref().and(setting(pace::DRAIN_WINDOW)),
            window_open: pace.is_window_open(now),
            invalid_settings: marks::invalid_settings(cluster),
            still_released: marks::still_released(cluster),
            ..Self::default()
        }
    }

    fn describe_mode(&self) -> String {
        let words = [
            Some(self.mode.as_str()),
            self.released.then_some("released"),
            self.paused.then_some("paused"),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn describe_pace(&self) -> String {
        let limit = self.max_concurrent_drains.as_ref();
        let limit = limit.map(|limit| format!("{limit} at once"));
        let state = if self.window_open { "open" } else { "closed" };
        let window = self
            .drain_window
            .as_ref()
            .map(|_| format!("window {state}"));
        let words: Vec<_> = limit.into_iter().chain(window).collect();
        if words.is_empty() {
            "-".to_owned()
        } else {
            words.join(", ")
        }
    }

    fn problems(&self) -> Vec<String> {
        let invalid = self.invalid_settings.iter();
        let invalid = invalid.map(|it| {
            format!(
                "invalid: {}. {}",
                offramp::text::escape_backticks(&it.message),
                it.remedy
            )
        });
        let ahead = self.ahead.iter().take(AHEAD_SHOWN);
        let ahead = ahead.map(|it| {
            format!(
                "{}. {}",
                offramp::text::escape_backticks(&blockers::why(it)),
                it.remedy
            )
        });
        let unshown = self.ahead.len().saturating_sub(AHEAD_SHOWN);
        let more = (unshown > 0).then(|| format!("and {unshown} more on hold"));
        invalid
            .chain(self.still_released.clone())
            .chain(self.waits_for_network.clone())
            .chain(ahead)
            .chain(more)
            .collect()
    }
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
                .map(|it| (format!("offramp in {}", it.namespace), it.describe()))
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
            for problem in cluster.problems() {
                page.remedy("  ", &problem);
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
            parts.extend(it.problems());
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
