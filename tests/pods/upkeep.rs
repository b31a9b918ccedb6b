//! What happens to offramp's own Pods while it works.

use std::sync::Arc;

use k8s_openapi::ByteString;
use offramp_kinds::marks::pace::DRAIN_WINDOW;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::support::*;

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn offramp_drains_the_only_worker_that_runs_all_of_it_and_goes_on_from_the_control_plane() {
    let mut site = Site::with_cluster_on("management").await;
    site.helm("install", "").await;
    let taint = json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"});
    site.pods.add_node("control-plane", json!([taint])).await;

    // The test is this instance's provider, so the simulated one is told to keep its hands off.
    let instance = json!({
        "metadata": {"annotations": {sim::PROVISIONING: "", sim::HOLD: ""}, "finalizers": ["lab.test/test"]},
        "spec": {"providerID": "lab://worker"}, "status": {"initialization": {"provisioned": true}},
    });
    let kube = site.scene.management.clone();
    site.scene
        .create_machine("worker", json!({}), instance)
        .await;
    kube.until("Machine", "worker", "has its Node", |it| {
        it["status"]["nodeRef"].is_object()
    })
    .await;
    site.scene.remove("worker").await;

    kube.until("LabMachine", "worker", "is to be terminated", is_deleting)
        .await;
    for pod in site.program_pods().await {
        assert_eq!(pod["spec"]["nodeName"], "control-plane", "{}", name(&pod));
    }
    site.pods.power_off("worker");
    kube.patch(
        "LabMachine",
        "worker",
        json!({"metadata": {"finalizers": null}}),
    )
    .await;

    site.removed_by_offramp("worker").await;
    kube.gone("Node", "worker").await;
    let requests = site.scene.lab.management.audit("pods");
    let evictions: Vec<_> = requests
        .iter()
        .filter(|it| it.resource == "pods/eviction")
        .collect();
    assert!(evictions.len() >= 10, "{evictions:?}");
    assert!(
        evictions.iter().all(|it| it.agent == "offramp-drain"),
        "{evictions:?}"
    );
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn a_removal_outlasts_a_new_certificate_and_a_roll_of_every_pod() {
    let site = Site::start().await;
    site.helm("install", "").await;
    let authority = site.published_authority().await;
    let authority = authority.as_str().unwrap();
    site.start_blocked_removal("during-renewal").await;

    site.shell(&format!("kubectl offramp certificates -n {HOME} --renew"))
        .await
        .exits(0);
    let secret = site.home.get("Secret", "offramp-tls").await;
    let renewed: ByteString = serde_json::from_value(secret["data"]["tls.crt"].clone()).unwrap();
    let renewed = CertificateDer::from_pem_slice(&renewed.0).unwrap();
    for pod in site.program_pods().await {
        if !name(&pod).starts_with("offramp-orchestrator") {
            let serves_it = async || served_certificate(&pod, authority).await == renewed;
            eventually(
                &format!("{} serves the new certificate", name(&pod)),
                serves_it,
            )
            .await;
        }
    }
    site.unblock("during-renewal").await;
    site.removed_by_offramp("during-renewal").await;
    site.scene
        .workload
        .delete("Deployment", "during-renewal")
        .await;

    let before = site.start_blocked_removal("during-roll").await;
    let old_pods = site.program_pods().await;
    site.shell(&format!("kubectl rollout restart deployment -n {HOME}"))
        .await
        .exits(0);
    for pod in site.rolled_out().await {
        assert!(old_pods.iter().all(|old| name(old) != name(&pod)));
    }
    site.unblock("during-roll").await;
    assert_eq!(
        site.removed_by_offramp("during-roll").await.trace_id,
        before.trace_id
    );
}

#[tokio::test]
#[ignore = "runs under `make test-pods`"]
async fn an_upgrade_from_the_released_chart_keeps_the_authority_and_the_removal_under_way() {
    let site = Site::start().await;
    let released = artefact("released-chart", "");
    let old_image = format!("--set image.repository={REPOSITORY},image.tag=0.2.0");
    site.helm_with_chart(&released, "install", &old_image).await;
    let authority = site.published_authority().await;
    let before = site.start_blocked_removal("old").await;

    // The changelog's first step: the new CLI names a setting that the old release ignores.
    let cluster = &site.scene.management;
    cluster
        .annotate("Cluster", CLUSTER, DRAIN_WINDOW, "nights")
        .await;
    let status = site.shell("kubectl offramp status").await.exits(0);
    status
        .says("healthy")
        .says("invalid: offramp.dev/drain-window");
    cluster
        .annotate("Cluster", CLUSTER, DRAIN_WINDOW, Value::Null)
        .await;

    let chart = artefact("offramp-", ".tgz");
    let crds = format!(
        "helm show crds {} | kubectl apply --server-side --force-conflicts -f -",
        chart.display()
    );
    site.shell(&crds).await.exits(0);
    let image = format!("image.repository={REPOSITORY},image.tag=,image.digest=");
    site.helm("upgrade", &format!("--reuse-values --set {image}"))
        .await;
    for pod in site.program_pods().await {
        let image = format!("{REPOSITORY}:{}", env!("CARGO_PKG_VERSION"));
        assert_eq!(pod["spec"]["containers"][0]["image"], image);
        assert_eq!(pod["spec"]["securityContext"]["runAsUser"], 65532);
    }
    site.unblock("old").await;
    assert_eq!(
        site.removed_by_offramp("old").await.trace_id,
        before.trace_id
    );

    assert!(site.home.exists("CronJob", "offramp-fall-back").await);
    site.shell("kubectl offramp history")
        .await
        .exits(0)
        .says("machine/old")
        .says("Clean");

    // The second upgrade starts from this chart, and so decides anew what to keep. The Pods must run under any id,
    // but `isolate` maps only those below 65,536.
    let ids = ["runAsUser=54321", "runAsGroup=null", "fsGroup=null"];
    site.helm(
        "upgrade",
        &ids.map(|it| format!("--set podSecurityContext.{it}"))
            .join(" "),
    )
    .await;
    for pod in site.program_pods().await {
        assert_eq!(pod["spec"]["securityContext"]["runAsUser"], 54321);
        assert!(pod["spec"]["securityContext"]["fsGroup"].is_null());
    }
    assert_eq!(site.published_authority().await, authority);

    let replace = format!(
        "kubectl delete secret offramp-tls -n {HOME} && kubectl offramp certificates -n {HOME}"
    );
    site.shell(&replace).await.exits(0);
    let replaced = site.home.get("Secret", "offramp-tls").await;
    site.helm("upgrade", "").await;
    assert_eq!(site.home.get("Secret", "offramp-tls").await, replaced);
    assert_ne!(site.published_authority().await, authority);

    site.assert_helm_uninstall_leaves_no_hook().await;
}

/// Fails unless `authority` has signed it.
async fn served_certificate(pod: &Value, authority: &str) -> CertificateDer<'static> {
    let mut roots = RootCertStore::empty();
    let authority = CertificateDer::from_pem_slice(authority.as_bytes()).unwrap();
    roots.add(authority).unwrap();
    #[allow(deprecated, reason = "ring is the provider that kube and tonic use")]
    let config = ClientConfig::builder()
        .with_root_certificates(roots)
        .with_no_client_auth();

    let address = pod["status"]["podIP"].as_str().unwrap();
    let connection = tokio::net::TcpStream::connect((address, 7400))
        .await
        .unwrap();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let session = connector
        .connect("localhost".try_into().unwrap(), connection)
        .await
        .unwrap();
    session.get_ref().1.peer_certificates().unwrap()[0]
        .clone()
        .into_owned()
}
