//! Admission webhooks and policies that are slow, down, strict or misleading.

use std::sync::atomic::{AtomicBool, Ordering};

use offramp_tests::webhook::{Admission, Guards, WEBHOOK_NAME};

use super::{Rival, after_the_cordon, beside, pod_has_left};
use crate::support::*;

/// Longer than a read may take.
const SLOW_SECONDS: u64 = 17;

async fn never_answer(_: Value) -> Admission {
    std::future::pending().await
}

#[tokio::test]
async fn an_eviction_webhook_that_never_answers_and_fails_open_only_slows_a_drain() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 2, json!({})).await;
        scene
            .webhook(
                Guards::Evictions,
                json!({"timeoutSeconds": 30}),
                never_answer,
            )
            .await
    };
    // Cluster API hangs up after 10 s, and so never finishes this.
    beside(Rival::Kubectl, "silent-hook", arrange).await;
}

#[tokio::test]
async fn an_eviction_webhook_that_never_answers_and_fails_closed_is_named() {
    let scene = Scene::managed("closed-hook").await;
    let _offramp = scene.offramp().await;
    scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let closed = json!({"timeoutSeconds": SLOW_SECONDS, "failurePolicy": "Fail"});
    let _webhook = scene.webhook(Guards::Evictions, closed, never_answer).await;
    scene.remove("old").await;
    scene.blocked_by("old", "RequestPending").await;
    let blocker = scene.blocked_by("old", "EvictionRefused").await;
    assert!(blocker.message.contains(WEBHOOK_NAME), "{blocker:?}");

    scene
        .workload
        .delete("MutatingWebhookConfiguration", &scene.name)
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_webhook_that_is_down_holds_a_drain_only_until_it_is_removed() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 2, json!({})).await;
        drop(
            scene
                .webhook(
                    Guards::Evictions,
                    json!({"failurePolicy": "Fail"}),
                    never_answer,
                )
                .await,
        );
        after_the_cordon(scene, async |kube| {
            kube.delete("MutatingWebhookConfiguration", &kube.namespace)
                .await
        })
    };
    let scene = beside(Rival::ClusterApi, "hook-down", arrange).await;
    assert!(
        scene
            .evictions()
            .iter()
            .any(|eviction| eviction.code == 500)
    );
}

#[tokio::test]
async fn slow_pods_delay_no_other_even_under_the_same_budget() {
    let scene = Scene::unmanaged("slow-pods").await;
    let node = scene.machine("old").await;
    // More than may be written at once, and all before the last in the order of names.
    let names: Vec<_> = (0..18)
        .map(|index| format!("a-{index}"))
        .chain(["z".to_owned()])
        .collect();
    futures::future::join_all(
        names
            .iter()
            .map(|name| scene.pod(name, &node, labelled("app", "web"))),
    )
    .await;
    scene.serving("web", names.len()).await;
    scene.budget("web", "web", json!({"minAvailable": 0})).await;
    // The slow ones are let go only once the last has left.
    let kube = scene.workload.clone();
    let judge = move |request: Value| {
        let kube = kube.clone();
        async move {
            if request["name"] != "z" {
                pod_has_left(&kube, "z").await;
            }
            Admission::Allow
        }
    };
    let closed = json!({"timeoutSeconds": 30, "failurePolicy": "Fail"});
    let _webhook = scene.webhook(Guards::Evictions, closed, judge).await;
    scene
        .on_workload(&format!("drain {node} --force --timeout 2m"))
        .await
        .exits(0);
    assert!(
        scene.evictions().iter().all(|eviction| eviction.code < 500),
        "{:?}",
        scene.evictions()
    );
}

#[tokio::test]
async fn a_cordon_may_wait_for_a_webhook() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 1, json!({})).await;
        let judge = async |request: Value| {
            if request["object"]["spec"]["unschedulable"]
                != request["oldObject"]["spec"]["unschedulable"]
            {
                tokio::time::sleep(seconds(SLOW_SECONDS)).await;
            }
            Admission::Allow
        };
        scene
            .webhook(Guards::NodeUpdates, json!({"timeoutSeconds": 30}), judge)
            .await
    };
    beside(Rival::Kubectl, "slow-cordon", arrange).await;
}

/// Returns its name and its providerID.
async fn add_dead_node(scene: &Scene) -> (String, String) {
    let node = scene.node("dead");
    let id = format!("lab://{node}");
    scene
        .workload
        .create("Node", &node, sim::node(&scene.name, &node, &id, "a"))
        .await;
    scene.power_off(&node).await;
    (node, id)
}

#[tokio::test]
async fn a_nodes_deletion_may_wait_for_a_webhook() {
    let scene = Scene::unmanaged("slow-deletion").await;
    let (node, id) = add_dead_node(&scene).await;
    let _webhook = scene
        .webhook(
            Guards::NodeDeletions,
            json!({"timeoutSeconds": SLOW_SECONDS}),
            never_answer,
        )
        .await;
    scene
        .on_workload(&format!("delete-node {node} --provider-id {id}"))
        .await
        .exits(0)
        .says("deleted");
}

