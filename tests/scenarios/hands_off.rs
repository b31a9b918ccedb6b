//! What offramp must leave alone.

use offramp::BlockerReason;
use offramp::client::NodeDeletionClient;
use offramp::node_deletion::v1::DeleteNodeRequest;

use crate::support::*;

#[tokio::test]
async fn an_unlabelled_cluster_is_never_touched() {
    let scene = Scene::unmanaged("unlabelled").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.management.delete("Machine", "old").await;
    scene.management.gone("Machine", "old").await;

    assert_eq!(scene.evictions()[0].agent, "capi-host");
    assert_offramp_changed_nothing(&scene);
    let writes = scene
        .lab
        .management
        .audit(&scene.name)
        .into_iter()
        .filter(|request| request.is_write() && request.agent.contains("offramp"));
    let is_its_own = |request: offramp_tests::audit::Request| {
        request.resource == "leases" || ["offramp-tls", "offramp-ca"].contains(&&*request.name)
    };
    assert!(
        writes.clone().all(is_its_own),
        "{:?}",
        writes.collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn a_pause_stops_a_drain_and_unpausing_resumes_it() {
    let scene = Scene::managed("paused").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.hooked("spare").await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": true}}))
        .await;
    scene.blocked_by("old", "Paused").await;
    scene.management.delete("Machine", "spare").await;
    unblock(&scene).await;
    stays(seconds(5), "nothing happens", async || {
        scene.accepted_evictions().is_empty() && scene.records().await.len() == 1
    })
    .await;
    assert!(has_annotation(&scene, "old", marks::HOOK).await);

    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": false}}))
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn a_machine_that_clusterctl_moves_keeps_its_node() {
    let scene = Scene::managed("moved").await;
    let _offramp = scene.offramp().await;
    let node = scene.machine("old").await;
    scene.pod("app", &node, json!({})).await;
    scene.hooked("old").await;
    // If offramp mistook the move for a removal, it could delete a Node that is unreachable. So this one is powered
    // off.
    scene.power_off(&node).await;

    // The steps of clusterctl move.
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"spec": {"paused": true}}))
        .await;
    for (kind, object) in [
        ("LabMachine", "old"),
        ("Machine", "old"),
        ("Cluster", CLUSTER),
    ] {
        scene
            .management
            .patch(
                kind,
                object,
                json!({"metadata": {"annotations": {marks::HOOK: null, capi::DELETE_FOR_MOVE: "", sim::HOLD: ""}}}),
            )
            .await;
        scene.management.delete(kind, object).await;
        scene
            .management
            .patch(kind, object, json!({"metadata": {"finalizers": null}}))
            .await;
    }
    stays(seconds(5), "there is no record", async || {
        scene.records().await.is_empty()
    })
    .await;
    assert_offramp_changed_nothing(&scene);
    assert!(scene.workload.exists("Node", &node).await);
}

#[tokio::test]
async fn what_cluster_api_would_not_drain_is_not_drained() {
    let scene = Scene::managed("no-drain").await;
    let _offramp = scene.offramp().await;
    scene
        .management
        .annotate("Cluster", CLUSTER, marks::CONTROL_PLANE, "true")
        .await;
    let owner = scene
        .management
        .create("ConfigMap", "owner", json!({}))
        .await;
    let owners = json!([{
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmControlPlane",
        "name": "cp",
        "uid": owner["metadata"]["uid"],
        "controller": true,
    }]);
    let cases = [
        (
            "excluded",
            annotated(capi::EXCLUDE_DRAIN, "false"),
            "Excluded",
        ),
        (
            "member",
            json!({"metadata": {"labels": {capi::CONTROL_PLANE_LABEL: ""}, "ownerReferences": owners}}),
            "EtcdMemberRemoved",
        ),
        ("nodeless", json!({}), "NodeNotFound"),
    ];
    for (machine, changes, reason) in cases {
        let node = scene.machine_with(machine, changes).await;
        scene.pod(machine, &node, json!({})).await;
        if machine == "nodeless" {
            scene.workload.delete("Node", &node).await;
        }
        scene.remove(machine).await;
        assert_eq!(
            ending(&scene.finished(machine).await, Step::Drain),
            (Some(Outcome::Skipped), reason)
        );
    }
    // v1.14 has dropped the rule about etcd. offramp only takes its hook off, so that version then drains by itself.
    let mut evictions = scene.evictions();
    if offramp_tests::runs_capi_v1_14() {
        evictions.retain(|it| it.agent != "capi-host" || it.name != "member");
    }
    assert!(evictions.is_empty(), "{evictions:?}");
}

