//! Nodes whose kubelet has stopped, and Nodes that are left behind.
//!
//! A Node that is unreachable may still be running its pods. So offramp "fences" it, by tainting it out of service and
//! deleting its pods with no grace, only if the Cluster opts in and there is proof that the instance is off. An
//! "orphan" is a Node that has outlived its Machine.

use offramp::ErrorReason;
use offramp::client::{DrainClient, NodeDeletionClient};
use offramp::drain::v1::{DrainRequest, DrainStage, InstanceProof, InstanceState, RemovalMethod};
use offramp::node_deletion::v1::DeleteNodeRequest;
use offramp_kinds::time::to_proto;

use crate::support::*;

#[tokio::test]
async fn a_health_check_replaces_a_stopped_instance_and_its_volume_moves() {
    let scene = Scene::managed("remediation").await;
    let _offramp = scene.offramp().await;
    scene.create_pool("MachineSet", "pool", 1, json!({})).await;
    let old = scene.pool_machines("pool", 1).await.remove(0);
    scene.database("db", json!({})).await;
    scene.hooked(&old).await;
    let checks = json!({"unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": 2}]});
    let spec = json!({"clusterName": CLUSTER, "selector": {"matchLabels": {"pool": "pool"}}, "checks": checks});
    scene
        .management
        .create("MachineHealthCheck", "pool", json!({"spec": spec}))
        .await;

    scene.power_off(&scene.node(&old)).await;
    let record = scene.finished(&old).await;

    assert_offramp_drained(&scene, &record);
    assert_eq!(
        ending(&record, Step::VolumeWait),
        (Some(Outcome::Skipped), "NodeUnreachable")
    );
    assert_eq!(
        record
            .freed
            .iter()
            .map(|freed| freed.kind.as_str())
            .collect::<Vec<_>>(),
        ["Pod", "VolumeAttachment"]
    );
    // Without offramp, Kubernetes takes seven minutes to move this volume. The waits below give up sooner, so they pass
    // only if offramp freed it.
    let new = scene.pool_machines("pool", 1).await.remove(0);
    scene.serving_on("db", &scene.node(&new)).await;
}

#[tokio::test]
async fn an_unreachable_node_keeps_its_budgets_pods_and_volumes_while_its_instance_may_run() {
    let scene = Scene::managed("maybe-alive").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::FENCING, "true")
        .await;
    let node = blocked_machine(&scene, json!({})).await;
    let mount = scene.volume("data", json!({})).await;
    scene.pod("writer", &node, mount).await;
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, "")
        .await;
    scene.power_off(&node).await;

    scene.remove("old").await;
    assert_eq!(
        scene
            .blocked_by("old", "BudgetNeverAllows")
            .await
            .owner
            .unwrap()
            .name,
        "held"
    );
    unblock(&scene).await;
    cluster_api_reaches(&scene, "old", "WaitingForInfrastructureDeletion").await;

    assert_eq!(
        scene.workload.get("Pod", "writer").await["metadata"]["deletionGracePeriodSeconds"],
        1
    );
    assert_eq!(
        scene
            .attachments_on(&node)
            .await
            .iter()
            .filter(|attachment| !is_deleting(attachment))
            .count(),
        1
    );
    assert!(
        !scene.workload.get("Node", &node).await["spec"]["taints"]
            .to_string()
            .contains("out-of-service")
    );
    assert!(
        scene
            .requests()
            .iter()
            .all(|request| request.verb != "delete")
    );
}

#[tokio::test]
async fn a_grace_period_that_a_long_silence_ends_is_on_the_record() {
    let scene = Scene::managed("long-silence").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    let job = json!({"metadata": {"annotations": {sim::HOLD: ""}}, "spec": {"terminationGracePeriodSeconds": 3600}});
    scene.pod("job", &node, job).await;
    scene.workload.delete("Pod", "job").await;
    scene.power_off(&node).await;
    let since = jiff::Timestamp::now() - seconds(285);
    let ready = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": since});
    let silent = json!({"status": {"conditions": [ready]}});
    scene
        .workload
        .try_patch_status("Node", &node, silent)
        .await
        .unwrap();

    scene.remove("old").await;
    let record = scene.finished("old").await;

    let cut = &scene.accepted_evictions()[0];
    assert!(cut.time.duration_since(since).as_secs() >= 299, "{cut:?}");
    let forced = &record.forced[0];
    assert_eq!(
        (
            forced.pod.name.as_str(),
            forced.method.as_str(),
            forced.unconfirmed
        ),
        ("job", "GraceCut", false)
    );
}

