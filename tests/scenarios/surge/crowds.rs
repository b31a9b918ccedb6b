//! Many Nodes with the pods of one Deployment, and many Deployments on one Node.

use futures::future::join_all;

use super::*;

/// `count` Machines, each with one pod of `web`, which may have one extra pod. A replacement fits only on a spare.
async fn one_pod_on_each(scene: &Scene, count: usize) -> Vec<String> {
    let machine = async |index| scene.machine(&format!("old-{index}")).await;
    let nodes = join_all((0..count).map(machine)).await;
    let apart = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "web"}}}]);
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    let spec = json!({"replicas": count, "strategy": {"rollingUpdate": {"maxSurge": 1}}});
    scene
        .create_workload(
            "Deployment",
            "web",
            spec,
            json!({"spec": {"affinity": affinity}}),
        )
        .await;
    scene.serving("web", count).await;
    nodes
}

#[tokio::test]
async fn eight_drains_that_start_together_keep_to_the_deployments_max_surge() {
    let scene = Scene::unmanaged("surge-eight").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let nodes = one_pod_on_each(&scene, 8).await;
    // Every drain decides before any watch can show the first patch.
    let _webhook = slow_isolations(&scene, seconds(3), || {}).await;

    let drain = DrainClient::new(offramp.connect("drain"));
    let call = |node: &String| drain.streamed_drain(surging_request(&scene, node), seconds(200));
    let only_one = async {
        in_mid_surge(&scene).await;
        stays(seconds(6), "one pod is isolated", async || {
            isolated_pods(&scene).await.len() == 1
        })
        .await;
        scene.machine("spare").await;
        eventually("the next pod has its turn", async || {
            pod_patches(&scene) == 2
        })
        .await;
    };
    tokio::select! {
        () = only_one => {}
        ended = join_all(nodes.iter().map(call)) => panic!("{ended:?}"),
    }
}

#[tokio::test]
async fn the_isolated_pod_of_a_drain_that_has_stopped_does_not_hold_another_node_for_ever() {
    let scene = Scene::unmanaged("surge-held").await;
    let nodes = one_pod_on_each(&scene, 2).await;
    let endpoints = scene.ready_endpoints("web", 2).await;
    let mut stopped = start_drain(&scene, &nodes[0], "--surge always");
    let held = in_mid_surge(&scene).await;
    stopped.kill();
    tokio::join!(scene.machine("spare-0"), scene.machine("spare-1"));

    let drain = format!(
        "drain {} --surge always --surge-timeout 15s --timeout 1m",
        nodes[1]
    );
    scene
        .on_workload(&drain)
        .await
        .exits(0)
        .says("has been replaced");
    assert_eq!(name(&isolated_pods(&scene).await[0]), name(&held));
    assert_eq!(endpoints.lowest(), 2);
}

#[tokio::test]
async fn many_held_deployments_share_a_few_watches_and_each_is_followed() {
    let scene = Scene::unmanaged("surge-many").await;
    let node = scene.machine("old").await;
    let apps: Vec<_> = (0..16).map(|index| format!("app-{index}")).collect();
    let hold = async |app: &String| {
        scene.deploy(app, 1, json!({})).await;
        scene.budget(app, app, json!({"minAvailable": 1})).await;
    };
    join_all(apps.iter().map(hold)).await;
    scene.machine("spare").await;

    let mut drain = start_drain(&scene, &node, "");
    eventually("all are held", async || {
        drain.log().matches("blocked: ").count() == apps.len()
    })
    .await;
    let annotate = |app| {
        scene
            .workload
            .annotate("Deployment", app, surge::MODE, "when-blocked")
    };
    join_all(apps.iter().map(String::as_str).map(annotate)).await;
    assert!(drain.exited().await.success(), "{}", drain.log());
    assert_eq!(drain.log().matches("has been replaced").count(), apps.len());

    let mut watches = scene.requests();
    watches.retain(|it| {
        it.verb == "watch" && it.namespace == scene.name && it.agent.contains("offramp")
    });
    // A watch is renewed every 30 s, so only the first ones are counted: four each of Deployments and pods, and one of
    // autoscalers.
    let first = watches.iter().map(|it| it.time).min().unwrap();
    watches.retain(|it| it.time < first + seconds(25));
    assert!(watches.len() <= 9, "{watches:?}");
}
