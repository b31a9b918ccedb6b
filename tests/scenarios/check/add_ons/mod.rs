//! `check` and a real drain agree about common add-ons.
//!
//! Their webhooks are cluster-wide, so the add-ons take turns on one control plane. It has three Nodes, and an
//! application whose budget makes each drain wait for a replacement.

mod shapes;

use std::collections::BTreeSet;

use kube::api::PostParams;
use offramp_tests::api::{items, merged};
use offramp_tests::apps::is_serving;
use offramp_tests::webhook_service::WebhookService;

use self::shapes::AddOn;
use super::add_node;
use crate::support::*;

const NODES: u64 = 3;

#[tokio::test]
async fn check_and_a_real_drain_agree_about_each_add_on() {
    let shop = Scene::empty(Lab::private(), "shop").await;
    for label in shapes::OPT_INS {
        shop.workload
            .patch("Namespace", "shop", labelled(label, "enabled"))
            .await;
    }
    for index in 0..NODES {
        add_node(&shop, &index.to_string(), "a", json!({})).await;
    }
    shop.deploy("web", 4, json!({})).await;
    shop.budget("web", "web", json!({"maxUnavailable": 1}))
        .await;

    let mut disagreements = Vec::new();
    for add_on in shapes::all() {
        let home = Scene::empty(shop.lab.clone(), add_on.name).await;
        let _server = install(&add_on, &home, &shop).await;
        let mut was_foreseen = false;
        for node in nodes_with_pods_to_move(&home).await {
            let trial = Trial::run(&node, &home, &shop).await;
            println!("{}: {} on {node}", add_on.name, trial.summary());
            was_foreseen |= !trial.foreseen.is_empty();
            if let Some(fault) = trial.fault(&add_on) {
                disagreements.push(format!("{}, {node}: {fault}\n{trial:#?}", add_on.name));
            }
        }
        if add_on.holds.is_some() && !was_foreseen {
            disagreements.push(format!(
                "{}: check does not warn of {:?}",
                add_on.name, add_on.holds
            ));
        }
        uninstall(&add_on, &home).await;
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

/// What `check` said about one Node, and what its drain then did.
#[derive(Debug)]
struct Trial {
    /// The findings that block this Node.
    foreseen: Vec<Value>,
    drained: bool,
    drain_output: String,
}

impl Trial {
    async fn run(node: &str, home: &Scene, shop: &Scene) -> Self {
        let mut report = eventually("everything is checked", async || {
            let report = shop.on_workload("check -o json").await.json();
            (report["clusters"][0]["errors"] == json!([])).then_some(report)
        })
        .await;
        let findings = report["clusters"][0]["findings"].take();
        let blocks_here =
            |it: &&Value| it["severity"] == "blocks" && items(&it["nodes"]).contains(&json!(node));
        let foreseen: Vec<_> = items(&findings)
            .iter()
            .filter(blocks_here)
            .cloned()
            .collect();

        // A drain that blocks uses up its whole timeout.
        let timeout = if foreseen.is_empty() { "120s" } else { "12s" };
        let drain = shop
            .on_workload(&format!(
                "drain {node} --delete-emptydir-data --timeout {timeout}"
            ))
            .await;
        assert!([0, 3].contains(&drain.code), "{}", drain.stderr);
        if drain.code == 0 {
            tokio::join!(at_rest(home), at_rest(shop));
        }
        shop.workload
            .patch("Node", node, json!({"spec": {"unschedulable": null}}))
            .await;
        shop.workload
            .until("Node", node, "takes pods", |it| {
                it["spec"]["taints"].is_null()
            })
            .await;
        tokio::join!(at_rest(home), at_rest(shop));
        Self {
            foreseen,
            drained: drain.code == 0,
            drain_output: drain.stdout + &drain.stderr,
        }
    }

    fn is_certain(&self) -> bool {
        self.foreseen.iter().any(|it| it["doubt"] == "")
    }

    fn summary(&self) -> String {
        let said = match self.foreseen.is_empty() {
            true => "nothing blocks",
            false if self.is_certain() => "it blocks",
            false => "it might block",
        };
        format!(
            "check said that {said}, and the drain {}",
            if self.drained { "finished" } else { "stuck" }
        )
    }

    fn fault(&self, add_on: &AddOn) -> Option<String> {
        let is_expected = |it: &Value| {
            add_on.holds.is_some_and(|(workload, reason)| {
                it["workload"]["name"] == workload && it["reason"] == reason
            })
        };
        let is_wrong = if self.drained {
            self.is_certain()
        } else {
            self.foreseen.is_empty()
        };
        if is_wrong {
            Some(self.summary())
        } else if !self.foreseen.iter().all(is_expected) {
            Some("a false alarm".to_owned())
        } else {
            let (workload, _) = add_on.holds.filter(|_| !self.drained)?;
            (!self.drain_output.contains(workload))
                .then(|| "something else held the drain".to_owned())
        }
    }
}

async fn install(add_on: &AddOn, home: &Scene, shop: &Scene) -> Option<WebhookService> {
    let mut server = None;
    if let Some(serving) = add_on.workloads.iter().find(|it| it.serves_webhooks) {
        let config = server
            .insert(home.webhook_service(serving.name).await)
            .client_config(true);
        for (index, webhook) in add_on.webhooks.iter().enumerate() {
            let name = webhook_name(add_on, index);
            let fields = merged(
                json!({"name": name, "clientConfig": config}),
                &webhook.fields,
            );
            home.workload
                .create(webhook.kind, &name, json!({"webhooks": [fields]}))
                .await;
        }
    }
    if add_on.guards_pods {
        eventually("the webhook refuses while it has no pod", async || {
            !admits_pods(shop).await
        })
        .await;
    }
    for workload in &add_on.workloads {
        let pod = json!({"spec": merged(json!({"nodeSelector": {"scene": shop.name}}), &workload.pod_spec)});
        home.create_workload(workload.kind, workload.name, workload.spec.clone(), pod)
            .await;
        if let Some(budget) = &workload.budget {
            home.budget(workload.name, workload.name, budget.clone())
                .await;
        }
        if let Some(limits) = &workload.autoscaler {
            let target = json!({"scaleTargetRef": {"apiVersion": "apps/v1", "kind": workload.kind, "name": workload.name}});
            let autoscaler = json!({"spec": merged(target, limits)});
            home.workload
                .create("HorizontalPodAutoscaler", workload.name, autoscaler)
                .await;
        }
    }
    at_rest(home).await;
    eventually("pods are admitted", async || admits_pods(shop).await).await;
    server
}

async fn uninstall(add_on: &AddOn, home: &Scene) {
    for (index, webhook) in add_on.webhooks.iter().enumerate() {
        home.workload
            .delete(webhook.kind, &webhook_name(add_on, index))
            .await;
    }
    for workload in &add_on.workloads {
        home.workload.delete(workload.kind, workload.name).await;
    }
    eventually("its pods have gone", async || {
        home.workload.list("Pod", "").await.is_empty()
    })
    .await;
}

fn webhook_name(add_on: &AddOn, index: usize) -> String {
    format!("hook-{index}.{}.test", add_on.name)
}

async fn admits_pods(scene: &Scene) -> bool {
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    });
    let pod = serde_json::from_value(pod).unwrap();
    scene
        .workload
        .api("Pod")
        .create(&dry_run, &pod)
        .await
        .is_ok()
}

