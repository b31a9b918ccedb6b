//! PreviewDrain: what a drain would do, worked out without changing anything.
//!
//! It uses the drain's own `decide` and `explain` on one observation, but judges every pod as if its turn had come.
//! `forecast` then adds what would show only once the drain is under way. A workload API that never answers gives a
//! blocker. One that stops answering halfway gives an error, so that half a preview cannot pass for a whole one.

mod forecast;
mod many;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use offramp::drain::v1::{
    PodAction, PreviewDrainRequest, PreviewDrainResponse, SurgeMode, SurgePlan,
};
use offramp::{Blocker, ClusterRef, ErrorReason, Failure};
use offramp_clusters::{Survey, WorkloadCluster, api_timed_out};
use offramp_disruption::budget::{self, BudgetRuling};
use offramp_disruption::{pod, rules::Rules};
use offramp_forecast::DrainStyle;
use offramp_kinds::{
    capi::DrainBehavior, creation_time, is_deleting, node::NodeExt, reference, time,
};
use offramp_runtime::{Stop, off_the_runtime};

use self::forecast::NodePreview;
pub(crate) use self::many::preview_many;
use crate::act;
use crate::decide::{Memory, Remark, ReplyKind, Situation, Wait, refusing_budgets};
use crate::explain::Explainer;
use crate::read::{DeploymentReader, Observation, PeerWatches, SurroundingsReader, budgets_for};
use crate::request::{self, Management, Policy, Purpose, Subject, management_too_slow};

pub(crate) async fn preview(
    management: &Management,
    request: PreviewDrainRequest,
    stop: Stop,
) -> Result<PreviewDrainResponse, Failure> {
    let target = request::validate(request.target)?;
    let mut policy = Policy::new(request.options.unwrap_or_default())?;
    policy.surge.is_ruled_out = request.without_surge;
    let purpose = if request.target_from_machine {
        Purpose::PreviewFromMachine
    } else {
        Purpose::Preview
    };
    let prepared = stop
        .before(Subject::prepare(management, &target, purpose))
        .await
        .ok_or_else(management_too_slow)??;

    let mut api_reached = false;
    let looking = async {
        // Start the watch of budgets now, so that on a slow link its first list overlaps the read of the Node.
        let _started = prepared.workload.view.budgets();
        let subject = prepared.find_node(management, &target).await?;
        api_reached = true;
        policy
            .surge
            .apply_subject(&subject, &target, request.target_from_machine);
        let workload = subject.workload.clone();
        let looking = Box::pin(preview_node(subject, &policy, request.server_dry_run));
        if request.skip_forecast {
            return Ok(looking.await?.into_response());
        }
        // The forecast needs a read of the whole cluster. That gets half of the remaining time, so that a caller with
        // a short deadline and a large cluster still gets the preview itself.
        let surveying = tokio::time::timeout(
            stop.remaining() / 2,
            Box::pin(Survey::read(&workload.client, &management.snapshot_memory)),
        );
        let (preview, survey) = tokio::try_join!(looking, async { Ok(surveying.await) })?;
        let survey = survey.unwrap_or_else(|_| Err(api_timed_out()));
        let (mut previews, notes) =
            add_forecast(vec![preview], survey, target.cluster.as_ref()).await?;
        Ok(PreviewDrainResponse {
            notes,
            ..previews.pop().unwrap_or_default()
        })
    };
    match stop
        .before(looking)
        .await
        .unwrap_or_else(|| Err(api_timed_out()))
    {
        // Half a preview must not pass for a whole one.
        Err(failure) if failure.reason == ErrorReason::ApiUnreachable && api_reached => {
            Err(Failure::new(ErrorReason::ApiError, failure.message))
        }
        Err(failure) if failure.reason == ErrorReason::ApiUnreachable => Ok(PreviewDrainResponse {
            blockers: vec![failure.to_blocker(request::node_ref(&target))],
            blocker_count: 1,
            node: target.node,
            ..PreviewDrainResponse::default()
        }),
        result => result,
    }
}

/// Returns the finished previews, and the notes about all of them. If the forecast fails, a note says why.
pub(crate) async fn add_forecast(
    mut previews: Vec<NodePreview>,
    survey: Result<Survey, Failure>,
    cluster: Option<&ClusterRef>,
) -> Result<(Vec<PreviewDrainResponse>, Vec<String>), Failure> {
    let namespace = cluster
        .map(|cluster| cluster.namespace.clone())
        .unwrap_or_default();
    off_the_runtime(move || {
        let notes =
            survey.and_then(|survey| forecast::add_to(&mut previews, &survey.snapshot, &namespace));
        let notes = notes.unwrap_or_else(|failure| {
            vec![format!(
                "Whether the replacements would find room is unknown: {failure}"
            )]
        });
        Ok((
            previews
                .into_iter()
                .map(NodePreview::into_response)
                .collect(),
            notes,
        ))
    })
    .await
}