#[tokio::test]
async fn fencing_needs_the_opt_in_a_proof_and_a_node_that_is_not_ready() {
    let scene = Scene::managed("fencing").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("old").await;
    scene.database("db", json!({})).await;
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    let spare = scene.machine("spare").await;
    let client = DrainClient::new(offramp.connect("drain"));
    let fence = async |deadline| {
        let observe_time = Some(to_proto(jiff::Timestamp::now()));
        let proof = InstanceProof {
            provider_id: format!("lab://{node}"),
            state: InstanceState::Stopped.into(),
            observe_time,
        };
        client
            .streamed_drain(
                DrainRequest {
                    fence: Some(proof),
                    ..drain_request(&scene, &node)
                },
                seconds(deadline),
            )
            .await
    };

    assert_eq!(
        fence(20).await.unwrap_err().reason,
        ErrorReason::FencingRefused
    );
    assert_offramp_changed_nothing(&scene);
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::FENCING, "true")
        .await;
    let while_ready = fence(10).await.unwrap();
    assert!(while_ready.removed.is_empty() && !while_ready.fenced);

    scene.power_off(&node).await;
    let answer = fence(60).await.unwrap();
    assert_eq!(
        (answer.stage(), answer.removed[0].method(), answer.fenced),
        (DrainStage::Drained, RemovalMethod::Fenced, true)
    );
    assert!(scene.attachments_on(&node).await.is_empty());
    scene.serving_on("db", &spare).await;
}

#[tokio::test]
async fn a_node_that_registers_as_its_machine_is_deleted_is_found_by_provider_id() {
    let scene = Scene::managed("late-node").await;
    let _offramp = scene.offramp().await;
    let (node, provider_id) = (scene.node("old"), "lab://registers-late");
    let instance = json!({
        "metadata": {"finalizers": ["lab.test/simulator"], "annotations": {sim::PROVISIONING: "", sim::HOLD: ""}},
        "spec": {"providerID": provider_id},
    });
    scene
        .create_machine(
            "old",
            json!({"metadata": {"finalizers": [capi::MACHINE_FINALIZER]}}),
            instance,
        )
        .await;
    scene.remove("old").await;
    cluster_api_reaches(&scene, "old", "WaitingForInfrastructureDeletion").await;
    scene
        .record("old", "knows the providerID", |record| {
            record.provider_id == provider_id
        })
        .await;

    // With the link cut, Cluster API gets no second look at the Node.
    scene.link.set(Link::Cut);
    scene
        .workload
        .create(
            "Node",
            &node,
            sim::node(&scene.name, &node, provider_id, "a"),
        )
        .await;
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, Value::Null)
        .await;
    // The Node is still Ready, so offramp deletes it only with proof that the instance is gone. Without that proof on
    // the record, it would be left as an orphan.
    scene
        .record("old", "has the proof", |record| {
            record.instance_gone_time.is_some()
        })
        .await;
    scene.management.gone("Machine", "old").await;
    scene.link.set(Link::Open);

    let record = scene.finished("old").await;
    assert_eq!(
        (record.node.as_str(), record.outcome(Step::NodeDeletion)),
        (node.as_str(), Some(Outcome::Done))
    );
    assert!(!scene.workload.exists("Node", &node).await);
}

#[tokio::test]
async fn a_foreign_finalizer_on_a_node_is_named_and_left() {
    let scene = Scene::managed("node-finalizer").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene
        .workload
        .patch(
            "Node",
            &node,
            json!({"metadata": {"finalizers": ["example.test/termination"]}}),
        )
        .await;
    scene.remove("old").await;
    scene.management.gone("Machine", "old").await;

    assert_eq!(
        scene.blocked_by("old", "Finalizer").await.causes[0].name,
        "example.test/termination"
    );
    assert_eq!(
        scene.workload.get("Node", &node).await["metadata"]["finalizers"],
        json!(["example.test/termination"])
    );
    scene
        .workload
        .patch("Node", &node, json!({"metadata": {"finalizers": null}}))
        .await;
    assert_eq!(
        scene.finished("old").await.outcome(Step::NodeDeletion),
        Some(Outcome::Done)
    );
}

