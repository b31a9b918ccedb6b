//! Nodes that are down for a while, and come back with a new boot id.

use futures::StreamExt;
use serde_json::json;

use super::{POWERED_OFF, REBOOT_MS, delay, is_marked, kubelet};
use crate::api::{Kube, name};

pub(super) async fn run(kube: Kube) {
    let mut nodes = std::pin::pin!(kube.watch("Node"));
    while let Some((node, exists)) = nodes.next().await {
        if !exists || !is_marked(&node, REBOOT_MS) {
            continue;
        }
        let (kube, name, down_for) = (
            kube.clone(),
            name(&node).to_owned(),
            delay(&node, REBOOT_MS, 0),
        );
        // Only one of the events that show the annotation gets its patch through.
        let version = &node["metadata"]["resourceVersion"];
        let off = json!({"metadata": {"resourceVersion": version, "annotations": {REBOOT_MS: null, POWERED_OFF: ""}}});
        tokio::spawn(async move {
            kube.try_patch("Node", &name, off).await?;
            tokio::time::sleep(down_for).await;
            let boot_id = jiff::Timestamp::now().to_string();
            let status = json!({"nodeInfo": {"bootID": boot_id}, "conditions": kubelet::healthy_conditions()});
            kube.try_patch_status(
                "Node",
                &name,
                json!({"metadata": {"annotations": {POWERED_OFF: null}}, "status": status}),
            )
            .await
        });
    }
}