#[tokio::test]
async fn without_a_control_plane_nothing_is_drained_or_deleted() {
    let changes = [
        (
            "cp-deleting",
            json!({"metadata": {"finalizers": ["lab.test/hold"]}}),
            "ControlPlaneDeleting",
        ),
        (
            "cp-none",
            json!({"status": {"externalManagedControlPlane": false}}),
            "NoControlPlane",
        ),
    ];
    let case = async |(scene, change, reason): (&str, Value, &str)| {
        let scene = Scene::managed(scene).await;
        let _offramp = scene.offramp().await;
        let node = scene.machine("old").await;
        scene.pod("app", &node, json!({})).await;
        scene
            .management
            .patch("LabControlPlane", CLUSTER, change)
            .await;
        if reason == "ControlPlaneDeleting" {
            scene.management.delete("LabControlPlane", CLUSTER).await;
        }
        scene.remove("old").await;
        let record = scene.finished("old").await;
        assert_eq!(
            [
                ending(&record, Step::Drain),
                ending(&record, Step::NodeDeletion)
            ],
            [(Some(Outcome::Skipped), reason); 2]
        );
        assert_offramp_changed_nothing(&scene);
    };
    futures::future::join_all(changes.map(case)).await;
}

#[tokio::test]
async fn an_excluded_volume_wait_is_skipped_and_the_owners_annotation_is_kept() {
    let scene = Scene::managed("no-volume-wait").await;
    let _offramp = scene.offramp().await;
    scene
        .machine_with("old", annotated(capi::EXCLUDE_VOLUME_WAIT, "mine"))
        .await;
    scene.database("db", annotated(sim::HOLD, "")).await;
    scene
        .management
        .annotate("LabMachine", "old", sim::HOLD, "")
        .await;
    scene.remove("old").await;
    eventually("the passed check is pinned", async || {
        has_annotation(&scene, "old", capi::EXCLUDE_DRAIN).await
    })
    .await;

    let metadata = &scene.management.get("Machine", "old").await["metadata"];
    assert_eq!(
        [
            &metadata["annotations"][capi::EXCLUDE_DRAIN],
            &metadata["annotations"][capi::EXCLUDE_VOLUME_WAIT]
        ],
        [&metadata["uid"], &json!("mine")]
    );
    let record = scene.record("old", "exists", |_| true).await;
    assert_offramp_drained(&scene, &record);
    assert_eq!(
        ending(&record, Step::VolumeWait),
        (Some(Outcome::Skipped), "Excluded")
    );
}

#[tokio::test]
async fn deleting_the_cluster_releases_a_drain_and_names_the_hook_that_remains() {
    let scene = Scene::managed("cluster-deleted").await;
    let _offramp = scene.offramp().await;
    let hook = format!("{}/needs-the-api", capi::PRE_TERMINATE_HOOKS);
    blocked_machine(&scene, annotated(&hook, "")).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene.management.delete("Cluster", CLUSTER).await;
    scene.management.delete("Secret", "prod-kubeconfig").await;
    let blocker = scene.blocked_by("old", "Hook").await;
    assert!(
        blocker.remedy.ends_with(&format!("{hook}-`"))
            && !has_annotation(&scene, "old", marks::HOOK).await
    );

    scene
        .management
        .annotate("Machine", "old", &hook, Value::Null)
        .await;
    assert_eq!(
        ending(&scene.finished("old").await, Step::Drain),
        (Some(Outcome::Skipped), "ClusterDeleting")
    );
    scene.management.gone("Cluster", CLUSTER).await;
    assert!(scene.accepted_evictions().is_empty());
}

#[tokio::test]
async fn another_pre_drain_hook_goes_first() {
    let scene = Scene::managed("other-hook").await;
    let _offramp = scene.offramp().await;
    let hook = format!("{}/backup", capi::PRE_DRAIN_HOOKS);
    let node = scene.machine_with("old", annotated(&hook, "")).await;
    scene.pod("app", &node, json!({})).await;
    scene.remove("old").await;
    assert_eq!(scene.blocked_by("old", "Hook").await.causes[0].name, hook);
    assert_offramp_changed_nothing(&scene);

    scene
        .management
        .annotate("Machine", "old", &hook, Value::Null)
        .await;
    assert_offramp_drained(&scene, &scene.finished("old").await);
}

