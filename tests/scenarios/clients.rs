//! The example controllers.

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
