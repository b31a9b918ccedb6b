//! Nodes go out for maintenance and come back: by command, and by a NodeMaintenance.

mod by_command;
mod by_object;
mod own_cluster;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use offramp_kinds::marks::maintenance::{DRAINED, MAINTENANCE};
use offramp_tests::api::{Kube, items};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

const KIND: &str = "NodeMaintenance";

fn is_out(node: &Value) -> bool {
    items(&node["spec"]["taints"])
        .iter()
        .any(|it| it["key"] == MAINTENANCE)
}

async fn drained(kube: &Kube, node: &str) -> Value {
    kube.until("Node", node, "is labelled as drained", |it| {
        it["metadata"]["labels"][DRAINED].is_string()
    })
    .await
}

async fn assert_restored(kube: &Kube, nodes: &[String]) {
    for node in nodes {
        let node = kube.get("Node", node).await;
        let marks = json!([
            node["metadata"]["labels"],
            node["metadata"]["annotations"],
            node["spec"]
        ])
        .to_string();
        assert!(
            !marks.contains("offramp") && !marks.contains("unschedulable\":true"),
            "{marks}"
        );
    }
}

async fn blocked_by(kube: &Kube, name: &str, reason: &str) -> Value {
    let find = |it: &Value| {
        items(&it["status"]["blockers"])
            .iter()
            .find(|it| it["reason"] == reason)
            .cloned()
    };
    find(
        &kube
            .until(KIND, name, &format!("shows {reason}"), |it| {
                find(it).is_some()
            })
            .await,
    )
    .unwrap()
}

async fn complete(kube: &Kube, name: &str) -> Value {
    let is_over = |it: &Value| {
        condition(it, "Complete")["status"] == "True"
            && items(&it["metadata"]["finalizers"]).is_empty()
    };
    kube.until(KIND, name, "is complete", is_over).await["status"].clone()
}

/// The most of a scene's Nodes that have been cordoned at once.
struct MostCordoned(
    Arc<AtomicUsize>,
    #[expect(dead_code, reason = "it ends the watch")] AbortOnDropHandle<()>,
);

impl MostCordoned {
    fn watch(scene: &Scene) -> Self {
        let (most, nodes, scene) = (
            Arc::new(AtomicUsize::new(0)),
            scene.workload.watch("Node"),
            scene.name.clone(),
        );
        let seen = most.clone();
        let mut cordoned = std::collections::BTreeSet::new();
        let follow = nodes.for_each(move |(node, exists)| {
            cordoned.remove(name(&node));
            if exists
                && node["metadata"]["labels"]["scene"] == scene
                && node["spec"]["unschedulable"] == true
            {
                cordoned.insert(name(&node).to_owned());
            }
            seen.fetch_max(cordoned.len(), Ordering::Relaxed);
            std::future::ready(())
        });
        Self(most, AbortOnDropHandle::new(tokio::spawn(follow)))
    }

    fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}
