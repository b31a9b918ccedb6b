//! Troubles as people read them: one finding for each cause and workload.
//!
//! A forecast has a trouble for each pod and Node. Those with the same cause and workload are merged, and the gravest
//! of them supplies the message and the remedy. What a finding says must hold on each of its Nodes, so Nodes whose drain
//! is not held, or where it is in doubt, get a finding of their own. A finding's lists and texts are cut to a fixed size,
//! but its counts are complete.

mod admission;
mod budgets;
mod isolated;
mod messages;
mod remedies;
mod traffic;
mod unknowns;

use std::collections::{BTreeMap, BTreeSet};

use offramp::scale_planner::v1::{Cause, Finding, Severity};
use offramp::{BlockerReason, ObjectRef, text};
use offramp_disruption::{pod, refusal::Refusal};
pub use traffic::{WithdrawalTerms, dropped_requests};
pub use unknowns::unknowns;

use crate::snapshot::Health;
use crate::{Model, NodeId, PodId, Trouble, TroubleKind};

/// Keeps the answer for thousands of Nodes within a gRPC message. The count is always complete.
pub const MAX_NODES_IN_FINDING: usize = 20;
const MAX_PODS_IN_FINDING: usize = 5;
const MAX_RELATED_IN_FINDING: usize = 10;
/// Text from objects has no limit of its own.
const MAX_FINDING_TEXT_BYTES: usize = 2048;

pub struct Reporter<'a> {
    model: &'a Model<'a>,
    /// The Cluster's namespace, where its MachineDrainRules are.
    rule_namespace: &'a str,
    /// By owner.
    replicas: Vec<Replicas>,
}

#[derive(Clone, Copy, Default)]
struct Replicas {
    all: usize,
    healthy: usize,
}

impl<'a> Reporter<'a> {
    pub fn new(model: &'a Model<'a>, rule_namespace: &'a str) -> Self {
        let mut replicas = vec![Replicas::default(); model.snapshot.owners.len()];
        for pod in &model.snapshot.pods {
            if let Some(owner) = pod.owner {
                replicas[owner].all += usize::from(!pod.health.has_ended());
                replicas[owner].healthy += usize::from(pod.health == Health::Healthy);
            }
        }
        Self {
            model,
            rule_namespace,
            replicas,
        }
    }

    /// Those that block come first, then by cause and by workload.
    pub fn findings(&self, troubles: &[Trouble]) -> Vec<Finding> {
        let mut groups = BTreeMap::<_, Vec<&Trouble>>::new();
        for trouble in troubles
            .iter()
            .filter(|it| !self.is_accepted(it) && !is_unknown(it))
        {
            let (severity, cause, _) = self.classify(trouble);
            let ObjectRef {
                namespace,
                name,
                kind,
            } = self.workload(trouble);
            let key = (severity, cause, namespace, name, kind);
            groups.entry(key).or_default().push(trouble);
        }
        groups
            .values()
            .flat_map(|group| split_by_outlook(group))
            .filter_map(|group| self.merge(&group))
            .chain(self.isolated_pods())
            .collect()
    }

    /// For people: the budgets about which nothing can be said yet.
    pub fn unchecked(&self, troubles: &[Trouble]) -> Vec<String> {
        let unknown = troubles.iter().filter(|it| is_unknown(it));
        let messages: BTreeSet<_> = unknown.map(|it| self.message(it)).collect();
        messages.into_iter().take(MAX_RELATED_IN_FINDING).collect()
    }

    pub fn finding(&self, trouble: &Trouble) -> Finding {
        let (severity, cause, reason) = self.classify(trouble);
        let (surge_cures, about_surge) = self.about_surge(trouble);
        Finding {
            severity: severity.into(),
            reason: reason.into(),
            cause: cause.into(),
            workload: Some(self.workload(trouble)),
            related: self.related(trouble),
            message: text::clip(&self.message(trouble), MAX_FINDING_TEXT_BYTES),
            remedy: text::clip(&self.remedy(trouble), MAX_FINDING_TEXT_BYTES),
            nodes: vec![self.model.node_name(trouble.node).to_owned()],
            node_count: 1,
            pods: vec![self.model.pod_ref(trouble.pod).name],
            pod_count: 1,
            surge_cures,
            about_surge: text::clip(&about_surge, MAX_FINDING_TEXT_BYTES),
            doubt: text::clip(&self.doubt(trouble), MAX_FINDING_TEXT_BYTES),
            accepted: false,
        }
    }

    pub fn blocks(&self, trouble: &Trouble) -> bool {
        self.classify(trouble).0 == Severity::Blocks
    }

    /// One finding for the group, worded after its gravest trouble. Among those of one outlook, the gravest cannot be
    /// cured by a surge.
    fn merge(&self, group: &[&Trouble]) -> Option<Finding> {
        let gravest = group
            .iter()
            .min_by_key(|it| (outlook(it), it.has_room_to_surge))?;
        Some(self.with_places(
            self.finding(gravest),
            group.iter().map(|it| (it.pod, it.node)),
        ))
    }

