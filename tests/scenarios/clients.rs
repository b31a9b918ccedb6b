//! The example controllers in Rust and Go, and the commands of `docs/clients.md`, run against a real drain service.

use offramp_tests::tools;

use crate::support::*;

#[tokio::test]
async fn the_rust_and_go_examples_drain_a_node_over_tls() {
    let scene = Scene::unmanaged("examples").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let rust = tools::replaceable(
        "OFFRAMP_RUST_EXAMPLE",
        tools::program("examples/controller"),
    );
    let go = tools::replaceable("OFFRAMP_GO_EXAMPLE", tools::tool("go-controller"));
    for (machine, program) in [("rust", rust), ("go", go)] {
        let node = scene.machine(machine).await;
        scene
            .deploy(machine, 1, annotated(sim::STOP_MS, "12000"))
            .await;
        let mut example = process::command(program);
        example.current_dir(&scene.folder).args([
            &offramp.url("drain"),
            "ca.crt",
            "token",
            "examples/prod",
            &node,
        ]);
        process::run(example)
            .await
            .exits(0)
            .says("the pod is stopping")
            .says("is drained");
        scene.workload.delete("Deployment", machine).await;
    }
}

#[tokio::test]
async fn the_manuals_example_works_with_its_roles_and_grpcurl_shows_an_errors_reason() {
    let scene = Scene::unmanaged("by-hand").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("worker").await;
    scene
        .management
        .create("ServiceAccount", "upgrader", json!({}))
        .await;
    let manual = std::fs::read_to_string(tools::repository().join("docs/clients.md")).unwrap();
    let manual = manual
        .replace("\\\n", "")
        .replace("fleet", &scene.name)
        .replace("tools:", "by-hand:")
        .replace("tools/", "by-hand/")
        .replace("-n tools", "-n by-hand")
        .replace("--clusterrole offramp-", "--clusterrole by-hand-")
        .replace("worker-1", &node)
        .replace("https://localhost:7400", &offramp.url("drain"))
        .replace(
            "localhost:7400",
            offramp.url("drain").trim_start_matches("https://"),
        )
        .replace(
            " ca.crt",
            &format!(" {}", scene.folder.join("ca.crt").display()),
        );
    let starting_with =
        |start: &'static str| manual.lines().filter(move |line| line.starts_with(start));

    for binding in starting_with("kubectl create rolebinding") {
        run_as_printed(&scene, "management", binding).await;
    }
    let dry_run = starting_with("kubectl offramp drain").next().unwrap();
    run_as_printed(&scene, "management", dry_run)
        .await
        .says("would drain");

    let grpcurl = starting_with("grpcurl").next().unwrap();
    let failing = format!("{} || true", grpcurl.replace(&node, "no-such-node"));
    let error = run_as_printed(&scene, "management", &failing).await;
    error.says(r#""reason": "ERROR_REASON_NODE_NOT_FOUND""#);
}
