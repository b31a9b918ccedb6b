//! Whether the pods that a drain moved have Ready successors.
//!
//! Nothing ties a pod to the one that it replaces, so the question is put to its workload: does that have
//! as many Ready pods as it wants? The pods are counted here, because a workload's own status lags.
//! A caller asks every few seconds, so they come from the cluster's shared view.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use offramp::drain::v1::{CheckMovedPodsRequest, CheckMovedPodsResponse, MovedPod};
use offramp::{Blocker, BlockerReason, Failure, ObjectRef, text};
use offramp_clusters::{View, WorkloadCluster, WorkloadClusters, request};
use offramp_disruption::{pod, remedies, selector};
use offramp_kinds::{creation_time, is_deleting, kubectl, time};

const MAX_MOVED_PODS: usize = 250;
const TIME_FOR_OPERATORS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct PastDrain {
    start: Timestamp,
    has_just_ended: bool,
}

pub(crate) async fn check(
    workloads: &WorkloadClusters,
    request: CheckMovedPodsRequest,
) -> Result<CheckMovedPodsResponse, Failure> {
    if request.pods.len() > MAX_MOVED_PODS {
        return Err(Failure::invalid(format!(
            "a request may name at most {MAX_MOVED_PODS} pods"
        )));
    }
    let drain_start = request.drain_start_time.and_then(time::from_proto);
    let time_since_drain = request.time_since_drain.and_then(time::duration_from_proto);
    let drain = PastDrain {
        start: drain_start.unwrap_or(Timestamp::MIN),
        has_just_ended: time_since_drain.is_some_and(|time| time < TIME_FOR_OPERATORS),
    };
    let mut by_owner = BTreeMap::<String, (ObjectRef, Vec<MovedPod>)>::new();
    for moved in request.pods {
        let Some(owner) = moved.owner.clone() else {
            continue;
        };
        text::check_name("the namespace", &owner.namespace)?;
        let entry = by_owner.entry(owner.to_string());
        entry.or_insert((owner, Vec::new())).1.push(moved);
    }

    let target = workloads.resolve_shared(request.cluster.as_ref()).await?;
    let counts = by_owner
        .values()
        .map(|(owner, moved)| count_missing(&target.workload, owner, moved, drain));
    let counts = try_join_all(counts).await?;

    let mut waiting = Vec::new();
    let mut blockers = Vec::new();
    for ((owner, moved), missing) in by_owner.into_values().zip(counts) {
        if missing > 0 {
            waiting.extend(moved);
            blockers.push(blocker(owner, missing));
        }
    }
    let (blockers, blocker_count) = offramp::rank_blockers(blockers);
    Ok(CheckMovedPodsResponse {
        waiting,
        blockers,
        blocker_count,
    })
}

/// How many Ready pods `owner` lacks because of the drain.
async fn count_missing(
    workload: &WorkloadCluster,
    owner: &ObjectRef,
    moved: &[MovedPod],
    drain: PastDrain,
) -> Result<usize, Failure> {
    let (view, namespace, name) = (&workload.view, &owner.namespace, &owner.name);
    let scale = match owner.kind.as_str() {
        "Deployment" => {
            let Some(watched) = view.watch_deployment(namespace, name) else {
                return Ok(0);
            };
            watched.synced().await?;
            let spec = watched.get(namespace, name).and_then(|it| it.spec.clone());
            spec.map(|it| (it.replicas, it.selector))
        }
        "StatefulSet" => {
            let found: Option<StatefulSet> = view.look_up_in(namespace, name).await?;
            found.and_then(|it| it.spec.map(|it| (it.replicas, it.selector)))
        }
        "ReplicaSet" => {
            let found: Option<ReplicaSet> = view.look_up_in(namespace, name).await?;
            found.and_then(|it| it.spec.map(|it| (it.replicas, it.selector)))
        }
        _ => None,
    };
    let Some((replicas, selects)) = scale else {
        // A workload that has been deleted, and a Job, make no pod of the same name.
        let makes_namesakes = !remedies::is_scalable(owner) && owner.kind != "Job";
        let may_still_come = makes_namesakes && drain.has_just_ended;
        return count_unready_namesakes(view, namespace, moved, may_still_come).await;
    };
    let Ok(selects) = selector::from_object(Some(&selects)) else {
        return Ok(0);
    };
    let wanted = usize::try_from(replicas.unwrap_or(1)).unwrap_or(0);

    let watched = view.pods_matching(namespace, &selects);
    let is_fresh = watched.health().is_none();
    watched.synced().await?;
    let pods = watched.objects();
    let present = pods.iter().filter(|pod| counts(pod, drain.start)).count();
    if present < wanted || is_fresh {
        return Ok(wanted.saturating_sub(present));
    }
    // A watch that lags may still show the moved pod as Ready, so only a list lets the next drain start.
    let api = Api::<Pod>::namespaced(workload.client.clone(), namespace);
    let selected = ListParams::default().labels_from(&selects);
    let pods = request("listing pods", api.list(&selected)).await?;
    let present = pods.iter().filter(|pod| counts(pod, drain.start)).count();
    Ok(wanted.saturating_sub(present))
}

/// Whether the pod counts towards its workload's replicas. A pod that is older than the drain is no successor of a
/// moved pod, so it counts even if it is not Ready.
fn counts(pod: &Pod, drain_start: Timestamp) -> bool {
    // A creation time has whole seconds.
    let is_older = creation_time(pod).is_some_and(|it| it.as_second() < drain_start.as_second());
    !is_deleting(pod) && !pod::is_finished(pod) && (pod::is_ready(pod) || is_older)
}

/// For an owner whose number of replicas is unknown. Operators mostly give a successor the old pod's name, so this
/// counts the pods of those names that are not Ready. One that does not exist counts only if it `may_still_come`.
async fn count_unready_namesakes(
    view: &View,
    namespace: &str,
    moved: &[MovedPod],
    may_still_come: bool,
) -> Result<usize, Failure> {
    let names = moved.iter().filter_map(|moved| moved.pod.as_ref());
    let namesakes = try_join_all(names.map(|pod| view.look_up_in(namespace, &pod.name))).await?;
    let is_awaited = |namesake: &&Option<Pod>| match namesake {
        Some(pod) => !pod::is_ready(pod) && !pod::is_finished(pod),
        None => may_still_come,
    };
    Ok(namesakes.iter().filter(is_awaited).count())
}

fn blocker(owner: ObjectRef, missing: usize) -> Blocker {
    let message = format!(
        "the next drain waits, because this workload has had pods moved and is {} short",
        text::count(missing, "Ready pod")
    );
    let remedy = format!("Wait. If it lasts: {}", kubectl::describe(&owner));
    Blocker::passing(BlockerReason::MovedPodsNotReady, owner, message).with_remedy(remedy)
}