async fn nodes_with_pods_to_move(home: &Scene) -> BTreeSet<String> {
    let pods = home.workload.list("Pod", "").await;
    let moving = pods
        .iter()
        .filter(|it| it["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet");
    moving
        .map(|it| it["spec"]["nodeName"].as_str().unwrap().to_owned())
        .collect()
}

/// Waits until each workload has all its pods Ready and no others, and each budget has counted them.
async fn at_rest(scene: &Scene) {
    eventually(&format!("{} is at rest", scene.name), async || {
        let kube = &scene.workload;
        let deployments = kube.list("Deployment", "").await;
        let replicas: u64 = deployments
            .iter()
            .filter_map(|it| it["spec"]["replicas"].as_u64())
            .sum();
        let wanted = replicas + NODES * kube.list("DaemonSet", "").await.len() as u64;
        let pods = kube.list("Pod", "").await;
        let has_counted = |budget: &Value| {
            let own = pods
                .iter()
                .filter(|it| it["metadata"]["labels"]["app"] == name(budget));
            budget["status"]["currentHealthy"] == own.count()
        };
        let budgets = kube.list("PodDisruptionBudget", "").await;
        pods.len() as u64 == wanted
            && pods.iter().all(is_serving)
            && budgets.iter().all(has_counted)
    })
    .await;
}
