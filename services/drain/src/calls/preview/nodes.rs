//! Previews of Nodes from the cluster's present state, without the forecast.
//!
//! A workload has pods on many Nodes, so what is read about it for one Node is kept for the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::drain::v1::{
    PlannedPod, PodAction, PreviewDrainResponse, RemovalMethod, SurgeMode, SurgePlan,
};
use offramp::{Blocker, BlockerReason, Failure};
use offramp_clusters::WorkloadCluster;
use offramp_disruption::pod;
use offramp_forecast::DrainStyle;
use offramp_kinds::capi::{DeletionStage, DrainBehavior, Machine};
use offramp_kinds::marks::withdrawal::is_withdrawn;
use offramp_kinds::node::{EXCLUDE_FROM_LOAD_BALANCERS, NodeExt};
use offramp_kinds::{creation_time, is_deleting, is_true, marks, reference, time};

use super::dry_runs::{self, Writes};
use super::{budget_index::BudgetIndex, forecast::NodePreview};
use crate::act;
use crate::decide::{
    Memory, NodeChange, PatchOutcome, PodPatch, Remark, Situation, Wait, Withdrawal,
    refusing_budgets,
};
use crate::explain::{self, Explainer};
use crate::read::{
    DetailReader, JobFates, Observation, PeerWatches, Peers, SurroundingsReader, Wanted,
    budgets_for,
};
use crate::request::{Policy, Subject};

pub(super) const PREVIEWS_AT_ONCE: usize = 8;
/// Cluster API evicts every 20 s. So a pod that is this much younger than the cordon is not the first to come back.
const RETURNED_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Previewer {
    workload: Arc<WorkloadCluster>,
    deployments: DetailReader,
    server_dry_run: bool,
    /// The previews are of the drains that deleting the Nodes' Machines would bring.
    pub is_for_deletion: bool,
}

struct ObservedNode {
    observed: Observation,
    policy: Policy,
    memory: Memory,
    /// The drain would label the Node for its load balancers.
    would_label: bool,
    /// The drain would fence the Node once its instance is proven to be off.
    may_fence: bool,
    /// Set while Cluster API drains the Node by itself: when it began.
    cluster_api_start: Option<Timestamp>,
    /// Dry runs of surge's patches that failed, and were not refused.
    failed_patches: Vec<Blocker>,
}

/// What the drain of one Node would do with each pod.
#[derive(Default)]
struct Plan {
    pods: Vec<PlannedPod>,
    waits: Vec<(Arc<Pod>, Wait)>,
    remarks: BTreeMap<String, Remark>,
    writes: Writes,
    isolations: Vec<PodPatch>,
    withdrawals: Vec<(Arc<Pod>, Withdrawal)>,
}

fn may_surge(plan: SurgePlan) -> bool {
    matches!(plan, SurgePlan::Surges | SurgePlan::SurgesIfHeld)
}

impl Previewer {
    pub(super) fn new(workload: Arc<WorkloadCluster>, server_dry_run: bool) -> Self {
        let deployments = DetailReader::for_preview(workload.clone());
        Self {
            workload,
            deployments,
            server_dry_run,
            is_for_deletion: false,
        }
    }

