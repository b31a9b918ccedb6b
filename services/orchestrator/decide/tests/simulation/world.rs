//! The truth: the objects in the management cluster, and the Node with its pods and its instance.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use offramp_decide::removal::Settings;
use offramp_kinds::capi::{self, Cluster, Machine};
use offramp_kinds::marks;
use offramp_kinds::records::{MachineRemovalSpec, Outcome, RemovalStatus, Step};

pub const NODE: &str = "node";
pub const UID: &str = "0b5bd6a4-53a5-4f0c-8d0e-3f1a2b3c4d5e";
pub const FOREVER: Duration = seconds(1_000_000);
/// How long a Node goes on reporting Ready after its instance has stopped.
const NODE_GRACE: Duration = seconds(40);

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn epoch() -> Timestamp {
    Timestamp::constant(1_800_000_000, 0)
}

pub struct World {
    pub settings: Settings,
    pub cluster: Option<Cluster>,
    pub machine: Option<Machine>,
    pub has_infrastructure: bool,
    pub record: Option<Record>,

    pub has_node: bool,
    /// The Node of that name belongs to another instance.
    pub is_other_node: bool,
    /// It may lie ahead.
    pub instance_stopped: Option<Duration>,
    /// How long the instance outlives its infrastructure object, whose finalizer somebody strips.
    pub instance_lingers: Duration,
    pub flap_began: Option<Duration>,
    pub pods: Vec<Pod>,
    /// When the last pod left.
    pub emptied: Option<Duration>,
    /// How long after that the volume detaches.
    pub detach_takes: Duration,

    /// Set while the pods' Deployment asks for surge: how long a replacement takes.
    pub replacement_takes: Option<Duration>,

    /// Set if the Cluster has a limit on drains: how long the moved pods take to be Ready.
    pub moved_pods_take: Option<Duration>,

    pub drain_timeout: Option<Duration>,
    pub volume_timeout: Option<Duration>,
    pub hard_deadline: Option<Duration>,
    pub load_balancer_wait: Duration,
    /// Cluster API's own clocks.
    pub own_drain_started: Option<Duration>,
    pub own_volume_wait_started: Option<Duration>,
    pub link_cut_since: Option<Duration>,
}

pub struct Record {
    pub spec: MachineRemovalSpec,
    pub status: Option<RemovalStatus>,
    pub version: u64,
}

#[derive(Debug)]
pub struct Pod {
    pub name: String,
    /// Its budget allows an eviction from then on.
    pub held_until: Duration,
    /// Set while it is isolated: when its replacement is Ready.
    pub replaced_at: Option<Duration>,
}

impl World {
    pub fn generate(random: &mut fastrand::Rng) -> Self {
        let mut pick = |choices: &[u64]| seconds(*random.choice(choices).unwrap());
        let unless_zero = |duration: Duration| Some(duration).filter(|it| !it.is_zero());
        let forever = FOREVER.as_secs();
        let pods = (0..3).map(|index| Pod {
            name: format!("pod-{index}"),
            held_until: pick(&[0, 0, 0, 0, 0, 0, 10, 25, 60, 200, forever]),
            replaced_at: None,
        });
        let mut world = Self {
            pods: pods.collect(),
            detach_takes: pick(&[0, 0, 0, 0, 2, 2, 30, 100, forever]),
            moved_pods_take: unless_zero(pick(&[0, 0, 0, 0, 1, 60, forever])),
            drain_timeout: unless_zero(pick(&[0, 0, 30, 120])),
            volume_timeout: unless_zero(pick(&[0, 20, 60])),
            hard_deadline: unless_zero(pick(&[0, 0, 45, 100])),
            load_balancer_wait: pick(&[0, 0, 0, 0, 10, 90]),
            instance_lingers: pick(&[0, 0, 0, 0, 300]),
            flap_began: None,
            settings: Settings {
                fallback_after: Some(pick(&[20, 60, 120])),
                unreachable_cluster_timeout: unless_zero(pick(&[0, 30, 30, 120])),
            },
            is_other_node: random.u32(..40) == 0,
            instance_stopped: (random.u32(..10) == 0).then_some(Duration::ZERO),
            has_node: random.u32(..40) > 0,
            has_infrastructure: true,
            cluster: None,
            machine: None,
            record: None,
            emptied: None,
            replacement_takes: None,
            own_drain_started: None,
            own_volume_wait_started: None,
            link_cut_since: None,
        };
        let is_managed = random.u32(..20) > 0;
        world.cluster = Some(world.new_cluster(is_managed));
        world.machine = Some(world.new_machine(is_managed));
        world
    }

    fn new_cluster(&self, is_managed: bool) -> Cluster {
        let mut cluster = Cluster::default();
        cluster.metadata.namespace = Some("fleet".into());
        cluster.metadata.name = Some("prod".into());
        let mode = if is_managed { "manage" } else { "observe" };
        cluster.labels_mut().insert(marks::MODE.into(), mode.into());
        let limit = self.moved_pods_take.and(Some("1"));
        set_annotation(&mut cluster, marks::pace::MAX_CONCURRENT_DRAINS, limit);
        let settings = [
            (
                marks::OVERRIDE_PDBS_AFTER,
                self.hard_deadline.unwrap_or_default(),
            ),
            (marks::LOAD_BALANCER_WAIT, self.load_balancer_wait),
        ];
        for (key, value) in settings.into_iter().filter(|(_, value)| !value.is_zero()) {
            set_annotation(&mut cluster, key, Some(&format!("{}s", value.as_secs())));
        }
        cluster
    }

