//! The truth about the Nodes, and what other people do to them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use offramp::drain::v1::{HoldStage, NodeState};
use offramp_kinds::marks::maintenance::{self, DRAINED, Marks};
use serde_json::{Value, json};

pub(super) const TICK: Duration = Duration::from_millis(500);
/// In ticks: how far a listing may lag, and how long a Node that is down still looks Ready.
pub(super) const LONGEST_LAG: u64 = 4;
const SILENCE_NOTICED_AFTER: u64 = 80;

#[derive(Default)]
pub(super) struct ModelNode {
    pub name: String,
    pub object: Value,
    pub state: NodeState,
    pub exists: bool,
    /// It has registered since the start.
    pub is_new: bool,
    pub pods: usize,
    pub has_isolated_pod: bool,
    /// The tick at which the pods that left it are Ready.
    pub settled_at: u64,
    /// The request whose drain moved the last of them.
    pub moved_by: String,
    pub is_cordoned_by_another: bool,
    pub machine_deleted_at: Option<u64>,
    pub never_returns: bool,
    is_reimaged: bool,
    /// The ticks at which it went down, and comes up.
    down: Option<(u64, u64)>,
    /// The requests that have given it back, or done without it.
    pub finished: BTreeSet<String>,
    pub may_be_repeated: BTreeSet<String>,
    /// The tick since which it is cordoned or not Ready.
    pub unavailable_since: Option<u64>,
    /// The request that had it out when it was deleted.
    pub vanished_under: Vec<String>,
}

pub(super) struct World {
    seed: u64,
    pub rng: fastrand::Rng,
    pub tick: u64,
    version: u64,
    pub nodes: Vec<ModelNode>,
    /// The Nodes at the end of each recent tick, the latest first.
    pub listings: VecDeque<Vec<NodeState>>,
    pub has_faults: bool,
    pub reached: BTreeSet<String>,
    history: Vec<String>,
}

impl World {
    pub(super) fn generate(seed: u64) -> Self {
        let mut world = Self {
            seed,
            rng: fastrand::Rng::with_seed(seed),
            tick: 0,
            version: 0,
            nodes: Vec::new(),
            listings: VecDeque::new(),
            has_faults: true,
            reached: BTreeSet::new(),
            history: Vec::new(),
        };
        let control_plane = [0, 0, 3][world.rng.usize(..3)];
        for index in 0..world.rng.usize(1..8) {
            let (never_returns, is_reimaged) = (world.chance(30), world.chance(12));
            let pods = world.rng.usize(..4);
            world.nodes.push(ModelNode {
                name: format!("n{index}"),
                pods,
                never_returns,
                is_reimaged,
                ..ModelNode::default()
            });
            world.register(index, index < control_plane);
        }
        world
    }

    pub(super) fn now(&self) -> Timestamp {
        Timestamp::from_second(1_800_000_000).unwrap() + TICK * self.tick as u32
    }

    pub(super) fn chance(&mut self, one_in: u32) -> bool {
        self.rng.u32(..one_in) == 0
    }

    pub(super) fn fault(&mut self, one_in: u32) -> bool {
        self.has_faults && self.chance(one_in)
    }

    pub(super) fn note(&mut self, what: String) {
        self.history.push(format!("{:5} {what}", self.tick));
    }

    pub(super) fn check(&self, holds: bool, violation: impl FnOnce() -> String) {
        let seed = self.seed;
        let replay = || format!("OFFRAMP_SEED={seed} make unit ONLY=a_maintenance_keeps");
        assert!(
            holds,
            "{}\n\nseed {seed}: {}\nTo replay it: {}",
            self.history.join("\n"),
            violation(),
            replay()
        );
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        self.nodes
            .iter()
            .position(|it| it.name == name && it.exists)
    }

    pub(super) fn typed(&self, index: usize) -> Node {
        serde_json::from_value(self.nodes[index].object.clone()).unwrap()
    }