/// Kubernetes taints a Node in the seconds after it has died, which is also when it is deleted.
#[tokio::test]
async fn a_node_that_changes_while_its_deletion_waits_for_a_webhook_is_judged_again() {
    let scene = Scene::unmanaged("changed-node").await;
    let (node, id) = add_dead_node(&scene).await;
    let (kube, name) = (scene.workload.clone(), node.clone());
    let is_first = AtomicBool::new(true);
    let change_it_once = move |_| {
        let (kube, name) = (kube.clone(), name.clone());
        let is_first = is_first.swap(false, Ordering::SeqCst);
        async move {
            if is_first {
                kube.annotate("Node", &name, "lab.test/changed", "").await;
                tokio::time::sleep(seconds(SLOW_SECONDS)).await;
            }
            Admission::Allow
        }
    };
    let patient = json!({"timeoutSeconds": 30});
    let _webhook = scene
        .webhook(Guards::NodeDeletions, patient, change_it_once)
        .await;
    scene
        .on_workload(&format!("delete-node {node} --provider-id {id}"))
        .await
        .exits(0)
        .says("deleted");
    assert!(!scene.workload.exists("Node", &node).await);
}

/// kubectl would go on to evict from a Node that still takes pods.
#[tokio::test]
async fn a_refused_cordon_is_quoted_and_nothing_is_evicted() {
    let scene = Scene::unmanaged("no-cordon").await;
    let node = scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let _webhook = scene
        .webhook(Guards::NodeUpdates, json!({}), async |_| {
            Admission::Deny(400, "not during the sale")
        })
        .await;
    scene
        .on_workload(&format!("drain {node} --timeout 8s"))
        .await
        .exits(3)
        .says("the sale");
    assert!(scene.evictions().is_empty());
}

#[tokio::test]
async fn a_dry_run_on_the_server_foresees_a_policys_denial() {
    let scene = Scene::unmanaged("foreseen").await;
    let node = scene.machine("old").await;
    scene.deploy("web", 1, json!({})).await;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "request.namespace != 'foreseen'", "message": "frozen-until-Monday"}],
    }});
    scene
        .workload
        .create("ValidatingAdmissionPolicy", &scene.name, policy)
        .await;
    let binding = json!({"spec": {"policyName": scene.name, "validationActions": ["Deny"]}});
    scene
        .workload
        .create("ValidatingAdmissionPolicyBinding", &scene.name, binding)
        .await;
    let command = format!("drain {node} --dry-run=server");
    eventually("kubectl foresees it", async || {
        process::run(scene.tool("kubectl", "workload", &command))
            .await
            .stderr
            .contains("frozen-until-Monday")
    })
    .await;

    scene
        .on_workload(&format!("drain {node} --dry-run=client"))
        .await
        .exits(0);
    assert_offramp_changed_nothing(&scene);
    scene
        .on_workload(&command)
        .await
        .exits(3)
        .says("frozen-until-Monday");
    assert!(scene.workload.get("Node", &node).await["spec"]["unschedulable"].is_null());
}

/// As Couchbase's hook can. The rivals take the 404 for the truth, and finish with the pod still running.
#[tokio::test]
async fn a_404_for_a_pod_that_runs_is_not_believed() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 1, json!({})).await;
        let has_answered = AtomicBool::new(false);
        let judge = move |_| {
            let is_first = !has_answered.swap(true, Ordering::Relaxed);
            async move {
                if is_first {
                    Admission::Deny(404, "rescheduled")
                } else {
                    Admission::Allow
                }
            }
        };
        scene.webhook(Guards::Evictions, json!({}), judge).await
    };
    beside(Rival::Kubectl, "false-404", arrange).await;
}

/// As pod-graceful-drain does: the eviction becomes a dry run, and the pod leaves its ReplicaSet and goes later.
#[tokio::test]
async fn an_eviction_that_is_accepted_and_carried_out_later_is_waited_for() {
    let arrange = async |scene: &Scene| {
        scene.deploy("web", 1, json!({})).await;
        let kube = scene.workload.clone();
        let judge = move |request: Value| {
            let kube = kube.clone();
            tokio::spawn(async move {
                let pod = request["name"].as_str().unwrap();
                let _ = kube
                    .try_patch("Pod", pod, json!({"metadata": {"labels": null}}))
                    .await;
                tokio::time::sleep(seconds(12)).await;
                let _ = kube.api("Pod").delete(pod, &Default::default()).await;
            });
            async {
                Admission::Patch(
                    json!([{"op": "add", "path": "/deleteOptions", "value": {"dryRun": ["All"]}}]),
                )
            }
        };
        scene.webhook(Guards::Evictions, json!({}), judge).await
    };
    beside(Rival::Kubectl, "graceful", arrange).await;
}
