//! Taking Nodes out of a generated cluster, asking offramp about it, and seeing from the API alone whether it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use offramp_tests::api::items;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{Cluster, POOL};
use crate::support::*;

/// Cluster API tries again every 20 s, and the scheduler backs off for up to 10 s.
pub const PATIENCE: Duration = Duration::from_secs(65);
/// How long a drain by hand runs before it is started again. Only its end shows its blockers.
const FIRST_ATTEMPT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// `kubectl offramp drain`.
    ByHand,
    Deletion,
    Rollout,
}

pub struct Departure<'a> {
    cluster: &'a Cluster,
    way: Way,
    machines: Vec<String>,
    /// The fewest pods that each leaving Node has had since its cordon.
    fewest: BTreeMap<String, usize>,
    drain: Option<AbortOnDropHandle<process::Output>>,
    /// What the last drain by hand printed.
    last_drain: Value,
}

impl<'a> Departure<'a> {
    pub fn new(cluster: &'a Cluster, way: Way) -> Self {
        Self {
            cluster,
            way,
            machines: cluster.leaving.clone(),
            fewest: BTreeMap::new(),
            drain: None,
            last_drain: Value::Null,
        }
    }

    pub fn nodes(&self) -> Vec<String> {
        let scene = &self.cluster.scene;
        self.machines.iter().map(|it| scene.node(it)).collect()
    }

    /// The findings of `check` on the Nodes that are to leave.
    pub async fn check(&self) -> Vec<Value> {
        let scene = &self.cluster.scene;
        let output = match self.way {
            Way::ByHand => scene.on_workload("check -o json").await,
            Way::Deletion => scene.on_management("check --cluster prod -o json").await,
            Way::Rollout => {
                let arguments = format!("check machinedeployment/{POOL} -o json");
                scene.on_management(&arguments).await
            }
        };
        let report = &output.json()["clusters"][0];
        // Other scenes' budgets may be too new to be checked.
        assert_ne!(report["nodeCount"], 0, "{report}");
        let nodes = self.nodes();
        let is_there = |it: &&Value| {
            nodes
                .iter()
                .any(|node| items(&it["nodes"]).contains(&json!(node)))
        };
        let findings = items(&report["findings"]).iter();
        findings.filter(is_there).cloned().collect()
    }

    /// Whether a dry run says that a drain by hand would block. None for the other ways.
    pub async fn dry_run_blocks(&self) -> Option<bool> {
        if self.way != Way::ByHand {
            return None;
        }
        let arguments = format!("drain {} --force --dry-run=server", self.nodes()[0]);
        let output = self.cluster.scene.on_workload(&arguments).await;
        assert!([0, 3].contains(&output.code), "{}", output.stderr);
        Some(output.code == 3)
    }

    pub async fn start(&mut self) {
        let scene = &self.cluster.scene;
        match self.way {
            Way::ByHand => self.drain_for(FIRST_ATTEMPT),
            Way::Deletion => scene.management.delete("Machine", &self.machines[0]).await,
            Way::Rollout => crate::check::roll_out(scene, "second").await,
        }
    }

    fn drain_for(&mut self, limit: Duration) {
        let arguments = format!(
            "drain {} --force --timeout {}s -o json",
            self.nodes()[0],
            limit.as_secs()
        );
        let command = self.cluster.scene.cli("workload", &arguments);
        let mut command = tokio::process::Command::from(command);
        let run = async move {
            process::Output::from(command.kill_on_drop(true).output().await.unwrap())
        };
        self.drain = Some(AbortOnDropHandle::new(tokio::spawn(run)));
    }

    /// True once the Nodes have left, and false once no pod or Machine has for `patience`.
    pub async fn ends(&mut self, patience: Duration) -> bool {
        let mut last_progress = Instant::now();
        while last_progress.elapsed() < patience || self.drain.is_some() {
            let before = (self.machines.len(), self.fewest.clone());
            if self.way == Way::ByHand && self.drain.is_none() {
                self.drain_for(patience.saturating_sub(last_progress.elapsed()) + seconds(2));
            }
            if self.look().await {
                return true;
            }
            if before != (self.machines.len(), self.fewest.clone()) {
                last_progress = Instant::now();
            }
            tokio::time::sleep(seconds(2)).await;
        }
        false
    }

    /// Returns whether the Nodes have left.
    async fn look(&mut self) -> bool {
        let scene = &self.cluster.scene;
        let own = format!("scene={}", scene.name);
        let nodes = scene.workload.list("Node", &own).await;
        let is_cordoned = |it: &&Value| it["spec"]["unschedulable"] == true;
        let cordoned: Vec<_> = nodes.iter().filter(is_cordoned).map(name).collect();
        self.cluster.run_operators(&cordoned).await;
        let pods = self.cluster.pods.now();
        for node in cordoned {
            let count = pods.iter().filter(|it| it["spec"]["nodeName"] == node);
            let fewest = self.fewest.entry(node.to_owned()).or_insert(usize::MAX);
            *fewest = count.count().min(*fewest);
        }
        if self.way != Way::ByHand {
            let all = scene.management.list("Machine", "").await;
            let all: BTreeSet<_> = all.iter().map(name).collect();
            self.machines.retain(|it| all.contains(it.as_str()));
            return self.machines.is_empty();
        }
        let Some(drain) = self.drain.take_if(|it| it.is_finished()) else {
            return false;
        };
        let output = drain.await.unwrap();
        assert!([0, 3].contains(&output.code), "{output:?}");
        self.last_drain = output.json()["nodes"][0].take();
        output.code == 0
    }

    /// What offramp says holds each Node, in its own order.
    pub async fn blockers(&self) -> Vec<(String, Value)> {
        let scene = &self.cluster.scene;
        let drains = match self.way {
            Way::ByHand => vec![self.last_drain.clone()],
            _ => {
                let why = format!("why -n {} -o json", scene.name);
                let answer = scene.on_management(&why).await.exits(0).json();
                items(&answer["removals"]).to_vec()
            }
        };
        let with_node = |drain: &Value| {
            let node = drain["node"].as_str().unwrap_or_default().to_owned();
            let blockers = items(&drain["blockers"]).to_vec();
            blockers.into_iter().map(move |it| (node.clone(), it))
        };
        drains.iter().flat_map(with_node).collect()
    }

    /// The side on which the reader of a blocker is.
    pub fn side(&self) -> &'static str {
        match self.way {
            Way::ByHand => "workload",
            _ => "management",
        }
    }

    /// How long to leave a drain alone before asking again. A drain by hand counts its time in one run.
    pub fn asking_interval(&self, longest: Duration) -> Duration {
        match self.way {
            Way::ByHand => longest,
            _ => seconds(30),
        }
    }
}
