//! Previews of Nodes from the cluster's present state, without the forecast.
//!
//! A workload has pods on many Nodes, so what is read about it for one Node is kept for the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::{PlannedPod, PodAction, PreviewDrainResponse, SurgeMode, SurgePlan};
use offramp::{Blocker, ErrorReason, Failure};
use offramp_clusters::WorkloadCluster;
use offramp_disruption::budget::{self, BudgetRuling};
use offramp_disruption::pod;
use offramp_forecast::DrainStyle;
use offramp_kinds::{
    capi::DrainBehavior, creation_time, is_deleting, node::NodeExt, reference, time,
};

use super::{budget_index::BudgetIndex, forecast::NodePreview};
use crate::act;
use crate::decide::{Memory, Remark, ReplyKind, Situation, Wait, refusing_budgets};
use crate::explain::Explainer;
use crate::read::{
    DetailReader, Observation, PeerWatches, Peers, SurroundingsReader, Wanted, budgets_for,
};
use crate::request::{Policy, Subject};

pub(super) const PREVIEWS_AT_ONCE: usize = 8;

pub(super) struct Previewer {
    workload: Arc<WorkloadCluster>,
    deployments: DetailReader,
    server_dry_run: bool,
}

struct ObservedNode {
    observed: Observation,
    policy: Policy,
    memory: Memory,
}

/// What the drain of one Node would do with each pod.
#[derive(Default)]
struct Plan {
    pods: Vec<PlannedPod>,
    waits: Vec<(Arc<Pod>, Wait)>,
    remarks: BTreeMap<String, Remark>,
    to_evict: Vec<Arc<Pod>>,
}

impl Previewer {
    pub(super) fn new(workload: Arc<WorkloadCluster>, server_dry_run: bool) -> Self {
        let deployments = DetailReader::for_preview(workload.clone());
        Self {
            workload,
            deployments,
            server_dry_run,
        }
    }

    /// All these Nodes' pods are in memory together.
    pub(super) async fn preview(
        &mut self,
        subjects: Vec<(Subject, Policy)>,
    ) -> Result<Vec<NodePreview>, Failure> {
        let budgets = self.workload.view.budgets();
        let observing = stream::iter(subjects)
            .map(observe)
            .buffered(PREVIEWS_AT_ONCE);
        let mut nodes: Vec<_> = observing.try_collect().await?;
        let pods: Vec<_> = nodes
            .iter()
            .flat_map(|it| it.observed.pods.clone())
            .collect();
        let budgets = BudgetIndex::new(budgets_for(&budgets, &pods).await?);
        for ObservedNode { observed, .. } in &mut nodes {
            observed.budgets = budgets.for_pods(&observed.pods);
        }
        self.read_deployments(&mut nodes).await;

        let plans: Vec<_> = nodes.iter().map(ObservedNode::plan).collect();
        let mut watches = PeerWatches::default();
        // A budget's pods say what else has to be read about it. Room is the forecast's part.
        for _ in 0..2 {
            let refusing = plans.iter().flat_map(|it| refusing_budgets(&it.waits));
            watches.follow(&self.workload, refusing, None);
            watches.await_first_lists().await;
        }
        let peers = watches.peers();
        let rehearse_on = self.server_dry_run.then_some(&*self.workload);
        let explain = |(node, plan): (ObservedNode, _)| node.explain(plan, &peers, rehearse_on);
        let explaining = stream::iter(nodes.into_iter().zip(plans)).map(explain);
        explaining.buffered(PREVIEWS_AT_ONCE).try_collect().await
    }

    /// Reads what surge needs to know. One answer can make further reads necessary, so this repeats until none is
    /// left. A preview counts no replacements, so it watches nothing.
    async fn read_deployments(&mut self, nodes: &mut [ObservedNode]) {
        loop {
            let known = Arc::new(self.deployments.known());
            for node in &mut *nodes {
                node.observed.details = known.clone();
            }
            let wanted = nodes.iter().flat_map(ObservedNode::wanted).collect();
            if !self.deployments.read(&wanted) {
                return;
            }
            while self.deployments.read(&BTreeSet::new()) {
                self.deployments.changed().await;
            }
        }
    }
}

/// A preview says nothing about volumes, so it reads none.
async fn observe((subject, policy): (Subject, Policy)) -> Result<ObservedNode, Failure> {
    let view = &subject.workload.view;
    let pods = view.pods_on(&subject.node.name_any()).await?;
    let mut surroundings = SurroundingsReader::default();
    surroundings.set_rules(subject.rules);
    let observed = Observation {
        surroundings: surroundings.read(view, &pods).await?,
        node: Arc::new(subject.node),
        pods,
        ..Observation::default()
    };
    let mut memory = Memory::starting(Timestamp::now());
    memory.saw_node(&observed.node, memory.start);
    Ok(ObservedNode {
        observed,
        policy,
        memory,
    })
}

