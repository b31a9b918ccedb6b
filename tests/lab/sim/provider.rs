//! An infrastructure provider: a LabMachine is an instance, whose kubelet registers a Node.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};

use super::{
    BOOT_MS, FINALIZER, HOLD, MAX_PODS, POWERED_OFF, PROVISIONING, TERMINATE_MS, delay, is_marked,
    text,
};
use crate::api::{Kube, is_deleting, name};

pub(crate) async fn run(management: Kube, workload: Kube) {
    let mut handled = HashSet::new();
    let mut launches = HashMap::new();
    let mut instances = std::pin::pin!(management.watch("LabMachine"));
    while let Some((instance, exists)) = instances.next().await {
        let waits = is_marked(
            &instance,
            if is_deleting(&instance) {
                HOLD
            } else {
                PROVISIONING
            },
        );
        if !exists || waits {
            continue;
        }
        // The watch reports every change, but an instance is launched once and terminated once.
        let uid = text(&instance, "/metadata/uid").to_owned();
        let is_new = handled.insert((uid, is_deleting(&instance)));
        if is_new {
            let management = management.within(text(&instance, "/metadata/namespace"));
            let workload = workload.clone();
            let takes = match is_deleting(&instance) {
                true => delay(&instance, TERMINATE_MS, 0),
                false => boot_time(
                    &instance,
                    launches.entry(management.namespace.clone()).or_default(),
                ),
            };
            tokio::spawn(async move {
                tokio::time::sleep(takes).await;
                if !takes.is_zero()
                    && matches!(
                        management.api("LabMachine").get_opt(name(&instance)).await,
                        Ok(None)
                    )
                {
                    return;
                }
                for _ in 0..60 {
                    let result = match is_deleting(&instance) {
                        true => terminate(&management, &workload, &instance).await,
                        false => launch(&management, &workload, &instance).await,
                    };
                    if result.is_ok() {
                        return;
                    }
                    tokio::time::sleep(crate::seconds(1)).await;
                }
            });
        }
    }
}

fn boot_time(instance: &Value, launches: &mut usize) -> Duration {
    let times = instance["metadata"]["annotations"][BOOT_MS]
        .as_str()
        .unwrap_or("0");
    *launches += 1;
    Duration::from_millis(
        times
            .split(',')
            .cycle()
            .nth(*launches - 1)
            .unwrap()
            .parse()
            .unwrap(),
    )
}

/// The instance's providerID, and the name of its Node.
fn identity(instance: &Value) -> (String, String) {
    let node = format!(
        "{}-{}",
        text(instance, "/metadata/namespace"),
        name(instance)
    );
    let given = instance["spec"]["providerID"].as_str().map(str::to_owned);
    (given.unwrap_or_else(|| format!("lab://{node}")), node)
}

async fn launch(management: &Kube, workload: &Kube, instance: &Value) -> kube::Result<()> {
    let (provider_id, node) = identity(instance);
    let zone = instance["spec"]["failureDomain"].as_str().unwrap_or("a");
    let mut object = super::node(&management.namespace, &node, &provider_id, zone);
    if let Some(pods) = instance["metadata"]["annotations"].get(MAX_PODS) {
        object["status"]["allocatable"]["pods"] = pods.clone();
    }
    match workload.try_create("Node", &node, object).await {
        Err(kube::Error::Api(status)) if status.code == 409 => {}
        result => drop(result?),
    }
    let running = json!({
        "metadata": {"finalizers": [FINALIZER]},
        "spec": {"providerID": provider_id},
        "status": {"initialization": {"provisioned": true}},
    });
    management
        .try_patch("LabMachine", name(instance), running)
        .await
}

/// Powers the Node off, unless another instance has taken its name, and lets the LabMachine go. The Node object stays.
async fn terminate(management: &Kube, workload: &Kube, instance: &Value) -> kube::Result<()> {
    let (provider_id, node) = identity(instance);
    if json!(workload.api("Node").get_opt(&node).await?)["spec"]["providerID"] == provider_id {
        workload
            .try_patch(
                "Node",
                &node,
                json!({"metadata": {"annotations": {POWERED_OFF: ""}}}),
            )
            .await?;
    }
    management
        .try_patch(
            "LabMachine",
            name(instance),
            json!({"metadata": {"finalizers": null}}),
        )
        .await
}
