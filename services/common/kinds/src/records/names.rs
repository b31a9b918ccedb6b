//! The names that records, Events and metrics hold. Users store them and alert on them, so no variant may be renamed.

macro_rules! stored_names {
    ($(#[$attribute:meta])* pub enum $type:ident {
        $($(#[$variant_attribute:meta])* $variant:ident,)*
    }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$attribute])*
        pub enum $type {
            $($(#[$variant_attribute])* $variant,)*
        }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.name() == name)
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.name())
            }
        }
    };
}

stored_names! {
    /// What the orchestrator does next for a removal.
    #[derive(Default)]
    pub enum State {
        #[default]
        Pending,
        Queued,
        OtherHooks,
        Checking,
        Draining,
        VolumeWait,
        LoadBalancerWait,
        CleanUp,
        InstanceDeletion,
        NodeDeletion,
        Settling,
        Finished,
        Observing,
        Paused,
        Held,
        DrainedAhead,
        TakingBack,
    }
}

stored_names! {
    /// A line of a removal's timeline.
    #[derive(Default)]
    pub enum Step {
        #[default]
        Pending,
        DrainAhead,
        OtherHooks,
        Drain,
        VolumeWait,
        LoadBalancerWait,
        TargetWait,
        InstanceDeletion,
        NodeDeletion,
        Finished,
    }
}

stored_names! {
    /// How a step ended.
    pub enum Outcome {
        Done,
        Skipped,
        TimedOut,
        FellBack,
    }
}

stored_names! {
    /// How a whole removal or maintenance went. One that is not clean may have several.
    pub enum OverallOutcome {
        Clean,
        Forced,
        Lost,
        LostEmptyDir,
        FellBack,
        Skipped,
        TimedOut,
        LeftBehind,
        Released,
        TakenBack,
        Observed,
    }
}

stored_names! {
    /// Why a step ended as it did, or what is unusual about it.
    pub enum Reason {
        // Cluster API would not drain either.
        ClusterDeleting,
        ClusterGone,
        ControlPlaneDeleting,
        NoControlPlane,
        NoNode,
        NodeNotFound,
        NodeUnreachable,
        Excluded,
        EtcdMemberRemoved,
        InfrastructureGone,
        // A limit ran out.
        DrainTimeout,
        VolumeTimeout,
        TargetTimeout,
        ClusterUnreachable,
        // offramp fell back.
        DrainFailing,
        RecordFailing,
        HookOutstayed,
        ClusterUnreadable,
        // The Machine is not, or no longer, in offramp's hands.
        Observed,
        NotHeld,
        ClusterApiMovedOn,
        Released,
        Moved,
        OtherShard,
        Undecodable,
        MachineVanished,
        TakenBack,
        // After the hook.
        ExclusionsDropped,
        NoProof,
        VolumesKept,
        InstanceAlive,
        AnotherNode,
        NodeLeftBehind,
    }
}

impl Reason {
    /// Every reason that goes with the outcome `FellBack`.
    pub const FALL_BACKS: [Self; 4] = [
        Self::DrainFailing,
        Self::RecordFailing,
        Self::HookOutstayed,
        Self::ClusterUnreadable,
    ];

    /// Whether an operator asked for this, or it follows from what they did. Its Event is then Normal, not a Warning.
    pub fn is_expected(self) -> bool {
        matches!(
            self,
            Self::ClusterDeleting
                | Self::ClusterGone
                | Self::ControlPlaneDeleting
                | Self::NoControlPlane
                | Self::NoNode
                | Self::NodeNotFound
                | Self::NodeUnreachable
                | Self::Excluded
                | Self::Released
                | Self::Moved
                | Self::OtherShard
                | Self::TakenBack
        )
    }
}

stored_names! {
    /// How a pod was denied its budget or its grace period.
    pub enum ForceMethod {
        BudgetOverridden,
        Fenced,
        GraceCut,
    }
}

stored_names! {
    /// Where a pod's surge stands.
    pub enum SurgeOutcome {
        Isolated,
        Replaced,
        CutShort,
        Undone,
        Skipped,
    }
}

stored_names! {
    /// How far a teardown is.
    #[derive(Default)]
    pub enum TeardownPhase {
        #[default]
        Recording,
        WaitingForProvider,
        Sweeping,
        Clean,
        GaveUp,
        Unchecked,
        Released,
    }
}

stored_names! {
    /// How far a maintenance is.
    #[derive(Default)]
    pub enum MaintenancePhase {
        #[default]
        Pending,
        Running,
        Paused,
        Finishing,
        Restoring,
        Complete,
        Released,
    }
}

stored_names! {
    /// The reasons of the Events that are not named after a `Reason`, a `ForceMethod` or a blocker.
    pub enum EventReason {
        Drained,
        StillReleased,
        SurgeUndone,
        SurgeSkipped,
        RequestsMayFail,
        ScaledDown,
        ScaleDownRefused,
        ScaleDownPostponed,
        ForeignTenants,
        TornDown,
        NotChecked,
        LeftoversRemain,
        NodeOut,
        NodeBack,
        NodeSkipped,
        MaintenanceComplete,
    }
}