/// Previews one Node from the cluster's present state, without the forecast.
pub(crate) async fn preview_node(
    subject: Subject,
    policy: &Policy,
    server_dry_run: bool,
) -> Result<NodePreview, Failure> {
    let Subject {
        workload,
        node,
        rules,
        ..
    } = subject;
    let mode = policy.surge.mode.clone().unwrap_or(SurgeMode::Never);
    let style = DrainStyle {
        rules: rules.clone(),
        surge: Some(mode).filter(|_| !policy.surge.is_ruled_out),
        pod_selector: policy.pod_selector.clone(),
        goes_undrained: false,
    };
    let mut observed = observe(&workload, node, rules).await?;
    let now = Timestamp::now();
    let mut memory = Memory::starting(now);
    memory.saw_node(&observed.node, now);
    read_deployments(&workload, &mut observed, policy, &memory).await;
    let situation = Situation {
        observed: &observed,
        policy,
        memory: &memory,
        now,
    };
    let classified = situation.classify_all();

    let mut waits = Vec::new();
    let mut to_evict = Vec::new();
    let mut pods = Vec::new();
    let mut remarks = BTreeMap::new();
    for entry in &classified {
        let (pod, class) = entry;
        let mut planned = situation.plan(pod, class);
        let obstacle = situation.first_obstacle(entry);
        let is_drained = class.behavior == DrainBehavior::Drain;
        if is_drained
            && matches!(
                obstacle,
                None | Some(Wait::Budget(_) | Wait::SeveralBudgets(_))
            )
        {
            let (surge, remark) = situation.foresee_surge(pod);
            planned.set_surge(surge);
            if let Remark::Cannot(why) = &remark {
                planned.why_no_surge.clone_from(why);
            }
            remarks.insert(pod::uid(pod).to_owned(), remark);
        }
        if is_drained && matches!(obstacle, None | Some(Wait::Budget(_))) {
            to_evict.push(&**pod);
        }
        // A pod that surges gets past its budget, so it has no blocker.
        if let Some(wait) = obstacle
            && planned.surge() != SurgePlan::Surges
        {
            waits.push((pod.clone(), wait));
        }
        pods.push(planned);
    }
    let peers = PeerWatches::of(&workload.view, refusing_budgets(&waits));
    peers.await_first_lists().await;
    let explainer = Explainer {
        observed: &observed,
        policy,
        memory: &memory,
        peers: &peers.peers(),
        now,
    };
    let mut blockers = explainer.waits(&waits, &remarks);
    if server_dry_run {
        blockers.extend(foreseen_refusals(&workload, &to_evict, policy, &explainer).await?);
    }

    pods.sort_by_key(|planned| (planned.action() == PodAction::Skip, planned.order));
    let response = PreviewDrainResponse {
        node: observed.node.name_any(),
        pods,
        blockers,
        node_unreachable: observed.node.is_unreachable(),
        node_ready: observed.node.is_ready(),
        not_ready_for: not_ready_for(&observed.node, now).map(Into::into),
        interruption: observed.node.interruption().unwrap_or_default().to_owned(),
        api_reached: true,
        server_dry_run,
        surge: mode.into(),
        lists_budgets: true,
        ..PreviewDrainResponse::default()
    };
    Ok(NodePreview { response, style })
}

/// A Node that has never reported its condition has not been Ready since it was created.
fn not_ready_for(node: &Node, now: Timestamp) -> Option<Duration> {
    let since = node.ready_transition_time().or(creation_time(node))?;
    (!node.is_ready()).then(|| time::elapsed(since, now))
}

/// Reads what surge needs to know. One answer can make further reads necessary, so this repeats until none is left. A
/// preview counts no replacements, so it watches nothing.
async fn read_deployments(
    workload: &Arc<WorkloadCluster>,
    observed: &mut Observation,
    policy: &Policy,
    memory: &Memory,
) {
    let mut reader = DeploymentReader::for_preview(workload.clone());
    loop {
        let situation = Situation {
            observed,
            policy,
            memory,
            now: memory.start,
        };
        let classified = situation.classify_all().into_iter();
        let leaving = classified
            .filter(|(pod, class)| class.behavior == DrainBehavior::Drain && !is_deleting(&**pod));
        let wanted = leaving
            .flat_map(|(pod, _)| situation.wanted_for(&pod))
            .collect();
        if !reader.read(&wanted) {
            return;
        }
        reader.changed().await;
        observed.deployments = Arc::new(reader.known());
    }
}

/// A preview says nothing about volumes, so it reads none.
async fn observe(
    workload: &WorkloadCluster,
    node: Node,
    rules: Rules,
) -> Result<Observation, Failure> {
    let pods = workload.view.pods_on(&node.name_any()).await?;
    let mut surroundings = SurroundingsReader::default();
    surroundings.set_rules(rules);
    let budgets = workload.view.budgets();
    let (surroundings, budgets) = tokio::try_join!(
        surroundings.read(&workload.view, &pods),
        budgets_for(&budgets, &pods)
    )?;
    Ok(Observation {
        node: Arc::new(node),
        pods,
        budgets,
        surroundings,
        ..Observation::default()
    })
}

/// Sends each eviction as a dry run, and returns a blocker for each refusal that a budget does not already explain.
async fn foreseen_refusals(
    workload: &WorkloadCluster,
    pods: &[&Pod],
    policy: &Policy,
    explainer: &Explainer<'_>,
) -> Result<Vec<Blocker>, Failure> {
    let replies = try_join_all(
        pods.iter()
            .map(|pod| act::try_eviction(workload, pod, policy.grace_period)),
    )
    .await?;
    let mut blockers = Vec::new();
    for (pod, reply) in pods.iter().zip(replies) {
        let budgets = &explainer.observed.budgets;
        let is_held = matches!(budget::ruling(pod, budgets), BudgetRuling::Refused(_));
        let mut blocker =
            explainer.with_owner_and_since(pod, explainer.reply(reference(*pod), &reply));
        match reply.kind {
            ReplyKind::Accepted | ReplyKind::NotThere => continue,
            // The budget's own blocker says more.
            ReplyKind::HeldByBudget | ReplyKind::Deferred if is_held => continue,
            // Half a preview must not pass for a whole one.
            ReplyKind::Unanswered => {
                return Err(Failure::new(ErrorReason::ApiError, reply.message));
            }
            ReplyKind::ServerUnavailable => blocker.waiting_can_help = false,
            _ => {}
        }
        blockers.push(blocker);
    }
    Ok(blockers)
}