    fn new_machine(&self, is_managed: bool) -> Machine {
        let mut machine: Machine =
            serde_json::from_str(r#"{"status": {"nodeRef": {"name": "node"}}}"#).unwrap();
        machine.metadata.namespace = Some("fleet".into());
        machine.metadata.name = Some("old".into());
        machine.metadata.uid = Some(UID.into());
        machine.metadata.deletion_timestamp = Some(Time(epoch()));
        machine.spec.cluster_name = "prod".into();
        machine.spec.provider_id = "model://old".into();
        let whole_seconds = |limit: Option<Duration>| limit.unwrap_or_default().as_secs() as i32;
        machine.spec.deletion.node_drain_timeout_seconds = whole_seconds(self.drain_timeout);
        machine.spec.deletion.node_volume_detach_timeout_seconds =
            whole_seconds(self.volume_timeout);
        set_annotation(
            &mut machine,
            marks::HOOK,
            is_managed.then_some(marks::FIELD_MANAGER),
        );
        machine
    }

    pub fn describe(&self) -> String {
        format!(
            "the Machine is deleted. Hook {}, {:?}, drain timeout {:?}, volume timeout {:?}, hard deadline {:?}, \
             load balancer wait {:?}, moved pods take {:?}, {:?}, detach takes {:?}, Node exists {}, is another's {}, is dead {}",
            self.has_hook(),
            self.settings,
            self.drain_timeout,
            self.volume_timeout,
            self.hard_deadline,
            self.load_balancer_wait,
            self.moved_pods_take,
            self.pods,
            self.detach_takes,
            self.has_node,
            self.is_other_node,
            self.instance_stopped.is_some(),
        )
    }

    pub fn has_hook(&self) -> bool {
        self.machine.as_ref().is_some_and(marks::has_hook)
    }

    pub fn has_annotation(&self, key: &str) -> bool {
        self.machine
            .as_ref()
            .is_some_and(|machine| machine.annotations().contains_key(key))
    }

    pub fn stored_status(&self) -> Option<&RemovalStatus> {
        self.record.as_ref()?.status.as_ref()
    }

    pub fn is_kubelet_believed_alive(&self, now: Duration) -> bool {
        self.instance_stopped
            .is_none_or(|stopped| !stopped.is_zero() && now < stopped + NODE_GRACE)
    }

    /// For how long the Node of a stopped instance has been Ready=Unknown.
    pub fn dead_for(&self, now: Duration) -> Option<Duration> {
        match self.instance_stopped? {
            Duration::ZERO => Some(now + seconds(100)),
            stopped => now.checked_sub(stopped + NODE_GRACE),
        }
    }

    /// Evicts the pods that their budgets allow, and returns their names.
    pub fn evict(&mut self, now: Duration) -> Vec<String> {
        self.remove_pods(now, |pod| {
            pod.held_until.min(pod.replaced_at.unwrap_or(FOREVER)) <= now
        })
    }

    /// Whether a pod is isolated. That no longer counts once its instance has stopped, or its Node or Cluster is gone.
    pub fn has_isolated_pod(&self) -> bool {
        let is_running = self.instance_stopped.is_none() && self.cluster.is_some() && self.has_node;
        is_running && self.pods.iter().any(|pod| pod.replaced_at.is_some())
    }

    pub fn remove_pods(&mut self, now: Duration, goes: impl Fn(&Pod) -> bool) -> Vec<String> {
        let removed = self
            .pods
            .extract_if(.., |pod| goes(pod))
            .map(|pod| pod.name)
            .collect();
        if self.pods.is_empty() {
            self.emptied.get_or_insert(now);
        }
        removed
    }

    /// The volume belongs to the pod that leaves last.
    pub fn is_volume_attached(&self, now: Duration) -> bool {
        self.emptied
            .is_none_or(|emptied| now < emptied + self.detach_takes)
    }

    /// Whether only a person could let this removal end.
    pub fn is_blocked_for_good(&self) -> bool {
        if self.machine.is_none() {
            // offramp waits an hour for the infrastructure of a Machine that vanished.
            return self.has_infrastructure && self.cluster.is_some();
        }
        let has_hook = self.has_hook();
        let is_overridden = has_hook && self.hard_deadline.is_some();
        let has_stuck_pod = !is_overridden && self.pods.iter().any(|pod| pod.held_until == FOREVER);
        // A pod that a drain timeout leaves behind keeps its volume.
        let timed_out = self
            .stored_status()
            .is_some_and(|status| status.outcome(Step::Drain) == Some(Outcome::TimedOut));
        let has_left_pod =
            !self.pods.is_empty() && self.drain_timeout.is_some() && (timed_out || !has_hook);
        let has_stuck_volume = has_stuck_pod || has_left_pod || self.detach_takes == FOREVER;
        // Nobody waits for the volumes of a dead Node.
        let waits_for_volume =
            has_stuck_volume && self.volume_timeout.is_none() && self.instance_stopped.is_none();
        (self.is_other_node && has_hook)
            || (has_stuck_pod && self.drain_timeout.is_none())
            || waits_for_volume
    }
}

pub fn set_annotation(object: &mut impl ResourceExt, key: &str, value: Option<&str>) {
    match value {
        Some(value) => object.annotations_mut().insert(key.into(), value.into()),
        None => object.annotations_mut().remove(key),
    };
}

/// True if that changed anything.
pub fn set_condition(
    conditions: &mut Vec<capi::Condition>,
    type_: &str,
    status: &str,
    reason: &str,
) -> bool {
    if conditions
        .iter()
        .any(|old| old.type_ == type_ && old.status == status && old.reason == reason)
    {
        return false;
    }
    conditions.retain(|old| old.type_ != type_);
    conditions.push(capi::Condition {
        type_: type_.into(),
        status: status.into(),
        reason: reason.into(),
        ..Default::default()
    });
    true
}
