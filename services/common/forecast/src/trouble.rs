//! What can go wrong when a pod has to leave its Node.

use offramp_disruption::refusal::Refusal;

use crate::{BudgetId, NodeId, PodId, Request};

/// One problem of one pod on one Node. A `Reporter` groups troubles into findings.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub pod: PodId,
    /// The Node that it has to leave.
    pub node: NodeId,
    pub kind: TroubleKind,
    /// False if it depends on where the scheduler happens to put pods, or on the order of the evictions.
    pub is_certain: bool,
    /// A second copy of the pod would find a Node while the first still runs. Set only where surge is a cure.
    pub has_room_to_surge: bool,
    /// A second copy would find no Node. Set only where a remedy might start one.
    pub lacks_room: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TroubleKind {
    /// Its budget refuses, and no move of other pods changes that.
    Refused(Refused),

    // The drain would not end.
    /// More than one budget selects the pod, and the API server then refuses to evict it.
    SeveralBudgets,
    /// The drain waits for the pod to complete, but its `restartPolicy` is `Always`.
    NeverCompletes,
    /// It has completed, and Cluster API's drain waits until its object is gone.
    CompletedAndStays,
    StuckTerminating,
    /// Its replacement ignores the cordon, and comes back to the Node.
    KeepsReturning,
    /// The API server would refuse a request that its move needs.
    Denied(Denial),

    // The drain would end.
    /// Its replacement finds no Node.
    Stranded(Lack),
    /// Its replacement finds a Node only later in the rollout.
    WaitsForNewNode(Lack),
    /// It is the last healthy pod of its workload.
    Outage,
    /// Nothing recreates it.
    Lost,
    LosesLocalData,
    RestartsJob,
    /// Its Job takes the eviction for one failure too many, and makes no more pods.
    FailsJob,
    /// The scheduler stops it, on another Node, to make room for the replacement of this pod.
    Preempted(PodId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refused {
    pub(crate) refusal: Refusal,
    pub(crate) budget: BudgetId,
    /// How many of the budget's pods are healthy at that moment.
    pub(crate) healthy: i32,
    /// The pod that is to blame. It may be the held pod itself.
    pub(crate) peer: Option<PodId>,
    /// Why the replacement of `peer` finds no Node, if the forecast has evicted it.
    pub(crate) lack: Option<Lack>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Denial {
    pub(crate) request: Request,
    /// The webhook or policy, as an index into the snapshot's guards.
    pub(crate) guard: Option<usize>,
    pub(crate) ground: Ground,
    /// Of the pod that the request is about.
    pub(crate) identity: Option<usize>,
    /// The guard is known to intercept the request.
    pub(crate) is_sure: bool,
    /// False if the refusal is only possible.
    pub(crate) blocks: bool,
}

/// Why a request is taken to be refused. A number is an index into the snapshot's rejections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ground {
    /// Its dry run was.
    Answer(usize),
    NoService,
    NoReadyPod,
    /// The webhook's server did not answer another dry run.
    SilentElsewhere(usize),
    /// The webhook's last pod is the one that moves.
    LastPod,
    /// One of the policy's validations is false.
    Validation,
    /// No dry run is sent for it, and nothing else shows the answer.
    Untried,
}

/// Why a pod does not fit on a Node, in the order in which the rules are tried.
///
/// If it fits on no Node, the greatest of the Nodes' reasons is reported, because that Node came closest to taking it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    /// The Node is cordoned, not Ready or absent.
    OpenNode,
    /// The pod has a scheduling gate.
    Gate,
    /// The pod's node selector or required node affinity does not match.
    SelectedNode,
    /// The Node has a taint that the pod does not tolerate.
    ToleratedNode,
    /// One of the pod's volumes cannot be used from the Node.
    VolumeAccess,
    /// Too little is free of one resource. The number is an index into the model's resources.
    Resource(usize),
    HostPort,
    Affinity,
    AntiAffinity,
    Spread,
    /// It would fit, but its StatefulSet does not make it while an earlier pod is not Ready.
    Predecessor,
}

impl TroubleKind {
    pub fn holds_the_drain(self) -> bool {
        use TroubleKind::*;
        match self {
            Refused(it) => it.refusal != Refusal::Operator,
            SeveralBudgets | NeverCompletes | CompletedAndStays | StuckTerminating => true,
            KeepsReturning => true,
            FailsJob | Preempted(_) => false,
            Denied(it) => it.blocks,
            Stranded(_) | WaitsForNewNode(_) | Outage | Lost | LosesLocalData | RestartsJob => {
                false
            }
        }
    }

    pub fn refusal(self) -> Option<Refusal> {
        match self {
            Self::Refused(it) => Some(it.refusal),
            _ => None,
        }
    }

    /// These depend on which other Nodes leave, and on the scheduler's choices.
    pub fn is_about_room(self) -> bool {
        matches!(
            self,
            Self::Stranded(_) | Self::WaitsForNewNode(_) | Self::Preempted(_)
        ) || self.refusal() == Some(Refusal::NoRoom)
    }
}

impl Lack {
    /// Whether the pod might fit once other pods have moved. Pods only ever leave Nodes that are closed to new ones, so
    /// no usable room or host port is freed. That leaves affinity, anti-affinity, spread and a StatefulSet's order.
    pub(crate) fn ends_when_pods_move(self) -> bool {
        self >= Self::Affinity
    }
}