    fn with_places(
        &self,
        finding: Finding,
        places: impl Iterator<Item = (PodId, NodeId)>,
    ) -> Finding {
        let model = self.model;
        let names =
            |(pod, node): (PodId, _)| (&*model.pods[pod].trimmed.name, model.node_name(node));
        let (pods, nodes): (BTreeSet<_>, BTreeSet<_>) = places.map(names).unzip();
        let first =
            |all: &BTreeSet<&str>, most| all.iter().take(most).map(|it| (*it).to_owned()).collect();
        Finding {
            node_count: nodes.len().try_into().unwrap_or(u32::MAX),
            nodes: first(&nodes, MAX_NODES_IN_FINDING),
            pod_count: pods.len().try_into().unwrap_or(u32::MAX),
            pods: first(&pods, MAX_PODS_IN_FINDING),
            ..finding
        }
    }

    /// Whether the trouble is a loss that the pod's `safe-to-evict: "true"` annotation accepts.
    fn is_accepted(&self, trouble: &Trouble) -> bool {
        matches!(
            trouble.kind,
            TroubleKind::Lost | TroubleKind::RestartsJob | TroubleKind::FailsJob
        ) && self.model.pods[trouble.pod].trimmed.is_safe_to_evict
    }

    /// How grave the trouble is, what `check` calls it, and the blocker that a drain would show for it.
    fn classify(&self, trouble: &Trouble) -> (Severity, Cause, BlockerReason) {
        use TroubleKind::*;
        let blocks = |cause, reason| (Severity::Blocks, cause, reason);
        let hurts = |cause| (Severity::Hurts, cause, BlockerReason::Unspecified);
        let refused = |refusal: Refusal| match refusal.names() {
            (reason, cause) if refusal.waiting_can_help() => (Severity::Hurts, cause, reason),
            (reason, cause) => blocks(cause, reason),
        };
        match trouble.kind {
            Refused(it) => refused(it.refusal),
            SeveralBudgets => refused(Refusal::SeveralBudgets),
            Stranded(_) => blocks(Cause::NoRoom, BlockerReason::Unspecified),
            Denied(denial) => self.classify_denial(denial),
            NeverCompletes | CompletedAndStays => {
                blocks(Cause::WaitsForEver, BlockerReason::WaitingForCompletion)
            }
            StuckTerminating => blocks(Cause::StuckTerminating, BlockerReason::PodStuckTerminating),
            KeepsReturning => blocks(Cause::PodKeepsReturning, BlockerReason::PodKeepsReturning),
            FailsJob => hurts(Cause::JobFails),
            Preempted(_) => hurts(Cause::Preempted),
            Outage if self.replicas(trouble.pod).all == 1 => hurts(Cause::SingleReplica),
            Outage => hurts(Cause::AllReplicasAtOnce),
            Lost => hurts(Cause::BarePod),
            LosesLocalData => hurts(Cause::LocalData),
            RestartsJob => hurts(Cause::RunningJob),
            WaitsForNewNode(_) => hurts(Cause::WaitsForNewNode),
        }
    }

    /// The object that a person would edit to change the pod.
    pub fn owner(&self, pod: PodId) -> Option<ObjectRef> {
        let workload = self.model.owner(pod)?.workload.clone();
        Some(pod::top_owner(workload, &self.model.identity(pod).labels))
    }

    /// The object that the finding is filed under.
    fn workload(&self, trouble: &Trouble) -> ObjectRef {
        let model = self.model;
        if let TroubleKind::Denied(denial) = trouble.kind
            && let Some(object) = self.filed_under(denial)
        {
            return object;
        }
        match (trouble.kind, self.owner(trouble.pod)) {
            (_, Some(owner)) => owner,
            (TroubleKind::Refused(it), None) => model.budget(it.budget).object.clone(),
            (_, None) => model.pod_ref(trouble.pod),
        }
    }

    fn related(&self, trouble: &Trouble) -> Vec<ObjectRef> {
        let mut related = match trouble.kind {
            TroubleKind::Refused(refused) => self.verdict(trouble, refused).related,
            TroubleKind::SeveralBudgets => self.overlap(trouble).related,
            TroubleKind::Denied(denial) => self.related_to_denial(denial),
            _ => Vec::new(),
        };
        related.truncate(MAX_RELATED_IN_FINDING);
        related
    }

    fn replicas(&self, pod: PodId) -> Replicas {
        let owner = self.model.pods[pod].trimmed.owner;
        owner.map(|owner| self.replicas[owner]).unwrap_or_default()
    }
}

/// The lower, the graver: it holds the drain, and then it is certain.
fn outlook(trouble: &Trouble) -> (bool, bool) {
    (!trouble.kind.holds_the_drain(), !trouble.is_certain)
}

/// Puts the troubles of those Nodes together whose gravest trouble has the same outlook.
fn split_by_outlook<'t>(group: &[&'t Trouble]) -> Vec<Vec<&'t Trouble>> {
    let mut gravest = BTreeMap::new();
    for trouble in group {
        let of_node = gravest.entry(trouble.node).or_insert(outlook(trouble));
        *of_node = outlook(trouble).min(*of_node);
    }
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for trouble in group {
        parts
            .entry(gravest[&trouble.node])
            .or_default()
            .push(*trouble);
    }
    parts.into_values().collect()
}

/// The status of a budget that has not been processed says nothing, for better or for worse.
fn is_unknown(trouble: &Trouble) -> bool {
    trouble.kind.refusal() == Some(Refusal::NotProcessed)
}
