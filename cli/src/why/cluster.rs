//! What holds a Cluster itself.

use jiff::Timestamp;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::{Blocker, BlockerReason, ClusterRef, ErrorReason, Failure, ObjectRef, text};
use offramp_clusters::with_timeout;
use offramp_kinds::capi::{self, Cluster};
use offramp_kinds::records::{ClusterTeardown, TeardownStatus};
use offramp_kinds::{Decoded, creation_time, is_deleting, marks, reference};
use serde::Serialize;

use crate::{blockers, page::Page, session::Session};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClusterState {
    name: String,
    state: String,
    blockers: Vec<Blocker>,
    blocker_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    teardown: Option<TeardownStatus>,
}

pub(super) async fn gather(session: &Session, name: &ClusterRef) -> anyhow::Result<ClusterState> {
    let cluster = session.workloads().await?.cluster(name).await;
    let records = with_timeout(
        Api::<Decoded<ClusterTeardown>>::all(session.client().await?).list(&ListParams::default()),
    )
    .await;
    let is_its = |record: &ClusterTeardown| match &cluster {
        Ok(cluster) => cluster.uid().as_ref() == Some(&record.spec.cluster_uid),
        Err(_) => record.spec.cluster_ref() == *name,
    };
    let teardown = records
        .into_iter()
        .flatten()
        .filter(|record| is_its(record))
        .filter_map(super::whole_or_named)
        .max_by_key(creation_time)
        .and_then(|record| record.status);
    let (state, own) = match cluster {
        Ok(cluster) if is_deleting(&cluster) => deleting(&cluster),
        Ok(_) => ("not being deleted".to_owned(), None),
        Err(Failure {
            reason: ErrorReason::ClusterNotFound,
            ..
        }) if teardown.is_some() => ("gone".to_owned(), None),
        Err(failure) => return Err(failure.into()),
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
        blockers: recorded.chain(own).collect(),
        blocker_count,
        teardown,
    })
}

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
            .with_remedy("Unpause it."),
        )
    } else {
        (!cluster.finalizers().iter().any(known))
            .then(|| capi::finalizer_blocker(cluster, cluster.finalizers()))
    };
    (format!("deleting; {}", progress.trim()), blocker)
}

pub(super) fn render(page: &mut Page, cluster: &ClusterState, now: Timestamp) {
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
    }
    if !cluster.blockers.is_empty() {
        page.gap();
        page.line("Blockers:");
        blockers::render(page, &cluster.blockers, cluster.blocker_count, Some(now));
    }
}
