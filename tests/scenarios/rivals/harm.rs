//! What a drain costs the workloads, measured from outside in the same way for offramp and for its rivals.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;

use super::Controller;
use crate::support::*;

#[derive(Clone, Debug, Default)]
pub(super) struct Harm {
    /// By app: the most seconds that one of its pods lost of its own grace period.
    grace_lost: BTreeMap<String, u64>,
    /// The pods that were there at the start, and had not begun to leave when the drain was over.
    pods_abandoned: usize,
    /// The volumes that were still the Node's in the end.
    volumes_kept: usize,
    was_node_seen_dead: bool,
}

impl Harm {
    #[track_caller]
    pub(super) fn assert_no_worse_than(&self, rival: &Self) {
        let both = format!("offramp: {self:?}\nits rival: {rival:?}");
        for (app, lost) in &self.grace_lost {
            let by_rival = rival.grace_lost.get(app).unwrap_or(&0);
            assert!(lost <= by_rival, "offramp cut the grace of {app}\n{both}");
        }
        assert!(
            self.pods_abandoned <= rival.pods_abandoned,
            "offramp evicted fewer pods\n{both}"
        );
        assert!(
            self.volumes_kept >= rival.volumes_kept || self.was_node_seen_dead,
            "offramp freed a volume of a Node that was never seen dead\n{both}"
        );
    }
}

/// Watches one Node and the scene's pods during a drain.
pub(super) struct Witness<'a> {
    scene: &'a Scene,
    node: String,
    /// The UIDs of the pods that the drain has to move.
    pub pods: Vec<Value>,
    harm: Arc<Mutex<Harm>>,
    _watching: Controller,
}

impl<'a> Witness<'a> {
    pub(super) async fn of(scene: &'a Scene, node: &str) -> Self {
        let harm = Arc::<Mutex<Harm>>::default();
        let (seen, watched) = (harm.clone(), node.to_owned());
        let changes =
            futures::stream::select(scene.workload.watch("Pod"), scene.workload.watch("Node"));
        let watching = changes.for_each(move |(object, _)| {
            let mut harm = seen.lock();
            if name(&object) == watched {
                harm.was_node_seen_dead |= condition(&object, "Ready")["status"] == "Unknown";
            } else if let Some(lost) = grace_lost(&object) {
                let app = object["metadata"]["labels"]["app"].to_string();
                let most = harm.grace_lost.entry(app).or_default();
                *most = lost.max(*most);
            }
            std::future::ready(())
        });
        Self {
            scene,
            node: node.to_owned(),
            pods: uids(&movable_pods(scene, node).await),
            harm,
            _watching: Controller::start(watching),
        }
    }

    /// Those of `pods` that are still on the Node.
    pub(super) async fn remaining_pods(&self) -> Vec<Value> {
        let mut pods = movable_pods(self.scene, &self.node).await;
        pods.retain(|pod| self.pods.contains(&pod["metadata"]["uid"]));
        pods
    }

    /// Call this before the instance goes.
    pub(super) async fn drain_is_over(&self) {
        let remaining = self.remaining_pods().await;
        self.harm.lock().pods_abandoned = remaining.iter().filter(|pod| !is_deleting(pod)).count();
    }

    pub(super) async fn harm(&self) -> Harm {
        let attachments = self.scene.attachments_on(&self.node).await;
        Harm {
            volumes_kept: attachments.iter().filter(|it| !is_deleting(it)).count(),
            ..self.harm.lock().clone()
        }
    }
}

/// A kubelet confirms a pod's end with a grace period of 0, so that value says nothing about the drain.
fn grace_lost(pod: &Value) -> Option<u64> {
    let granted = pod["metadata"]["deletionGracePeriodSeconds"].as_u64()?;
    let own = pod["spec"]["terminationGracePeriodSeconds"].as_u64()?;
    (granted > 0).then(|| own.saturating_sub(granted))
}

/// The Node's pods, but for those of built-in DaemonSets.
async fn movable_pods(scene: &Scene, node: &str) -> Vec<Value> {
    let is_daemon =
        |owner: &Value| owner["kind"] == "DaemonSet" && owner["apiVersion"] == "apps/v1";
    let mut pods = scene.workload.list("Pod", "").await;
    pods.retain(|pod| {
        pod["spec"]["nodeName"] == node && !is_daemon(&pod["metadata"]["ownerReferences"][0])
    });
    pods
}

fn uids(pods: &[Value]) -> Vec<Value> {
    pods.iter()
        .map(|pod| pod["metadata"]["uid"].clone())
        .collect()
}