#[tokio::test]
async fn observing_records_a_preview_and_changes_nothing() {
    let scene = Scene::on(Lab::shared(), "observed", labelled(marks::MODE, "observe")).await;
    let _offramp = scene.offramp().await;
    let node = blocked_machine(&scene, json!({})).await;
    let scratch = json!({"metadata": {"finalizers": ["lab.test/hold"]}, "spec": {"volumes": [{"name": "tmp", "emptyDir": {}}]}});
    scene.pod("scratch", &node, scratch).await;

    scene.management.delete("Machine", "old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;
    let plan = scene.record("old", "exists", |_| true).await.plan;
    assert_eq!(
        plan.iter()
            .map(|pod| pod.action.as_str())
            .collect::<Vec<_>>(),
        ["Evict"; 2]
    );
    let machine = scene.management.get("Machine", "old").await;
    assert!(
        machine["metadata"]["annotations"][marks::HOOK].is_null()
            && condition(&machine, marks::CONDITION).is_null()
    );

    scene
        .workload
        .patch("Pod", "scratch", json!({"metadata": {"finalizers": null}}))
        .await;
    unblock(&scene).await;
    scene.finished("old").await;
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn removing_the_label_takes_the_hooks_off_in_mid_drain() {
    let scene = Scene::managed("label-removed").await;
    let _offramp = scene.offramp().await;
    blocked_machine(&scene, json!({})).await;
    scene.remove("old").await;
    scene.blocked_by("old", "BudgetNeverAllows").await;

    scene
        .management
        .patch(
            "Cluster",
            CLUSTER,
            json!({"metadata": {"labels": {marks::MODE: null}}}),
        )
        .await;
    assert_eq!(
        ending(&scene.finished("old").await, Step::Drain),
        (Some(Outcome::Skipped), "Released")
    );
    cluster_api_reaches(&scene, "old", "DrainingNode").await;
    eventually("the live Machine has no hook", async || {
        !has_annotation(&scene, "spare", marks::HOOK).await
    })
    .await;
    scene
        .management
        .until(
            "Machine",
            "old",
            "has no condition of offramp's",
            |machine| condition(machine, marks::CONDITION).is_null(),
        )
        .await;
}

#[tokio::test]
async fn a_shard_leaves_other_clusters_alone_and_unhooks_one_that_opts_out() {
    let scene = Scene::managed("sharded").await;
    let _offramp = scene
        .offramp_with(json!({"clusterSelector": "shard=a"}))
        .await;
    scene.machine("old").await;
    stays(seconds(2), "there is no hook", async || {
        !has_annotation(&scene, "old", marks::HOOK).await
    })
    .await;
    scene
        .management
        .patch("Cluster", CLUSTER, labelled("shard", "a"))
        .await;
    scene.hooked("old").await;
    scene
        .management
        .patch("Cluster", CLUSTER, json!({"metadata": {"labels": null}}))
        .await;
    eventually("the hook is off", async || {
        !has_annotation(&scene, "old", marks::HOOK).await
    })
    .await;
}

#[tokio::test]
async fn neither_a_kubelet_that_reports_not_ready_nor_a_missing_node_gets_a_volume_freed() {
    let scene = Scene::managed("one-sign").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["node-deletion"]).await;
    let node = scene.machine("old").await;
    scene.database("db", json!({})).await;
    let client = NodeDeletionClient::new(offramp.connect("node-deletion"));
    let delete = async |instance_gone, confirmed| {
        let request = DeleteNodeRequest {
            cluster: Some(scene.cluster()),
            node: node.clone(),
            provider_id: format!("lab://{node}"),
            instance_gone,
            confirmed,
            ..Default::default()
        };
        client.delete_node(request, seconds(20)).await.unwrap()
    };

    // The lab's kubelet would put Ready back. Kubernetes takes 15 s to notice that it has stopped.
    let workload = &scene.workload;
    workload.annotate("Node", &node, sim::POWERED_OFF, "").await;
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    workload
        .try_patch_status("Node", &node, not_ready)
        .await
        .unwrap();
    let blockers = delete(false, false).await.blockers;
    assert_eq!(
        blockers.first().map(|it| it.reason()),
        Some(BlockerReason::NodeStillReady)
    );

    workload.delete("Node", &node).await;
    assert_eq!(delete(true, false).await.kept_volumes.len(), 1);
    assert_offramp_changed_nothing(&scene);
    assert_eq!(delete(true, true).await.freed.len(), 2);
}
