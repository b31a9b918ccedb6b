//! Each way in and out, and calling a service from another Pod.

use std::collections::BTreeSet;

use offramp_tests::jaeger;

use crate::support::*;

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn helm_installs_pods_that_remove_a_machine_in_one_trace_and_uninstalls_with_no_hook_left() {
    let site = Site::start().await;
    let spans = format!("--wait --set otlpEndpoint={}", site.pods.otlp_endpoint);
    site.helm("install", &spans).await;
    site.start_blocked_removal("old").await;
    site.shell("kubectl offramp why machine/old -n fleet")
        .await
        .says("BudgetNeverAllows");
    site.unblock("old").await;
    let trace_id = site.removed_by_offramp("old").await.trace_id;

    let jaeger = &site.pods.jaeger;
    // Each Pod sends its spans in batches of its own, so the root may arrive before the spans below it.
    eventually("every program has sent its spans", async || {
        let spans = jaeger.spans(&trace_id).await;
        let has_sent = |program: &str| spans.iter().any(|(service, _)| service == program);
        let has_root = spans.iter().any(|(_, name)| name == "remove Machine");
        has_root && has_sent("offramp-drain") && has_sent("offramp-node-deletion")
    })
    .await;
    let path = format!("/api/traces/{trace_id}");
    let trace = jaeger.query(&path).await.remove(0);
    let tags = items(&trace["spans"])
        .iter()
        .flat_map(|span| items(&span["tags"]));
    let senders: BTreeSet<&str> = tags
        .filter(|tag| tag["key"] == jaeger::INSTANCE)
        .filter_map(|tag| tag["value"].as_str())
        .collect();
    let pods = site.program_pods().await;
    for program in ["orchestrator", "drain", "node-deletion"] {
        let has_sent = |pod: &Value| {
            name(pod).starts_with(&format!("offramp-{program}")) && senders.contains(name(pod))
        };
        assert!(pods.iter().any(has_sent), "{program} is not in {senders:?}");
        let traces = format!("/api/traces?service=offramp-{program}");
        assert_eq!(jaeger.query(&traces).await.len(), 1, "{program}");
    }
    for pod in &pods {
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
        let program = pod["spec"]["containers"][0]["command"][0].as_str().unwrap();
        let version = format!(
            "kubectl exec -n {HOME} {} -- {program} --version",
            name(pod)
        );
        site.shell(&version)
            .await
            .exits(0)
            .says(env!("CARGO_PKG_VERSION"));
    }

    site.assert_helm_uninstall_leaves_no_hook().await;
    // The orchestrator runs on for a moment after the uninstall, and must not put a hook back.
    eventually("no Pod is left", async || {
        site.home.list("Pod", "").await.is_empty()
    })
    .await;
    site.assert_no_hook_left().await;
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn install_yaml_can_be_applied_twice_and_releases_nothing() {
    let site = Site::start().await;
    let manifest = artefact("install", ".yaml");
    let apply = format!("kubectl apply --server-side -f {}", manifest.display());
    site.shell(&apply).await.exits(0);
    site.rolled_out().await;
    let authority = site.published_authority().await;
    site.start_blocked_removal("old").await;

    site.shell(&apply).await.exits(0);
    site.unblock("old").await;
    site.removed_by_offramp("old").await;
    assert_eq!(site.published_authority().await, authority);
    let cluster = site.scene.management.get("Cluster", CLUSTER).await;
    assert!(cluster["metadata"]["annotations"][marks::RELEASED].is_null());

    site.scene.machine("live").await;
    site.scene.hooked("live").await;
    let way_out = format!(
        "kubectl offramp release --all && kubectl delete -f {}",
        manifest.display()
    );
    site.shell(&way_out).await.exits(0);
    site.assert_no_hook_left().await;
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn the_go_example_drains_a_node_from_a_pod_with_only_what_the_manual_gives_it() {
    let site = Site::start().await;
    site.helm("install", "").await;
    site.published_authority().await;
    let node = site.scene.machine("worker-1").await;
    site.scene.deploy("web", 1, json!({})).await;

    let manual = std::fs::read_to_string(tools::repository().join("docs/clients.md")).unwrap();
    let block = |language: &str| {
        let (_, rest) = manual.split_once(&format!("```{language}\n")).unwrap();
        rest.split_once("```").unwrap().0
    };
    let access = format!("set -e\n{}", block("sh"));
    site.shell(&access).await.exits(0);
    let mut pod = offramp_tests::api::documents(block("yaml")).remove(0);
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = json!(LAB_IMAGE);
    container["imagePullPolicy"] = json!("Never");
    container["command"] = json!(["go-controller"]);
    *container["args"]
        .as_array_mut()
        .unwrap()
        .last_mut()
        .unwrap() = json!(node);
    site.home.apply(&pod).await;

    let has_ended = |pod: &Value| {
        matches!(
            pod["status"]["phase"].as_str(),
            Some("Succeeded" | "Failed")
        )
    };
    let tools = site.home.within("tools");
    tools.until("Pod", "upgrader", "has ended", has_ended).await;
    site.shell("kubectl logs -n tools upgrader")
        .await
        .says("is drained");
    assert_eq!(site.scene.accepted_evictions().len(), 1);
}
