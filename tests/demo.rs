//! Starts the lab, offramp and Jaeger, removes a Machine, and shows its timeline and trace.

#![allow(clippy::unwrap_used, reason = "a broken lab must end the demo at once")]

use clap::Parser;
use offramp_tests::jaeger::Jaeger;
use offramp_tests::{Scene, eventually, process, sim, tools};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
struct Args {
    /// Stay up for exploring, until Ctrl-C
    #[arg(long)]
    stay: bool,
}

#[tokio::main]
async fn main() {
    let stay = Args::parse().stay;
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt()).unwrap(),
        signal(SignalKind::terminate()).unwrap(),
    );
    // Dropping the demo ends every process that it started.
    tokio::select! {
        () = demo(stay) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    println!("Stopped, and cleaned up.");
}

async fn demo(stay: bool) {
    println!("Starting two Kubernetes control planes, Cluster API, Jaeger and offramp...");
    let scene = Scene::managed("demo").await;
    let jaeger = Jaeger::start(&scene.folder).await;
    let mut offramp = scene
        .offramp_with(json!({"otlpEndpoint": jaeger.otlp_endpoint}))
        .await;
    offramp.start(&["scale-planner"]).await;

    println!(
        "Machine worker-1 gets five web pods under maxUnavailable: 1, a database with a volume, and the only \
         replica of api under minAvailable: 1."
    );
    scene.machine("worker-1").await;
    scene
        .deploy(
            "web",
            5,
            json!({"metadata": {"annotations": {sim::START_MS: "1000"}}}),
        )
        .await;
    scene
        .budget("web", "web", json!({"maxUnavailable": 1}))
        .await;
    scene
        .database(
            "db",
            json!({"metadata": {"annotations": {sim::DETACH_MS: "1000"}}}),
        )
        .await;
    scene
        .deploy(
            "api",
            1,
            json!({"metadata": {"annotations": {sim::START_MS: "2000"}}}),
        )
        .await;
    scene.budget("api", "api", json!({"minAvailable": 1})).await;
    let endpoints = scene.ready_endpoints("api", 1).await;
    scene.machine("worker-2").await;

    println!("\n$ kubectl delete machine worker-1");
    scene.remove("worker-1").await;
    let has_moved = |pod: &serde_json::Value| pod["spec"]["nodeName"] == scene.node("worker-2");
    eventually("the web pods have moved", async || {
        scene.pods("web").await.iter().all(has_moved)
    })
    .await;
    scene
        .record("worker-1", "is held by api alone", |record| {
            record.blocker_count == 1 && record.blockers[0].reason == "BudgetNeverAllows"
        })
        .await;
    show(&scene, "why").await;

    let annotate = "annotate machine worker-1 -n demo --overwrite offramp.dev/surge=when-blocked";
    println!("\n$ kubectl {annotate}");
    process::run(scene.tool("kubectl", "management", annotate))
        .await
        .exits(0);
    let trace = scene.finished("worker-1").await.trace_id;
    show(&scene, "why machine/worker-1").await;
    println!(
        "\nThe fewest ready endpoints that the Service api ever had: {}",
        endpoints.lowest()
    );

    eventually("the trace is whole", async || {
        jaeger
            .spans(&trace)
            .await
            .iter()
            .any(|(_, name)| name == "NodeDeletion")
    })
    .await;
    println!(
        "\nThe trace, of {} spans: {}",
        jaeger.spans(&trace).await.len(),
        jaeger.url(&trace)
    );
    if !stay {
        return println!("To open it, run `make demo STAY=1`.");
    }
    let programs = tools::program("kubectl-offramp");
    println!(
        "\nexport PATH={}:{}:$PATH",
        programs.parent().unwrap().display(),
        tools::folder().join("bin").display()
    );
    println!(
        "export KUBECONFIG={0}/management    # or {0}/workload\nCtrl-C ends it.",
        scene.folder.display()
    );
    std::future::pending().await
}

async fn show(scene: &Scene, arguments: &str) {
    println!("\n$ kubectl offramp {arguments}");
    tokio::process::Command::from(scene.cli("management", arguments))
        .status()
        .await
        .unwrap();
}
