//! An object that is odd, or that cannot be patched, harms only itself.

use kube::api::{Patch, PatchParams};

use crate::support::*;

const END_OF_TIME: &str = "9999-12-31T23:59:59Z";
const REFUSAL: &str = "change control says no";

/// Installs an admission policy that refuses each update of `object` for which the CEL expression `allowed` is false.
/// `example` is a patch that it refuses, and is tried as a dry run until the policy is in force.
async fn refuse_updates(scene: &Scene, kind: &str, object: &str, allowed: &str, example: Value) {
    let kube = &scene.management;
    let rule = json!({
        "operations": ["UPDATE"], "apiGroups": [capi::GROUP], "apiVersions": ["*"],
        "resources": [format!("{}s", kind.to_lowercase())], "resourceNames": [object],
    });
    let policy = json!({"spec": {
        "matchConstraints": {
            "resourceRules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
        },
        "validations": [{"expression": allowed, "message": REFUSAL}],
    }});
    kube.create("ValidatingAdmissionPolicy", &scene.name, policy)
        .await;
    let binding = json!({"spec": {"policyName": scene.name, "validationActions": ["Deny"]}});
    kube.create("ValidatingAdmissionPolicyBinding", &scene.name, binding)
        .await;
    let dry_run = PatchParams::default().dry_run();
    let example = Patch::Merge(example);
    eventually("the policy is in force", async || {
        kube.api(kind)
            .patch(object, &dry_run, &example)
            .await
            .is_err()
    })
    .await;
}

fn cel_has_annotation(key: &str) -> String {
    format!("(has(object.metadata.annotations) && '{key}' in object.metadata.annotations)")
}

#[tokio::test]
async fn times_at_the_end_of_the_calendar_stop_no_other_removal() {
    let scene = Scene::managed("far-future").await;
    scene
        .add_cluster("other", scene.link.port, json!({"spec": {"paused": true}}))
        .await;
    scene
        .create_machine(
            "odd",
            json!({"spec": {"clusterName": "other"}}),
            annotated(sim::PROVISIONING, ""),
        )
        .await;
    let far = json!({"type": "Far", "status": "True", "reason": "Far", "message": "", "lastTransitionTime": END_OF_TIME});
    scene
        .management
        .try_patch_status("Machine", "odd", json!({"status": {"conditions": [far]}}))
        .await
        .unwrap();
    let spec = json!({
        "namespace": scene.name, "cluster": "other", "machine": "odd", "machineUID": "odd", "mode": "manage",
        "infrastructure": offramp_tests::provider_ref("LabMachine", "odd"),
    });
    scene
        .management
        .create("MachineRemoval", "odd", json!({"spec": spec}))
        .await;
    scene
        .management
        .try_patch_status(
            "MachineRemoval",
            "odd",
            // A custom resource keeps a time as it was written. In this form it stays out of range.
            json!({"status": {"completionTime": END_OF_TIME.replace('Z', "+00:00")}}),
        )
        .await
        .unwrap();

    let mut offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.remove("old").await;
    scene.management.gone("Machine", "old").await;

    assert_eq!(scene.evictions()[0].agent, "offramp-drain");
    let named = "MachineRemoval far-future/odd";
    assert!(offramp.process("orchestrator").log().contains(named));
    // The overview reads no finished record.
    scene.on_management("why -n far-future").await.exits(0);
    scene
        .on_management("why machine/odd -n far-future")
        .await
        .exits(0)
        .says(named);
    scene.on_management("orphans --cluster prod").await.exits(0);
    scene
        .on_management("release --all -n far-future")
        .await
        .exits(0)
        .says("1 Cluster released");
    scene.management.delete("MachineRemoval", "odd").await;
}

#[tokio::test]
async fn a_refusal_to_take_the_hook_off_is_quoted_until_it_ends() {
    let scene = Scene::managed("hook-refused").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.hooked("old").await;
    let unhook = json!({"metadata": {"annotations": {marks::HOOK: null}}});
    refuse_updates(
        &scene,
        "Machine",
        "old",
        &cel_has_annotation(marks::HOOK),
        unhook,
    )
    .await;

    scene.remove("old").await;
    let blocker = scene.blocked_by("old", "PatchRefused").await;
    assert!(
        blocker.message.contains(REFUSAL) && !blocker.waiting_can_help,
        "{blocker:?}"
    );
    assert!(
        scene.event("PatchRefused").await["message"]
            .to_string()
            .contains(REFUSAL)
    );
    let quotes_it = |machine: &Value| {
        condition(machine, marks::CONDITION)["message"]
            .to_string()
            .contains(REFUSAL)
    };
    scene
        .management
        .until("Machine", "old", "quotes the refusal", quotes_it)
        .await;

    scene
        .management
        .delete("ValidatingAdmissionPolicyBinding", &scene.name)
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn release_goes_on_past_a_cluster_that_it_may_not_patch() {
    let scene = Scene::managed("release-refused").await;
    scene
        .add_cluster("guarded", scene.link.port, labelled(marks::MODE, "manage"))
        .await;
    scene
        .machine_with("old", annotated(marks::HOOK, marks::FIELD_MANAGER))
        .await;
    let allowed = format!("!{}", cel_has_annotation(marks::RELEASED));
    refuse_updates(
        &scene,
        "Cluster",
        "guarded",
        &allowed,
        annotated(marks::RELEASED, "true"),
    )
    .await;

    let output = scene
        .on_management("release --all -n release-refused -o json")
        .await
        .exits(1)
        .says("1 object could not be patched");

    let outcome = output.json();
    assert_eq!(outcome["clusters"], json!(["release-refused/prod"]));
    assert!(
        outcome["failed"]["Cluster release-refused/guarded"]
            .to_string()
            .contains(REFUSAL),
        "{outcome}"
    );
    assert!(!has_annotation(&scene, "old", marks::HOOK).await);
    scene
        .on_management("release --all -n release-refused")
        .await
        .exits(1)
        .says("Failed: patching Cluster release-refused/guarded");
}

#[tokio::test]
async fn a_machine_with_a_very_long_name_gets_events() {
    let scene = Scene::managed("long-name").await;
    let _offramp = scene.offramp().await;
    let machine = "m".repeat(250);
    let kept = json!({"metadata": {"finalizers": [capi::MACHINE_FINALIZER]}});
    scene
        .create_machine(&machine, kept, annotated(sim::PROVISIONING, ""))
        .await;
    scene.remove(&machine).await;
    assert_eq!(
        scene.event("NoNode").await["involvedObject"]["name"],
        machine
    );
}

#[tokio::test]
async fn release_takes_the_condition_off_a_machine_that_has_lost_its_managed_fields() {
    let scene = Scene::managed("no-managed-fields").await;
    let mut offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    let has_condition = |machine: &Value| condition(machine, marks::CONDITION).is_object();
    scene
        .management
        .until("Machine", "old", "has the condition", has_condition)
        .await;
    offramp.process("orchestrator").kill();
    scene
        .management
        .patch(
            "Machine",
            "old",
            json!({"metadata": {"managedFields": [{}]}}),
        )
        .await;

    scene.on_management("release --cluster prod").await.exits(0);

    let machine = scene.management.get("Machine", "old").await;
    assert!(
        !has_condition(&machine) && condition(&machine, "Deleting").is_object(),
        "{machine}"
    );
}