impl ObservedNode {
    fn situation(&self) -> Situation<'_> {
        let Self {
            observed,
            policy,
            memory,
        } = self;
        Situation {
            observed,
            policy,
            memory,
            now: memory.start,
        }
    }

    fn wanted(&self) -> Vec<Wanted> {
        let situation = self.situation();
        let mut pods = situation.classify_all();
        pods.retain(|(pod, class)| class.behavior == DrainBehavior::Drain && !is_deleting(&**pod));
        pods.iter()
            .flat_map(|(pod, _)| situation.wanted_for(pod))
            .collect()
    }

    fn plan(&self) -> Plan {
        let situation = self.situation();
        let mut plan = Plan::default();
        for entry @ (pod, class) in &situation.classify_all() {
            let mut planned = situation.plan(pod, class);
            let obstacle = situation.first_obstacle(entry);
            let is_drained = class.behavior == DrainBehavior::Drain;
            let is_asked = is_drained && matches!(obstacle, None | Some(Wait::Budget(_)));
            if is_asked || matches!(obstacle, Some(Wait::SeveralBudgets(_))) {
                let (surge, remark) = situation.foresee_surge(pod);
                planned.set_surge(surge);
                if let Remark::Cannot(why) = &remark {
                    planned.why_no_surge.clone_from(why);
                }
                plan.remarks.insert(pod::uid(pod).to_owned(), remark);
            }
            plan.to_evict.extend(is_asked.then(|| pod.clone()));
            // A pod that surges gets past its budget, so it has no blocker.
            let wait = obstacle.filter(|_| planned.surge() != SurgePlan::Surges);
            plan.waits.extend(wait.map(|wait| (pod.clone(), wait)));
            plan.pods.push(planned);
        }
        plan.pods
            .sort_by_key(|it| (it.action() == PodAction::Skip, it.order));
        plan
    }

    /// With `rehearse_on`, it also sends the evictions there as dry runs.
    async fn explain(
        self,
        plan: Plan,
        peers: &Peers,
        rehearse_on: Option<&WorkloadCluster>,
    ) -> Result<NodePreview, Failure> {
        let Situation {
            observed,
            policy,
            memory,
            now,
        } = self.situation();
        let explainer = Explainer {
            observed,
            policy,
            memory,
            peers,
            now,
        };
        let mut blockers = explainer.waits(&plan.waits, &plan.remarks);
        if let Some(workload) = rehearse_on {
            blockers.extend(foreseen_refusals(workload, &plan.to_evict, &explainer).await?);
        }
        let node = &*observed.node;
        // A Node that has never reported its condition has not been Ready since it was created.
        let since = node.ready_transition_time().or(creation_time(node));
        let not_ready_since = since.filter(|_| !node.is_ready());
        let mode = policy.surge.mode.clone().unwrap_or(SurgeMode::Never);
        let response = PreviewDrainResponse {
            node: node.name_any(),
            pods: plan.pods,
            blockers,
            node_unreachable: node.is_unreachable(),
            node_ready: node.is_ready(),
            not_ready_for: not_ready_since.map(|since| time::elapsed(since, now).into()),
            interruption: node.interruption().unwrap_or_default().to_owned(),
            api_reached: true,
            server_dry_run: rehearse_on.is_some(),
            surge: mode.into(),
            lists_budgets: true,
            ..PreviewDrainResponse::default()
        };
        let style = DrainStyle {
            rules: observed.surroundings.rules.clone(),
            surge: Some(mode).filter(|_| !policy.surge.is_ruled_out),
            pod_selector: policy.pod_selector.clone(),
            goes_undrained: false,
            leaves_returning_pods: policy.leave_returning_pods,
        };
        Ok(NodePreview { response, style })
    }
}

/// Sends each eviction as a dry run, and returns a blocker for each refusal that a budget does not already explain.
async fn foreseen_refusals(
    workload: &WorkloadCluster,
    pods: &[Arc<Pod>],
    explainer: &Explainer<'_>,
) -> Result<Vec<Blocker>, Failure> {
    let grace = explainer.policy.grace_period;
    let replies = try_join_all(
        pods.iter()
            .map(|pod| act::try_eviction(workload, pod, grace)),
    )
    .await?;
    let mut blockers = Vec::new();
    for (pod, reply) in pods.iter().zip(replies) {
        let budgets = &explainer.observed.budgets;
        let is_held = matches!(budget::ruling(pod, budgets), BudgetRuling::Refused(_));
        let mut blocker =
            explainer.with_owner_and_since(pod, explainer.reply(reference(&**pod), &reply));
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