    /// All these Nodes' pods are in memory together.
    pub(super) async fn preview(
        &mut self,
        subjects: Vec<(Subject, Policy)>,
    ) -> Result<Vec<NodePreview>, Failure> {
        let budgets = self.workload.view.budgets();
        let is_for_deletion = self.is_for_deletion;
        let observing = stream::iter(subjects)
            .map(|it| observe(it, is_for_deletion))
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
        if self.server_dry_run {
            for nodes in nodes.chunks_mut(PREVIEWS_AT_ONCE) {
                join_all(nodes.iter_mut().map(|it| it.try_ahead(&self.workload))).await;
            }
        }

        let plans: Vec<_> = nodes.iter().map(ObservedNode::plan).collect();
        let mut watches = PeerWatches::default();
        // Each round's answers say what the next has to read: a budget's pods, then its refused workloads, then a dry run
        // of their pod, then the webhook that this names. Room is the forecast's part.
        for _ in 0..4 {
            let refusing = plans.iter().flat_map(|it| refusing_budgets(&it.waits));
            watches.follow(&self.workload, refusing, None, self.server_dry_run);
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
async fn observe(
    (subject, policy): (Subject, Policy),
    is_for_deletion: bool,
) -> Result<ObservedNode, Failure> {
    // Cluster API's own drain only cordons and evicts.
    let is_offramps = !policy.surge.is_ruled_out;
    let is_draining = |it: &&Machine| {
        !is_offramps && is_deleting(*it) && it.deletion_stage() == DeletionStage::Draining
    };
    let machine = subject.machine.as_ref().filter(is_draining);
    let cluster_api_start = machine.and_then(Machine::deletion_progress_time);
    let would_label = is_offramps
        && (is_for_deletion || subject.is_leaving())
        && subject.cluster.is_some()
        && !subject
            .node
            .labels()
            .contains_key(EXCLUDE_FROM_LOAD_BALANCERS);
    let allows_fencing = subject
        .cluster
        .as_ref()
        .is_some_and(|it| is_true(it, marks::FENCING));
    let may_fence = is_offramps && is_for_deletion && allows_fencing && !subject.node.is_ready();
    let view = &subject.workload.view;
    let pods = view.pods_on(&subject.node.name_any()).await?;
    let mut surroundings = SurroundingsReader::default();
    surroundings.set_rules(subject.rules);
    let mut jobs = JobFates::default();
    jobs.read(view, &pods).await;
    let observed = Observation {
        jobs,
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
        would_label,
        may_fence,
        cluster_api_start,
        failed_patches: Vec::new(),
    })
}

impl ObservedNode {
    fn situation(&self) -> Situation<'_> {
        let Self {
            observed,
            policy,
            memory,
            ..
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
        let surging = pods
            .iter()
            .filter(|(pod, _)| may_surge(situation.foresee_surge(pod).0));
        let to_withdraw = surging.flat_map(|(pod, _)| situation.wanted_to_withdraw(pod));
        pods.iter()
            .flat_map(|(pod, _)| situation.wanted_for(pod))
            .chain(to_withdraw)
            .collect()
    }

    fn plan(&self) -> Plan {
        let situation = self.situation();
        let mut plan = Plan::default();
        let node = &self.observed.node;
        let changes = [
            (!node.is_cordoned()).then_some(NodeChange::Cordon),
            (self.may_fence && !node.is_out_of_service()).then_some(NodeChange::MarkOutOfService),
            self.would_label.then_some(NodeChange::LeaveLoadBalancers),
        ];
        plan.writes
            .node_changes
            .extend(changes.into_iter().flatten());
        let pods = situation.classify_all();
        let due = pods
            .iter()
            .filter(|it| it.1.behavior != DrainBehavior::Skip);
        let first_order = due.map(|it| it.1.order).min();
        for entry @ (pod, class) in &pods {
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
            let is_held = matches!(obstacle, Some(Wait::Budget(_) | Wait::SeveralBudgets(_)));
            let deletion = match self.may_fence && class.behavior != DrainBehavior::Skip {
                true => Some(RemovalMethod::Fenced),
                false => (is_held && self.policy.override_after.is_some())
                    .then_some(RemovalMethod::BudgetOverridden),
            };
            // Beside a drain that is under way, only what it is sending itself and no budget explains is worth a try.
            let is_unexplained = obstacle.is_none() && Some(class.order) == first_order;
            let methods = (is_asked && (self.cluster_api_start.is_none() || is_unexplained))
                .then_some(RemovalMethod::Evicted)
                .into_iter()
                .chain(deletion);
            plan.writes
                .removals
                .extend(methods.map(|method| (pod.clone(), method)));
            if is_withdrawn(pod) {
                planned.withdrawal.get_or_insert_default().withdrawn = true;
            } else if may_surge(planned.surge()) {
                plan.isolations.extend(situation.trial_isolation(pod));
                if let Some(traffic) = situation.plan_traffic(pod, None) {
                    planned.withdrawal.insert(traffic.report).withdrawn =
                        traffic.withdrawal.is_some();
                    plan.withdrawals
                        .extend(traffic.withdrawal.map(|it| (pod.clone(), it)));
                }
            }
            // A pod that surges gets past its budget, so it has no blocker.
            let wait = obstacle.filter(|_| planned.surge() != SurgePlan::Surges);
            let has_returned = is_drained && self.has_returned(pod);
            let wait = has_returned.then_some(Wait::Returning(None)).or(wait);
            plan.waits.extend(wait.map(|wait| (pod.clone(), wait)));
            plan.pods.push(planned);
        }
        plan.pods.sort_by_key(|it| {
            (
                it.action() == PodAction::Skip,
                it.action() == PodAction::StopLast,
                it.order,
            )
        });
        plan
    }

    /// Whether the pod has come to the Node well into Cluster API's drain, which then evicts its like for ever.
    fn has_returned(&self, pod: &Pod) -> bool {
        let (node, cordon) = (&self.observed.node, pod::cordon_taint());
        let taint = node.taints().iter().find(|it| it.key == cordon.key);
        let cordoned = taint.and_then(|it| Some(it.time_added.as_ref()?.0));
        let start = self.cluster_api_start.filter(|_| node.is_cordoned());
        start.is_some_and(|start| {
            let start = cordoned.map_or(start, |cordoned| cordoned.max(start));
            creation_time(pod) > Some(time::later(start, RETURNED_AFTER))
        })
    }

    /// Sends the dry runs that shape the plan. A refusal goes into the memory as a drain's would, so the next plan has a
    /// pod evicted with no surge, or says why it does not end.
    async fn try_ahead(&mut self, workload: &WorkloadCluster) {
        let (plan, now) = (self.plan(), self.memory.start);
        let overdue = self.situation().trials(&plan.waits);
        let refusals = join_all(
            overdue
                .iter()
                .map(|it| act::try_final_deletion(workload, it)),
        )
        .await;
        for (pod, refusal) in overdue.iter().zip(refusals) {
            self.memory.trial_answered(pod, refusal, now);
        }
        let tries = plan
            .withdrawals
            .iter()
            .map(|(pod, it)| act::try_withdrawal(workload, pod, it));
        for ((pod, _), outcome) in plan.withdrawals.iter().zip(join_all(tries).await) {
            self.memory.withdrawals.answered(pod, outcome, now);
        }
        let patches = plan.isolations;
        for (patch, outcome) in patches
            .iter()
            .zip(dry_runs::try_patches(workload, &patches).await)
        {
            match outcome {
                PatchOutcome::Applied | PatchOutcome::Stale => {}
                PatchOutcome::Refused(_) => {
                    self.memory.surges.sent(patch, now);
                    self.memory.surges.answered(&patch.pod, outcome, now);
                }
                PatchOutcome::Failed(error) => self.failed_patches.push(Blocker {
                    waiting_can_help: false,
                    ..explain::failing(reference(&*patch.pod), &error)
                }),
            }
        }
    }

    /// With `rehearse_on`, it also sends the plan's writes there as dry runs.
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
        let mut blockers = explainer.preview(&plan.waits, &plan.remarks);
        blockers.extend_from_slice(&self.failed_patches);
        if let Some(workload) = rehearse_on {
            blockers.extend(dry_runs::refusals(workload, &plan.writes, &explainer).await?);
            let is_refused = blockers
                .iter()
                .any(|it| it.reason() == BlockerReason::PatchRefused);
            if is_refused && !observed.node.is_cordoned() {
                blockers.retain(|it| !explain::waits_for_a_move(it));
            }
        }
        let node = &*observed.node;
        // A Node that has never reported its condition has not been Ready since it was created.
        let since = node.ready_transition_time().or(creation_time(node));
        let not_ready_since = since.filter(|_| !node.is_ready());
        let mode = policy.surge.mode.clone().unwrap_or(SurgeMode::Never);
        let response = PreviewDrainResponse {
            node: node.name_any(),
            provider_id: node.provider_id().to_owned(),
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
