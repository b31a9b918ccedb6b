//! Questions about a Node.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};

pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
pub const EXCLUDE_FROM_LOAD_BALANCERS: &str =
    "node.kubernetes.io/exclude-from-external-load-balancers";
/// A Node that is `Unknown` for less than this may only have flapped.
pub const LONGEST_FLAP: Duration = Duration::from_secs(10);
/// The taints by which termination handlers say that the cloud is about to take the instance away. A recommendation to
/// rebalance, or maintenance that is only scheduled, leaves time for a turn in the queue.
const INTERRUPTION_TAINTS: [&str; 3] = [
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "cloud.google.com/impending-node-termination",
];

pub fn out_of_service_taint() -> Taint {
    Taint {
        key: OUT_OF_SERVICE_TAINT.into(),
        value: Some("nodeshutdown".into()),
        effect: "NoExecute".into(),
        time_added: None,
    }
}

/// DaemonSets tolerate the cordon. This keeps a pod that was stopped last from coming back to a Node that is being removed.
pub fn closing_taint() -> Taint {
    Taint {
        key: "offramp.dev/leaving".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    }
}

pub trait NodeExt {
    fn ready_condition(&self) -> Option<&NodeCondition>;
    /// Empty if it has none.
    fn provider_id(&self) -> &str;
    fn is_cordoned(&self) -> bool;
    fn taints(&self) -> &[Taint];

    fn is_ready(&self) -> bool {
        self.ready_condition()
            .is_some_and(|ready| ready.status == "True")
    }

    /// Whether the Node is `Ready=Unknown`. `Ready=False` does not count: a kubelet that reports it is running, and
    /// can still stop its pods.
    fn is_unreachable(&self) -> bool {
        self.ready_condition()
            .is_some_and(|ready| ready.status == "Unknown")
    }

    /// When the Ready condition last changed.
    fn ready_transition_time(&self) -> Option<Timestamp> {
        Some(self.ready_condition()?.last_transition_time.as_ref()?.0)
    }

    /// Whether the Node has been unreachable for longer than a flap.
    fn is_lost(&self, now: Timestamp) -> bool {
        let has_lasted = |since| crate::time::elapsed(since, now) >= LONGEST_FLAP;
        self.is_unreachable() && self.ready_transition_time().is_some_and(has_lasted)
    }

    /// The key of a taint which says that the instance is about to be taken away.
    fn interruption(&self) -> Option<&str> {
        let mut keys = self.taints().iter().map(|taint| taint.key.as_str());
        keys.find(|key| INTERRUPTION_TAINTS.contains(key))
    }

    fn has_taint(&self, taint: &Taint) -> bool {
        let mut taints = self.taints().iter();
        taints.any(|it| it.key == taint.key && it.effect == taint.effect)
    }

    fn is_out_of_service(&self) -> bool {
        self.taints()
            .iter()
            .any(|taint| taint.key == OUT_OF_SERVICE_TAINT)
    }
}

impl NodeExt for Node {
    fn ready_condition(&self) -> Option<&NodeCondition> {
        self.status
            .as_ref()?
            .conditions
            .as_ref()?
            .iter()
            .find(|condition| condition.type_ == "Ready")
    }

    fn provider_id(&self) -> &str {
        self.spec
            .as_ref()
            .and_then(|spec| spec.provider_id.as_deref())
            .unwrap_or_default()
    }

    fn is_cordoned(&self) -> bool {
        self.spec
            .as_ref()
            .is_some_and(|spec| spec.unschedulable == Some(true))
    }

    fn taints(&self) -> &[Taint] {
        self.spec
            .as_ref()
            .and_then(|spec| spec.taints.as_deref())
            .unwrap_or_default()
    }
}