    /// A merge patch, by the field manager `manager`.
    pub(super) fn patch(&mut self, index: usize, manager: &str, patch: &Value) {
        self.version += 1;
        let object = &mut self.nodes[index].object;
        let cordon = object["spec"]["unschedulable"].clone();
        json_patch::merge(object, patch);
        if object["spec"]["unschedulable"] != cordon {
            let entry =
                json!([{"manager": manager, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]);
            object["metadata"]["managedFields"] = if cordon.is_null() { entry } else { json!([]) };
        }
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        let typed = self.typed(index);
        let node = &mut self.nodes[index];
        node.state = maintenance::state(&typed, node.machine_deleted_at.is_some());
        let is_unavailable = node.state.cordoned || !node.state.ready;
        node.unavailable_since =
            is_unavailable.then(|| node.unavailable_since.unwrap_or(self.tick));
    }

    pub(super) fn marks(&self, index: usize) -> Marks {
        Marks::of(&self.typed(index)).unwrap()
    }

    fn register(&mut self, index: usize, is_control_plane: bool) {
        let mut labels = json!({"topology.kubernetes.io/zone": format!("z{}", index % 2)});
        if is_control_plane {
            labels["node-role.kubernetes.io/control-plane"] = json!("");
        }
        let (uid, now) = (format!("uid-{}", self.version), self.now());
        let node = &mut self.nodes[index];
        let metadata =
            json!({"name": node.name, "uid": uid, "creationTimestamp": now, "labels": labels});
        node.object = json!({"metadata": metadata, "spec": {}});
        (
            node.exists,
            node.is_cordoned_by_another,
            node.vanished_under,
        ) = (true, false, Vec::new());
        self.boot(index);
    }

    fn boot(&mut self, index: usize) {
        self.nodes[index].down = None;
        let info = json!({"status": {"nodeInfo": {"bootID": format!("boot-{}", self.version)}}});
        self.patch(index, "kubelet", &info);
        self.report_ready(index, "True");
    }

    fn report_ready(&mut self, index: usize, status: &str) {
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": self.now()});
        self.patch(
            index,
            "kubelet",
            &json!({"status": {"conditions": [ready]}}),
        );
    }

    pub(super) fn reboot(&mut self, index: usize) {
        let up = if self.nodes[index].never_returns {
            u64::MAX
        } else {
            self.tick + self.rng.u64(10..200)
        };
        self.nodes[index].down.get_or_insert((self.tick, up));
        self.note(format!("n{index} goes down"));
    }

    pub(super) fn is_down(&self, index: usize) -> bool {
        self.nodes[index].down.is_some()
    }

    pub(super) fn drained_label(&self, index: usize) -> Option<&str> {
        self.nodes[index].object["metadata"]["labels"][DRAINED].as_str()
    }

    pub(super) fn pass_tick(&mut self, has_faults: bool) {
        self.tick += 1;
        self.has_faults = has_faults;
        for index in 0..self.nodes.len() {
            self.follow_reboot(index);
            if self.nodes[index].exists {
                self.meddle(index);
            }
        }
        self.listings.push_front(
            self.nodes
                .iter()
                .filter(|it| it.exists)
                .map(|it| it.state.clone())
                .collect(),
        );
        self.listings.truncate(LONGEST_LAG as usize);
    }

    fn follow_reboot(&mut self, index: usize) {
        let node = &self.nodes[index];
        let Some((since, up)) = node.down.filter(|_| node.machine_deleted_at.is_none()) else {
            return;
        };
        if self.tick >= up && node.exists {
            self.boot(index);
        } else if self.tick >= up {
            self.note(format!("n{index} registers anew"));
            self.reached.insert("registered anew".into());
            self.nodes[index].is_new = true;
            self.register(index, self.nodes[index].state.control_plane);
        } else if node.is_reimaged && self.tick == since + 8 {
            let node = &mut self.nodes[index];
            node.exists = false;
            node.vanished_under = node
                .state
                .holds
                .iter()
                .filter(|it| it.1.stage().is_out())
                .map(|it| it.0.clone())
                .collect();
            self.lose_completion(index);
            self.note(format!("n{index} is deleted"));
        } else if node.exists && self.tick == since + SILENCE_NOTICED_AFTER {
            self.report_ready(index, "Unknown");
        }
    }

    /// A killed command's last record of being complete goes with the Node. Typed again, it starts anew.
    fn lose_completion(&mut self, index: usize) {
        for (request, hold) in self.nodes[index].state.holds.clone() {
            if hold.stage() == HoldStage::Complete && !hold.runner.is_empty() {
                self.nodes
                    .iter_mut()
                    .for_each(|it| it.may_be_repeated.extend([request.clone()]));
            }
        }
    }

    fn meddle(&mut self, index: usize) {
        let (cordon, uncordon) = (
            json!({"spec": {"unschedulable": true}}),
            json!({"spec": {"unschedulable": null}}),
        );
        let state = self.nodes[index].state.clone();
        if let Some(deleted_at) = self.nodes[index].machine_deleted_at {
            if !state.cordoned {
                self.patch(index, "capi", &cordon);
            }
            self.nodes[index].exists = self.tick < deleted_at + 120;
            self.lose_completion(index);
        } else if self.fault(15_000) {
            self.note(format!("the Machine of n{index} is deleted"));
            self.nodes[index].machine_deleted_at = Some(self.tick);
            self.patch(index, "capi", &cordon);
        } else if !state.cordoned && self.fault(4000) {
            self.note(format!("somebody cordons n{index}"));
            self.nodes[index].is_cordoned_by_another = true;
            self.patch(index, "kubectl", &cordon);
        } else if state.cordoned && self.fault(500) {
            self.note(format!("somebody uncordons n{index}"));
            self.patch(index, "kubectl", &uncordon);
            self.nodes[index].is_cordoned_by_another = self.chance(4);
            if self.nodes[index].is_cordoned_by_another {
                self.patch(index, "kubectl", &cordon);
            }
        } else if !self.is_down(index) && (!state.ready && self.chance(20) || self.fault(3000)) {
            self.report_ready(index, if state.ready { "Unknown" } else { "True" });
        } else if self.fault(100) {
            self.patch(index, "kubelet", &json!({}));
        } else if !state.cordoned && !state.tainted && self.chance(50) {
            self.nodes[index].pods = (self.nodes[index].pods + 1).min(4);
        }
    }

    /// What only a person can cure.
    pub(super) fn has_lasting_trouble(&self) -> bool {
        self.nodes.iter().any(|it| {
            !it.exists || it.is_cordoned_by_another || (it.never_returns && it.down.is_some())
        })
    }

    pub(super) fn check_all_restored(&mut self) {
        for index in (0..self.nodes.len())
            .filter(|it| self.nodes[*it].exists)
            .collect::<Vec<_>>()
        {
            let node = &self.nodes[index];
            let is_clean = !node.object["metadata"]["labels"]
                .to_string()
                .contains("offramp")
                && !maintenance::is_marked(&self.typed(index));
            let is_back = is_clean
                && !node.has_isolated_pod
                && node.state.cordoned == node.is_cordoned_by_another;
            self.check(is_back || node.machine_deleted_at.is_some(), || {
                format!("{} is not restored: {}", node.name, node.object)
            });
            if node.is_cordoned_by_another && !node.finished.is_empty() {
                self.reached.insert("left its cordon".into());
            }
        }
    }
}
