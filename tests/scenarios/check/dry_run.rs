//! `drain --dry-run`: what it says about room for replacements, and which rights it and `check` need.

use std::fs;

use offramp::client::DrainClient;
use offramp::drain::v1::{PreviewDrainRequest, PreviewDrainResponse, PreviewDrainsRequest};
use offramp_tests::api::merged;

use super::add_node;
use crate::support::*;

#[tokio::test]
async fn a_dry_run_foresees_replacements_that_have_nowhere_to_go() {
    let scene = Scene::empty(Lab::shared(), "nowhere").await;
    let only = add_node(&scene, "only", "a", json!({})).await;
    scene.deploy("web", 2, requesting_cores(3)).await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(0)
        .says("would drain, but there is no room for 2 pods");
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(3)
        .says("ReplacementUnschedulable")
        .says("would block");

    // Each of the two could take the other's pods, but not when both are drained.
    add_node(&scene, "spare", "a", json!({})).await;
    scene
        .on_workload(&format!("drain {only} --dry-run"))
        .await
        .exits(0)
        .says("would drain. Nothing");
    scene
        .on_workload("drain -l scene=nowhere --dry-run")
        .await
        .exits(3)
        .says("1 of 2 Nodes would block");
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn a_dry_run_of_many_nodes_says_of_each_what_its_own_dry_run_says() {
    // Nodes are previewed a hundred at a time, and what is read for one batch serves the next.
    const NODES: usize = 104;
    let scene = Scene::on(Lab::private(), "each-alone", json!({})).await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let pool = json!({"metadata": {"labels": {"pool": "old"}}});
    let nodes = Vec::from_iter((0..NODES).map(|index| scene.node(&format!("{index:03}"))));
    let hosts = (0..4).chain(100..NODES);
    for index in hosts.clone() {
        add_node(&scene, &format!("{index:03}"), "a", pool.clone()).await;
    }
    let apps = [
        ("stuck", vec![json!({"minAvailable": 2})]),
        ("paced", vec![json!({"maxUnavailable": 1})]),
        ("twice", vec![json!({"maxUnavailable": 1}); 2]),
        ("free", Vec::new()),
    ];
    for (index, (app, budgets)) in apps.into_iter().enumerate() {
        // One pod in each batch. The spare Node is to take both.
        let names = [&nodes[index], &nodes[100 + index], &scene.node("spare")];
        let among = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [among]}});
        scene
            .deploy(
                app,
                2,
                json!({"spec": {"affinity": {"nodeAffinity": affinity}}}),
            )
            .await;
        for (index, spec) in budgets.into_iter().enumerate() {
            scene.budget(&format!("{app}-{index}"), app, spec).await;
        }
    }
    add_node(&scene, "spare", "a", json!({})).await;
    // These only fill the first batch, so they need no kubelet.
    for name in &nodes[4..100] {
        let node = merged(
            sim::node(&scene.name, name, &format!("lab://{name}"), "b"),
            &pool,
        );
        let node = merged(node, &annotated(sim::POWERED_OFF, ""));
        scene.workload.create("Node", name, node).await;
    }

    let drain = DrainClient::new(offramp.connect("drain"));
    let many = async |only_select| {
        let request = PreviewDrainsRequest {
            cluster: Some(scene.cluster()),
            node_selector: Some("pool=old".to_owned()),
            only_select,
            ..PreviewDrainsRequest::default()
        };
        let answer = drain.preview_drains(request, seconds(120)).await;
        answer.unwrap().previews
    };
    let selected = many(true).await;
    let named = |node: &String| PreviewDrainResponse {
        node: node.clone(),
        provider_id: format!("lab://{node}"),
        ..PreviewDrainResponse::default()
    };
    assert_eq!(selected, Vec::from_iter(nodes.iter().map(named)));

    let together = many(false).await;
    assert_eq!(together.len(), NODES);
    let blocked = together.iter().filter(|it| !it.blockers.is_empty());
    assert_eq!(blocked.count(), 4, "{together:#?}");
    let timeless = |mut preview: PreviewDrainResponse| {
        preview.notes.clear();
        preview.blockers.iter_mut().for_each(|it| it.since = None);
        preview
    };
    for index in hosts {
        let request = PreviewDrainRequest {
            target: drain_request(&scene, &nodes[index]).target,
            ..PreviewDrainRequest::default()
        };
        let alone = drain.preview_drain(request, seconds(60)).await.unwrap();
        assert_eq!(timeless(together[index].clone()), timeless(alone));
    }
}

#[tokio::test]
async fn a_dry_run_of_two_clusters_is_a_usage_error() {
    let scene = Scene::unmanaged("two-clusters").await;
    let node = scene.machine("old").await;
    scene
        .on_management(&format!(
            "drain {node} --dry-run --cluster other --cluster {CLUSTER}"
        ))
        .await
        .exits(2)
        .says("drain takes one --cluster");
}

#[tokio::test]
async fn the_look_right_is_enough_for_a_dry_run_of_many_nodes_and_for_check() {
    let scene = Scene::unmanaged("only-look").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain", "scale-planner"]).await;
    scene
        .create_pool("MachineDeployment", "pool", 2, json!({}))
        .await;
    scene.pool_machines("pool", 2).await;
    scene.user("management", "nobody", json!([])).await;
    let token_file = scene.folder.join("looker-token");
    fs::write(
        &token_file,
        caller(&scene, "looker", &["drain-look", "scale-planner-look"]).await,
    )
    .unwrap();
    let run = async |service: &str, arguments: &str| {
        let mut command = scene.cli(
            "nobody",
            &format!("{arguments} -o json --service {}", offramp.url(service)),
        );
        command
            .env("OFFRAMP_TOKEN_FILE", &token_file)
            .env("OFFRAMP_CA_FILE", scene.folder.join("ca.crt"));
        process::run(command).await
    };

    let previews = run("drain", "drain -l scene=only-look --dry-run --cluster prod")
        .await
        .exits(0)
        .json();
    assert_eq!(previews["nodes"].as_array().unwrap().len(), 2);
    let report = run("scale-planner", "check md/pool --cluster prod")
        .await
        .json();
    assert_eq!(report["clusters"][0]["nodeCount"], 2, "{report}");
    let notes = report["clusters"][0]["notes"].to_string();
    assert!(
        notes.contains("Nothing was rehearsed") && notes.contains("may not act"),
        "{notes}"
    );
    run("scale-planner", "check --cluster elsewhere/prod")
        .await
        .exits(1)
        .says("may not look");
    run("drain", "check --cluster prod")
        .await
        .exits(1)
        .says("is not the scale-planner");
}
