//! Starts the lab, offramp and Jaeger, removes a Machine, and shows its timeline and trace.

#![allow(clippy::unwrap_used, reason = "a broken lab must end the demo at once")]

use clap::Parser;
use offramp_tests::jaeger::Jaeger;
use offramp_tests::{Scene, eventually, sim, tools};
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
        "Machine worker-1 gets five web pods under maxUnavailable: 1, and a database whose budget allows nothing."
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
    scene.budget("db", "db", json!({"minAvailable": 1})).await;
    scene.machine("worker-2").await;

    println!("\n$ kubectl delete machine worker-1");
    scene.remove("worker-1").await;
    let has_moved = |pod: &serde_json::Value| pod["spec"]["nodeName"] == scene.node("worker-2");
    eventually("the web pods have moved", async || {
        scene.pods("web").await.iter().all(has_moved)
    })
    .await;
    scene
        .record("worker-1", "is held by the database alone", |record| {
            record.blocker_count == 1 && record.blockers[0].reason == "BudgetNeverAllows"
        })
        .await;
    show(&scene, "why").await;

    println!("\n$ kubectl delete poddisruptionbudget db");
    scene.workload.delete("PodDisruptionBudget", "db").await;
    let trace = scene.finished("worker-1").await.trace_id;
    show(&scene, "why machine/worker-1").await;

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
