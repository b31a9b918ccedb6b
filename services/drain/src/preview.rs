//! What a drain would do, read without changing anything.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::{PlannedPod, PodAction, PreviewDrainRequest, PreviewDrainResponse};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{Workloads, pods_on, silence};
use offramp_disruption::class::{self, Class};
use offramp_disruption::pod;
use offramp_kinds::{capi::DrainBehavior, node::NodeExt, reference};
use offramp_runtime::Stop;

use crate::decide::{classify_all, first_obstacle};
use crate::explain::Explainer;
use crate::peers::{self, Peers};
use crate::run::management_too_slow;
use crate::subject::{self, Subject};
use crate::{memory::Memory, observe::Observer, policy::Policy, snapshot::Snapshot};

pub(crate) async fn preview(
    workloads: &Workloads,
    request: PreviewDrainRequest,
    stop: Stop,
) -> Result<PreviewDrainResponse, Failure> {
    let target = subject::validate(request.target)?;
    let policy = Policy::new(request.options.unwrap_or_default())?;
    let prepared = stop
        .before(Subject::prepare(workloads, &target))
        .await
        .ok_or_else(management_too_slow)??;

    let mut api_reached = false;
    let looking = async {
        let subject = prepared.find_node(workloads, &target).await?;
        api_reached = true;
        look(subject, &policy).await
    };
    match stop.before(looking).await.unwrap_or_else(|| Err(silence())) {
        // Half a preview must not pass for a whole one.
        Err(failure) if failure.reason == ErrorReason::ApiUnreachable && api_reached => {
            Err(Failure::new(ErrorReason::ApiError, failure.message))
        }
        Err(failure) if failure.reason == ErrorReason::ApiUnreachable => Ok(PreviewDrainResponse {
            blockers: vec![failure.to_blocker(subject::node_ref(&target))],
            blocker_count: 1,
            node: target.node,
            ..PreviewDrainResponse::default()
        }),
        result => result,
    }
}

async fn look(subject: Subject, policy: &Policy) -> Result<PreviewDrainResponse, Failure> {
    let Subject {
        workload,
        node,
        rules,
        ..
    } = subject;
    let mut observer = Observer::new(&workload, rules);
    let pods = pods_on(&workload.client, &node.name_any())
        .await?
        .into_iter()
        .map(Arc::new)
        .collect();
    let snapshot = observer.snapshot(Arc::new(node), pods).await?;

    let now = Timestamp::now();
    let classed = classify_all(&snapshot, policy, false, now);
    let waits: Vec<_> = classed
        .iter()
        .filter_map(|entry| Some((entry.0.clone(), first_obstacle(entry, &snapshot, policy)?)))
        .collect();
    let peers = Peers::read(workload.client.clone(), peers::refusing_budgets(&waits)).await;
    let memory = Memory {
        start: now,
        ..Memory::default()
    };
    let (blockers, blocker_count) = offramp::rank_blockers(
        Explainer {
            snapshot: &snapshot,
            memory: &memory,
            peers: &peers,
            now,
        }
        .waits(&waits),
    );

    let mut pods: Vec<_> = classed
        .iter()
        .map(|(pod, class)| plan(pod, class, &snapshot))
        .collect();
    pods.sort_by_key(|planned| (planned.action() == PodAction::Skip, planned.order));
    Ok(PreviewDrainResponse {
        node: snapshot.node.name_any(),
        pods,
        blockers,
        blocker_count,
        node_unreachable: snapshot.node.is_unreachable(),
        node_ready: snapshot.node.is_ready(),
        api_reached: true,
    })
}

fn plan(pod: &Pod, class: &Class, snapshot: &Snapshot) -> PlannedPod {
    let action = match class.behavior {
        DrainBehavior::Drain => PodAction::Evict,
        DrainBehavior::WaitCompleted => PodAction::WaitForCompletion,
        DrainBehavior::Skip => PodAction::Skip,
    };
    let interrupted = action == PodAction::Evict && !pod::is_finished(pod);
    PlannedPod {
        pod: Some(reference(pod)),
        owner: pod::workload(pod),
        action: action.into(),
        order: class.order,
        why: class.basis.to_string(),
        lost_volumes: if interrupted {
            pod::empty_dirs(pod)
        } else {
            Vec::new()
        },
        lost_for_good: interrupted && class::is_lost_for_good(pod, &snapshot.lookups.surroundings),
    }
}
