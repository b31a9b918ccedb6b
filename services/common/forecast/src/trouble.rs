//! What can go wrong when a pod has to leave its Node.

use crate::{BudgetId, NodeId, PodId};

#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub pod: PodId,
    /// The Node that it has to leave.
    pub node: NodeId,
    pub kind: TroubleKind,
    /// False if it depends on where the scheduler happens to put other pods.
    pub is_certain: bool,
    /// A second copy of the pod would find a Node while the first still runs. Set only where surge is a cure.
    pub has_room_to_surge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TroubleKind {
    // The drain would not end.
    NeverAllowed(BudgetId),
    /// The disruption controller has not worked the budget out, and until it has, every eviction is refused.
    BudgetNotProcessed(BudgetId),
    SeveralBudgets,
    /// `peer` uses the budget up. It may be the pod itself.
    HeldByBrokenPod {
        budget: BudgetId,
        peer: PodId,
    },
    /// Pods that the budget counts on do not exist.
    HeldByMissingPods(BudgetId),
    /// The budget waits for the replacement of `peer`, which finds no Node.
    HeldForRoom {
        budget: BudgetId,
        peer: PodId,
        lack: Lack,
    },
    /// The drain waits for the pod to complete, and it is a server.
    NeverCompletes,
    /// It has completed, and Cluster API's drain waits until its object is gone.
    CompletedAndStays,
    StuckTerminating,
    /// It is the last pod that serves the snapshot's webhook of this index.
    WebhookDown(usize),
    /// That webhook has no healthy pod, and would be asked about this one.
    WebhookBroken(usize),

    // The drain would end.
    /// Its replacement finds no Node.
    Stranded(Lack),
    /// Its replacement finds a Node only later in the rollout.
    WaitsForNewNode(Lack),
    /// Only the pod's operator can lift this budget.
    HeldByOperator(BudgetId),
    /// It is the last healthy pod of its workload.
    Outage,
    /// Nothing recreates it.
    Lost,
    LosesLocalData,
    RestartsJob,
}

/// Why a pod does not fit on a Node, in the order in which the rules are tried. The reason why it fits on none is
/// the greatest of those, because that comes from the Node which was closest to taking it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    OpenNode,
    SelectedNode,
    ToleratedNode,
    VolumeAccess,
    /// An index into the model's resources.
    Resource(usize),
    HostPort,
    Affinity,
    AntiAffinity,
    Spread,
}

impl TroubleKind {
    pub fn holds_the_drain(self) -> bool {
        matches!(
            self,
            Self::NeverAllowed(_)
                | Self::BudgetNotProcessed(_)
                | Self::SeveralBudgets
                | Self::HeldByBrokenPod { .. }
                | Self::HeldForRoom { .. }
                | Self::HeldByMissingPods(_)
                | Self::NeverCompletes
                | Self::CompletedAndStays
                | Self::WebhookBroken(_)
                | Self::StuckTerminating
                | Self::WebhookDown(_)
        )
    }

    pub fn budget(self) -> Option<BudgetId> {
        match self {
            Self::NeverAllowed(budget)
            | Self::BudgetNotProcessed(budget)
            | Self::HeldByBrokenPod { budget, .. }
            | Self::HeldForRoom { budget, .. }
            | Self::HeldByMissingPods(budget)
            | Self::HeldByOperator(budget) => Some(budget),
            _ => None,
        }
    }

    /// These depend on which other Nodes leave, and on the scheduler's choices.
    pub fn is_about_room(self) -> bool {
        matches!(
            self,
            Self::HeldForRoom { .. } | Self::Stranded(_) | Self::WaitsForNewNode(_)
        )
    }
}

impl Lack {
    /// A Node that takes pods never loses any, so only these can end without a new Node.
    pub(crate) fn ends_when_pods_move(self) -> bool {
        self >= Self::Affinity
    }
}
