//! The names that records, Events and metrics hold. Users store them and alert on them, so each is
//! spelled out here: renaming a variant changes nothing outside the code.

macro_rules! stored_names {
    ($(#[$attribute:meta])* pub enum $type:ident {
        $($(#[$variant_attribute:meta])* $variant:ident = $name:literal,)*
    }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$attribute])*
        pub enum $type {
            $($(#[$variant_attribute])* #[serde(rename = $name)] $variant,)*
        }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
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
        Pending = "Pending",
        Queued = "Queued",
        OtherHooks = "OtherHooks",
        Checking = "Checking",
        Draining = "Draining",
        VolumeWait = "VolumeWait",
        LoadBalancerWait = "LoadBalancerWait",
        CleanUp = "CleanUp",
        InstanceDeletion = "InstanceDeletion",
        NodeDeletion = "NodeDeletion",
        Settling = "Settling",
        Finished = "Finished",
        Observing = "Observing",
        Paused = "Paused",
        Held = "Held",
    }
}

stored_names! {
    /// A line of a removal's timeline.
    #[derive(Default)]
    pub enum Step {
        #[default]
        Pending = "Pending",
        OtherHooks = "OtherHooks",
        Drain = "Drain",
        VolumeWait = "VolumeWait",
        LoadBalancerWait = "LoadBalancerWait",
        InstanceDeletion = "InstanceDeletion",
        NodeDeletion = "NodeDeletion",
        Finished = "Finished",
    }
}

stored_names! {
    /// How a step ended.
    pub enum Outcome {
        Done = "Done",
        Skipped = "Skipped",
        TimedOut = "TimedOut",
        FellBack = "FellBack",
    }
}

stored_names! {
    /// Why a step ended as it did, or what is unusual about it.
    pub enum Reason {
        // Cluster API would not drain either.
        ClusterDeleting = "ClusterDeleting",
        ClusterGone = "ClusterGone",
        ControlPlaneDeleting = "ControlPlaneDeleting",
        NoControlPlane = "NoControlPlane",
        NoNode = "NoNode",
        NodeNotFound = "NodeNotFound",
        NodeUnreachable = "NodeUnreachable",
        Excluded = "Excluded",
        EtcdMemberRemoved = "EtcdMemberRemoved",
        InfrastructureGone = "InfrastructureGone",
        // A limit ran out.
        DrainTimeout = "DrainTimeout",
        VolumeTimeout = "VolumeTimeout",
        ClusterUnreachable = "ClusterUnreachable",
        // offramp fell back.
        DrainFailing = "DrainFailing",
        RecordFailing = "RecordFailing",
        HookOutstayed = "HookOutstayed",
        ClusterUnreadable = "ClusterUnreadable",
        // The Machine is not, or no longer, in offramp's hands.
        Observed = "Observed",
        NotHeld = "NotHeld",
        ClusterApiMovedOn = "ClusterApiMovedOn",
        Released = "Released",
        Moved = "Moved",
        OtherShard = "OtherShard",
        Undecodable = "Undecodable",
        MachineVanished = "MachineVanished",
        // After the hook.
        ExclusionsDropped = "ExclusionsDropped",
        NoProof = "NoProof",
        VolumesKept = "VolumesKept",
        InstanceAlive = "InstanceAlive",
        AnotherNode = "AnotherNode",
        NodeLeftBehind = "NodeLeftBehind",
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
        )
    }
}

stored_names! {
    /// How a pod was denied its budget or its grace period.
    pub enum ForceMethod {
        BudgetOverridden = "BudgetOverridden",
        Fenced = "Fenced",
        GraceCut = "GraceCut",
    }
}

stored_names! {
    /// Where a pod's surge stands.
    pub enum SurgeOutcome {
        Isolated = "Isolated",
        Replaced = "Replaced",
        CutShort = "CutShort",
        Undone = "Undone",
        Skipped = "Skipped",
    }
}

stored_names! {
    /// How far a teardown is.
    #[derive(Default)]
    pub enum TeardownPhase {
        #[default]
        Recording = "Recording",
        WaitingForProvider = "WaitingForProvider",
        Sweeping = "Sweeping",
        Clean = "Clean",
        GaveUp = "GaveUp",
        Unchecked = "Unchecked",
        Released = "Released",
    }
}

stored_names! {
    /// The reasons of the Events that are not named after a `Reason`, a `ForceMethod` or a blocker.
    pub enum EventReason {
        Drained = "Drained",
        StillReleased = "StillReleased",
        SurgeUndone = "SurgeUndone",
        SurgeSkipped = "SurgeSkipped",
        ScaledDown = "ScaledDown",
        ScaleDownRefused = "ScaleDownRefused",
        ScaleDownPostponed = "ScaleDownPostponed",
        ForeignTenants = "ForeignTenants",
        TornDown = "TornDown",
        NotChecked = "NotChecked",
        LeftoversRemain = "LeftoversRemain",
    }
}