#[tokio::test]
async fn a_new_node_of_the_same_name_is_never_touched() {
    let scene = Scene::managed("name-reused").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["node-deletion"]).await;
    let before = to_proto(jiff::Timestamp::now() - seconds(5));
    let node = scene.machine("new").await;
    scene.database("db", json!({})).await;
    scene.power_off(&node).await;
    let client = NodeDeletionClient::new(offramp.connect("node-deletion"));
    let delete = async |provider_id: String, created_before| {
        let request = DeleteNodeRequest {
            cluster: Some(scene.cluster()),
            node: node.clone(),
            provider_id,
            instance_gone: true,
            confirmed: true,
            created_before,
            ..Default::default()
        };
        client.delete_node(request, seconds(20)).await
    };

    // The first request has only a prefix of the Node's providerID. The second has all of it, but is for a Node that
    // was created earlier, as when a bare-metal host is provisioned again.
    let whole = format!("lab://{node}");
    assert_eq!(
        delete(whole[..whole.len() - 1].to_owned(), None)
            .await
            .unwrap_err()
            .reason,
        ErrorReason::TargetMismatch
    );
    assert_eq!(
        delete(whole.clone(), Some(before))
            .await
            .unwrap_err()
            .reason,
        ErrorReason::TargetMismatch
    );
    // Cluster API deletes Nodes by name, so it may delete the new Node. The pods that remain are still the new Node's,
    // and a request about the old Node must not free them.
    scene.workload.delete("Node", &node).await;
    assert!(delete(whole, Some(before)).await.unwrap().freed.is_empty());
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn an_orphan_is_listed_and_deleted_only_when_asked() {
    let scene = Scene::managed("orphan").await;
    let _offramp = scene.offramp().await;
    let kept = scene.machine("kept").await;
    let orphan = scene.node("lost");
    let body = offramp_tests::api::merged(
        sim::node(&scene.name, &orphan, "lab://lost", "a"),
        &annotated(capi::MACHINE_ANNOTATION, "lost"),
    );
    scene.workload.create("Node", &orphan, body).await;
    scene.pod("app", &orphan, json!({})).await;

    let listed = scene
        .on_management("orphans --cluster prod")
        .await
        .exits(0)
        .says(&orphan);
    assert!(!listed.stdout.contains(&kept));
    let delete = format!("delete-node node/{orphan} --provider-id lab://lost --instance-gone");
    scene
        .on_workload(&delete)
        .await
        .exits(3)
        .says("NodeStillReady (needs action");
    scene.power_off(&orphan).await;
    assert_offramp_changed_nothing(&scene);

    scene
        .on_workload(&delete)
        .await
        .exits(0)
        .says("freed Pod orphan/app")
        .says("deleted");
    scene
        .on_workload(&delete)
        .await
        .exits(0)
        .says("does not exist");
}

#[tokio::test]
async fn another_instance_under_the_nodes_name_holds_the_machine_and_keeps_its_pods() {
    let scene = Scene::managed("impostor").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.workload.delete("Node", &node).await;
    scene
        .workload
        .create(
            "Node",
            &node,
            sim::node(&scene.name, &node, "lab://another", "a"),
        )
        .await;
    scene.pod("app", &node, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "TargetMismatch").await;

    scene
        .management
        .patch(
            "Machine",
            "old",
            json!({"metadata": {"annotations": {capi::EXCLUDE_DRAIN: "", capi::EXCLUDE_VOLUME_WAIT: ""}}}),
        )
        .await;
    scene.finished("old").await;
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn a_pod_that_may_not_be_deleted_keeps_nothing_else_on_a_dead_node() {
    let scene = Scene::unmanaged("protected-pod").await;
    let node = scene.machine("old").await;
    scene.database("db", json!({})).await;
    scene.pod("a-protected", &node, json!({})).await;
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [{
            "operations": ["DELETE"], "apiGroups": [""], "apiVersions": ["v1"],
            "resources": ["pods"], "resourceNames": ["a-protected"],
        }]},
        "validations": [{"expression": "false", "message": "this pod is protected"}],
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
    scene.power_off(&node).await;

    let delete = format!("delete-node {node} --provider-id lab://{node} --instance-gone");
    scene
        .on_workload(&delete)
        .await
        .exits(3)
        .says("this pod is protected")
        .says("Pod protected-pod/db-0")
        .says("VolumeAttachment");
    assert!(!is_deleting(
        &scene.workload.get("Pod", "a-protected").await
    ));
    scene
        .workload
        .delete("ValidatingAdmissionPolicyBinding", &scene.name)
        .await;
}
