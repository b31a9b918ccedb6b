//! Troubles as people read them: one finding for each cause and workload.
//!
//! A forecast has a trouble for each pod and Node. Those with the same cause and workload are merged, and the gravest
//! of them supplies the message and the remedy. A finding's lists and texts are cut to a fixed size, but its counts are
//! complete.

mod isolated;
mod messages;
mod remedies;
mod unknowns;

use std::collections::{BTreeMap, BTreeSet};

use offramp::scale_planner::v1::{Cause, Finding, Severity};
use offramp::{ObjectRef, text};
pub use unknowns::unknowns;

use crate::snapshot::Health;
use crate::{Model, NodeId, PodId, Trouble, TroubleKind};

const MAX_NODES_IN_FINDING: usize = 20;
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
        for trouble in troubles.iter().filter(|trouble| !self.is_accepted(trouble)) {
            let cause = self.cause(trouble);
            let workload = self.workload(trouble);
            let key = (
                severity(cause),
                cause,
                workload.namespace,
                workload.name,
                workload.kind,
            );
            groups.entry(key).or_default().push(trouble);
        }
        groups
            .values()
            .filter_map(|group| self.merge(group))
            .chain(self.isolated_pods())
            .collect()
    }

    pub fn finding(&self, trouble: &Trouble) -> Finding {
        let cause = self.cause(trouble);
        let (surge_cures, about_surge) = self.about_surge(trouble);
        Finding {
            severity: severity(cause).into(),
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
        }
    }

    pub fn blocks(&self, trouble: &Trouble) -> bool {
        severity(self.cause(trouble)) == Severity::Blocks
    }

    /// One finding for the group, worded after its gravest trouble. The gravest is certain, then holds the drain, then
    /// cannot be cured by a surge.
    fn merge(&self, group: &[&Trouble]) -> Option<Finding> {
        let gravest = group.iter().min_by_key(|it| {
            (
                !it.is_certain,
                !it.kind.holds_the_drain(),
                it.has_room_to_surge,
            )
        })?;
        let listed = self.listing(group.iter().map(|it| (it.pod, it.node)));
        Some(Finding {
            node_count: listed.node_count,
            nodes: listed.nodes,
            pod_count: listed.pod_count,
            pods: listed.pods,
            ..self.finding(gravest)
        })
    }

    /// A finding with nothing but these pods and Nodes.
    fn listing(&self, places: impl Iterator<Item = (PodId, NodeId)>) -> Finding {
        let (pods, nodes): (BTreeSet<_>, BTreeSet<_>) = places
            .map(|(pod, node)| {
                (
                    &self.model.pods[pod].trimmed.name,
                    self.model.node_name(node),
                )
            })
            .unzip();
        Finding {
            node_count: nodes.len().try_into().unwrap_or(u32::MAX),
            nodes: nodes
                .into_iter()
                .take(MAX_NODES_IN_FINDING)
                .map(str::to_owned)
                .collect(),
            pod_count: pods.len().try_into().unwrap_or(u32::MAX),
            pods: pods
                .into_iter()
                .take(MAX_PODS_IN_FINDING)
                .cloned()
                .collect(),
            ..Finding::default()
        }
    }

    /// Whether the trouble is a loss that the pod's `safe-to-evict: "true"` annotation accepts.
    fn is_accepted(&self, trouble: &Trouble) -> bool {
        matches!(trouble.kind, TroubleKind::Lost | TroubleKind::RestartsJob)
            && self.model.pods[trouble.pod].trimmed.is_safe_to_evict
    }

    fn cause(&self, trouble: &Trouble) -> Cause {
        match trouble.kind {
            TroubleKind::NeverAllowed(_) | TroubleKind::BudgetNotProcessed(_) => {
                Cause::BudgetNeverAllows
            }
            TroubleKind::SeveralBudgets => Cause::SeveralBudgets,
            TroubleKind::HeldByBrokenPod { .. } | TroubleKind::HeldByMissingPods(_) => {
                Cause::BrokenWorkload
            }
            TroubleKind::HeldForRoom { .. } | TroubleKind::Stranded(_) => Cause::NoRoom,
            TroubleKind::WebhookDown(_) | TroubleKind::WebhookBroken(_) => Cause::WebhookDown,
            TroubleKind::NeverCompletes | TroubleKind::CompletedAndStays => Cause::WaitsForEver,
            TroubleKind::StuckTerminating => Cause::StuckTerminating,
            TroubleKind::Outage if self.replicas(trouble.pod).all == 1 => Cause::SingleReplica,
            TroubleKind::Outage => Cause::AllReplicasAtOnce,
            TroubleKind::Lost => Cause::BarePod,
            TroubleKind::LosesLocalData => Cause::LocalData,
            TroubleKind::RestartsJob => Cause::RunningJob,
            TroubleKind::WaitsForNewNode(_) => Cause::WaitsForNewNode,
            TroubleKind::HeldByOperator(_) => Cause::HeldByOperator,
        }
    }

    /// The object that the finding is filed under.
    fn workload(&self, trouble: &Trouble) -> ObjectRef {
        if let TroubleKind::WebhookBroken(webhook) = trouble.kind {
            return self.model.snapshot.webhooks[webhook].service.clone();
        }
        match (self.model.owner(trouble.pod), trouble.kind.budget()) {
            (Some(owner), _) => owner.workload.clone(),
            (None, Some(budget)) => self.model.budget(budget).object.clone(),
            (None, None) => self.model.pod_ref(trouble.pod),
        }
    }

    fn related(&self, trouble: &Trouble) -> Vec<ObjectRef> {
        let model = self.model;
        let budget = trouble
            .kind
            .budget()
            .map(|budget| model.budget(budget).object.clone());
        let others = match trouble.kind {
            TroubleKind::SeveralBudgets => {
                self.budgets_of(trouble.pod).into_iter().cloned().collect()
            }
            TroubleKind::HeldByBrokenPod { peer, .. } | TroubleKind::HeldForRoom { peer, .. } => {
                vec![model.pod_ref(peer)]
            }
            TroubleKind::WebhookDown(webhook) | TroubleKind::WebhookBroken(webhook) => {
                vec![model.snapshot.webhooks[webhook].configuration.clone()]
            }
            _ => Vec::new(),
        };
        budget
            .into_iter()
            .chain(others)
            .take(MAX_RELATED_IN_FINDING)
            .collect()
    }

    /// The one that covers the most pods comes first.
    fn budgets_of(&self, pod: PodId) -> Vec<&'a ObjectRef> {
        let model = self.model;
        let mut budgets: Vec<_> = model.budgets_of(pod).collect();
        budgets.sort_by_key(|it| {
            (
                std::cmp::Reverse(model.pods_under(*it).len()),
                &model.budget(*it).object.name,
            )
        });
        budgets
            .into_iter()
            .map(|budget| &model.budget(budget).object)
            .collect()
    }

    fn replicas(&self, pod: PodId) -> Replicas {
        let owner = self.model.pods[pod].trimmed.owner;
        owner.map(|owner| self.replicas[owner]).unwrap_or_default()
    }
}

fn severity(cause: Cause) -> Severity {
    match cause {
        Cause::BudgetNeverAllows
        | Cause::SeveralBudgets
        | Cause::BrokenWorkload
        | Cause::NoRoom
        | Cause::WebhookDown
        | Cause::WaitsForEver
        | Cause::StuckTerminating
        | Cause::Unspecified => Severity::Blocks,
        Cause::SingleReplica
        | Cause::AllReplicasAtOnce
        | Cause::BarePod
        | Cause::LocalData
        | Cause::RunningJob
        | Cause::WaitsForNewNode
        | Cause::HeldByOperator
        | Cause::PodStillIsolated => Severity::Hurts,
    }
}
