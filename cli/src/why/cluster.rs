//! `why` for a Cluster: what holds the Cluster itself, and its Machines.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::{Blocker, BlockerReason, ClusterRef, ErrorReason, Failure, ObjectRef, text};
use offramp_kinds::capi::{self, Cluster, Machine};
use offramp_kinds::records::{ClusterTeardown, TeardownStatus, spelled_out};
use offramp_kinds::{is_deleting, marks, patience, reference};
use serde::Serialize;

use super::{network, render};
use crate::maintenances::{self, MaintenanceView};
use crate::removals::{
    self, NodePreviews, Records, RemovalView, Sources, is_deleting_or_held, timed,
};
use crate::source::{Search, Source};
use crate::target::Target;
use crate::watch::{self, Answer, Facts, Follow};
use crate::{Ending, blockers, page::Page, session::Session};

const NOT_DELETING: &str = "not being deleted";
const GONE: &str = "gone";

#[derive(Serialize)]
struct ClusterAnswer {
    cluster: ClusterState,
    removals: Vec<RemovalView>,
    /// What would hold a removal that has not begun.
    ahead: Vec<Blocker>,
    maintenances: Vec<MaintenanceView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ClusterState {
    name: String,
    state: String,
    blockers: Vec<Blocker>,
    blocker_count: usize,
    #[serde(
        skip_serializing_if = "Option::is_none",
        serialize_with = "spelled_out"
    )]
    teardown: Option<TeardownStatus>,
}

pub(super) async fn show(
    session: &Session,
    search: Search,
    target: &Target,
    follow: Follow,
) -> anyhow::Result<Ending> {
    let current = target.namespace_or_current(session).await?;
    let clusters = search.open_named::<Cluster>(&target.name, &current).await?;
    let wanted = target.name.clone();
    let is_of_cluster = move |record: &ClusterTeardown| record.spec.cluster == wanted;
    let teardowns = search.open_records(None, is_of_cluster).await;
    let mut found: BTreeSet<_> = clusters.namespaces().collect();
    if target.namespace.is_none() {
        let records = teardowns.objects().into_iter();
        found.extend(records.map(|it| it.spec.namespace.clone()));
    }
    let name = ClusterRef::new(target.choose_namespace(found, &current)?, &target.name);

    let search = search.within(&name.namespace);
    let of_machine = name.clone();
    let is_wanted = move |it: &Machine| is_deleting_or_held(it) && it.cluster() == of_machine;
    let machines = search.open_required(is_wanted).await?;
    let records = Records::UnfinishedOfCluster(name.name.clone());
    let sources = Sources::open_with(&search, machines, clusters, records).await;
    let previews = NodePreviews::new(session.workloads().await?.clone());
    let client = session.workloads().await?.management();
    let all_maintenances = maintenances::open(&search).await;
    let has_existed = sources.clusters.latest(|it| it.to_ref() == name).is_some();
    let build_answer = async || {
        sources.check_watches()?;
        let mut cluster = state_of(&name, &sources.clusters, &teardowns, has_existed)?;
        let mut removals = sources.in_progress();
        previews.explain(&mut removals).await;
        if cluster.state == NOT_DELETING {
            let stays = |node: &str| removals.iter().all(|removal| removal.node != node);
            let isolated = previews.isolated_pods(&name, stays).await;
            cluster.blocker_count += isolated.len();
            cluster.blockers.extend(isolated);
        }
        cluster.note_what_the_provider_waits_for(&removals);
        if let Some(object) = sources.clusters.latest(|it| it.to_ref() == name) {
            let waiting = network::blocker(client, &object).await;
            cluster.blocker_count += usize::from(waiting.is_some());
            cluster.blockers.extend(waiting);
        }
        let ahead = sources.ahead_in(&name);
        let mut maintenances = maintenances::in_progress(&all_maintenances);
        maintenances.retain(|it| it.cluster.as_ref() == Some(&name.name));
        Ok(ClusterAnswer {
            maintenances,
            cluster,
            removals,
            ahead,
        })
    };
    watch::follow(session, follow, build_answer).await
}

impl ClusterState {
    /// The provider deletes the Cluster's network only once the Cluster is unpaused and its Machines have gone.
    fn note_what_the_provider_waits_for(&mut self, removals: &[RemovalView]) {
        let pause = self
            .blockers
            .iter()
            .filter(|it| it.reason() == BlockerReason::Paused);
        let mut earlier = pause.chain(removals.iter().flat_map(|it| &it.blockers));
        let Some(stuck) = earlier.find(|it| !it.waiting_can_help).cloned() else {
            return;
        };
        for blocker in &mut self.blockers {
            if blocker.reason() == BlockerReason::WaitingForClusterApi {
                *blocker = patience::behind(std::mem::take(blocker), &stuck);
            }
        }
    }
}

impl Answer for ClusterAnswer {
    fn render(&self, page: &mut Page, now: Timestamp) {
        render_state(page, &self.cluster, now);
        page.gap();
        render::overview(page, &self.removals, now);
        render::ahead(page, &self.ahead);
        maintenances::table(page, &self.maintenances, true, now);
    }

    fn facts(&self) -> Facts {
        let cluster = &self.cluster;
        let mut parts = vec![cluster.state.clone()];
        parts.extend(
            cluster
                .teardown
                .iter()
                .map(|it| format!("teardown {}", it.phase)),
        );
        parts.extend(cluster.blockers.first().map(|top| top.message.clone()));
        let mut facts: Facts = self.removals.iter().map(render::fact).collect();
        facts.extend(self.ahead.iter().map(render::fact_ahead));
        facts.extend(self.maintenances.iter().map(MaintenanceView::fact));
        facts.insert(format!("cluster/{}", cluster.name), parts.join("; "));
        facts
    }

    /// A Cluster that is being deleted is done once it is gone, and any other once no removal is in progress.
    fn ending(&self) -> Option<Ending> {
        if self.cluster.blockers.iter().any(|it| !it.waiting_can_help) {
            return Some(Ending::Blocked);
        }
        let is_at_rest = [NOT_DELETING, GONE].contains(&self.cluster.state.as_str());
        removals::ending(&self.removals).filter(|it| is_at_rest || *it == Ending::Blocked)
    }
}

fn state_of(
    name: &ClusterRef,
    clusters: &Source<Cluster>,
    teardowns: &Source<ClusterTeardown>,
    has_existed: bool,
) -> Result<ClusterState, Failure> {
    let cluster = clusters.latest(|it| it.to_ref() == *name);
    let latest = teardowns.latest(|record| match &cluster {
        Some(cluster) => cluster.uid().as_ref() == Some(&record.spec.cluster_uid),
        None => record.spec.cluster_ref() == *name,
    });
    let teardown = latest.and_then(|record| record.status.clone());
    let (state, own) = match cluster {
        Some(cluster) if is_deleting(&*cluster) => deleting(&cluster),
        Some(_) => (NOT_DELETING.to_owned(), None),
        None if teardown.is_some() || has_existed => (GONE.to_owned(), None),
        None => {
            let message = format!("Cluster {name} does not exist");
            return Err(Failure::new(ErrorReason::ClusterNotFound, message));
        }
    };
    let recorded = teardown
        .iter()
        .flat_map(|status| &status.blockers)
        .map(Blocker::from);
    let blocker_count = teardown
        .as_ref()
        .map_or(0, |status| status.blocker_count as usize)
        + usize::from(own.is_some());
    Ok(ClusterState {
        name: name.to_string(),
        state,
        // A record that is finished, paused or left without an orchestrator no longer times its blockers.
        blockers: timed(recorded.chain(own).collect()),
        blocker_count,
        teardown,
    })
}

/// The state of a deleting Cluster, and its own blocker: a pause, or its finalizers once offramp's and Cluster API's
/// are both gone.
fn deleting(cluster: &Cluster) -> (String, Option<Blocker>) {
    let progress = cluster
        .condition("Deleting")
        .map(|it| format!("{} {}", it.reason, it.message))
        .unwrap_or_default();
    let known = |name: &String| name == marks::FINALIZER || name == "cluster.cluster.x-k8s.io";
    let blocker = if cluster.is_paused() {
        Some(
            Blocker::lasting(
                BlockerReason::Paused,
                reference(cluster),
                "the Cluster is paused",
            )
            .with_remedy(capi::unpause_remedy(cluster)),
        )
    } else {
        (!cluster.finalizers().iter().any(known))
            .then(|| capi::finalizer_blocker(cluster, cluster.finalizers()))
    };
    (format!("deleting; {}", progress.trim()), blocker)
}

fn render_state(page: &mut Page, cluster: &ClusterState, now: Timestamp) {
    page.hanging(
        "Cluster:  ",
        &format!("{}, {}", cluster.name, cluster.state),
    );
    if let Some(teardown) = &cluster.teardown {
        let place = teardown.scope.as_ref().map(|it| {
            format!(
                "; {} in account {}, {}",
                it.vpc_id, it.account_id, it.region
            )
        });
        page.hanging(
            "Teardown: ",
            &format!("{}{}", teardown.phase, place.unwrap_or_default()),
        );
        let tenants: Vec<_> = teardown
            .tenants
            .iter()
            .map(|tenant| ObjectRef::from(tenant).to_string())
            .collect();
        let left: Vec<_> = teardown
            .leftovers
            .iter()
            .map(|it| format!("{} ({})", it.id, it.class.to_lowercase()))
            .collect();
        for (lead, names) in [("Tenants:  ", tenants), ("Left:     ", left)]
            .iter()
            .filter(|(_, names)| !names.is_empty())
        {
            page.hanging(lead, &text::capped_list(names, 8));
        }
        if teardown.cleanups.is_empty() && !teardown.message.is_empty() {
            page.remedy("Outcome:  ", &teardown.message);
        }
        if let Some(count) = teardown
            .billed_count
            .filter(|_| !teardown.cleanups.is_empty())
        {
            page.hanging("Billed:   ", &text::count(count as usize, "resource"));
            teardown
                .cleanups
                .iter()
                .for_each(|it| page.remedy("  ", it));
        }
    }
    if !cluster.blockers.is_empty() {
        page.gap();
        page.line("Blockers:");
        blockers::render(page, &cluster.blockers, cluster.blocker_count, Some(now));
    }
}
