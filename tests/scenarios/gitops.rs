//! The chart in the hands of a tool that only renders it, and the certificates that it makes in the cluster.

use k8s_openapi::ByteString;
use offramp_tests::api::{documents, items};
use offramp_tests::tools;

use crate::support::*;

async fn render(values: Value) -> process::Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values.to_string()).unwrap();
    let mut helm = process::command(tools::tool("helm"));
    helm.args(["template", "offramp"])
        .arg(tools::repository().join("deploy/chart"))
        .arg("--values")
        .arg(file.path());
    process::run(helm).await
}

async fn objects(values: Value) -> Vec<Value> {
    documents(&render(values).await.exits(0).stdout)
}

fn pod_templates(objects: &[Value]) -> Vec<&Value> {
    let places = ["/spec/template", "/spec/jobTemplate/spec/template"];
    let templates = objects
        .iter()
        .flat_map(|object| places.map(|place| object.pointer(place)));
    templates.flatten().collect()
}

fn component(template: &Value) -> &str {
    let label = &template["metadata"]["labels"]["app.kubernetes.io/component"];
    label.as_str().unwrap()
}

async fn published_authority(scene: &Scene) -> Value {
    scene.management.get("ConfigMap", "offramp-ca").await["data"]["ca.crt"].clone()
}

async fn secret_data(scene: &Scene, name: &str) -> Value {
    scene.management.get("Secret", name).await["data"].clone()
}

fn decoded(entry: &Value) -> String {
    let bytes: ByteString = serde_json::from_value(entry.clone()).unwrap();
    String::from_utf8(bytes.0).unwrap()
}

/// The entries of a Secret whose authority is not offramp's.
fn foreign_secret(namespace: &str) -> Value {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(rcgen::DnType::CommonName, "company");
    let authority =
        rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap())
            .unwrap();
    let names = ["drain", "node-deletion", "scale-planner"]
        .map(|it| format!("offramp-{it}.{namespace}.svc"));
    let key = rcgen::KeyPair::generate().unwrap();
    let served = rcgen::CertificateParams::new(names)
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    json!({"stringData": {
        "ca.crt": authority.pem(), "ca.key": authority.key().serialize_pem(),
        "tls.crt": served.pem(), "tls.key": key.serialize_pem(),
    }})
}

#[tokio::test]
async fn applying_the_rendered_chart_releases_nothing() {
    let releases = |template: &Value| template["spec"]["containers"][0]["args"][0] == "release";
    let plain = objects(json!({})).await;
    assert!(!pod_templates(&plain).into_iter().any(releases));
    assert!(!json!(plain).to_string().contains("helm.sh/hook"));

    let leaving = objects(json!({"released": true})).await;
    assert!(pod_templates(&leaving).into_iter().any(releases));
}

#[tokio::test]
async fn the_chart_renders_the_same_every_time_and_holds_no_key() {
    let first = render(json!({})).await.exits(0).stdout;
    assert_eq!(first, render(json!({})).await.stdout);
    assert!(documents(&first).iter().all(|it| it["kind"] != "Secret"));
    assert!(!first.contains("PRIVATE KEY"));
}

#[tokio::test]
async fn the_fall_back_is_scheduled_unless_a_value_says_never() {
    let cases = [
        (json!({}), Some("--after=10m")),
        (
            json!({"leaderlessFallbackAfter": null}),
            Some("--after=10m"),
        ),
        (json!({"leaderlessFallbackAfter": "1h"}), Some("--after=1h")),
        (json!({"leaderlessFallbackAfter": 0}), None),
        (json!({"fallbackAfter": "0s"}), None),
    ];
    for (values, expected) in cases {
        let all = objects(orchestrator(values)).await;
        let template = pod_templates(&all)
            .into_iter()
            .find(|it| component(it) == "fall-back");
        assert_eq!(
            template.and_then(|it| it["spec"]["containers"][0]["args"][2].as_str()),
            expected
        );
    }
}

#[tokio::test]
async fn a_shard_that_the_fall_back_would_not_know_is_refused() {
    let cases = [
        json!({"extraArgs": ["--cluster-selector=shard=a"]}),
        json!({"extraArgs": ["--namespaces", "a,b"]}),
        json!({"env": [{"name": "OFFRAMP_CLUSTER_SELECTOR", "value": "shard=a"}]}),
        json!({"env": [{"name": "OFFRAMP_NAMESPACES", "value": "a"}]}),
    ];
    for values in cases {
        let refusal = render(orchestrator(values)).await.exits(1);
        refusal.says("the values clusterSelector and namespaces");
    }
}

#[tokio::test]
async fn a_job_that_changes_gets_another_name() {
    let job_name = async |tag: &str| {
        let all = objects(json!({"image": {"tag": tag}})).await;
        name(all.iter().find(|it| it["kind"] == "Job").unwrap()).to_owned()
    };
    assert_ne!(job_name("one").await, job_name("two").await);
}

#[tokio::test]
async fn every_pod_may_run_on_the_control_plane_and_no_budget_holds_it() {
    let tolerates = |template: &Value, key: &str| {
        let tolerations = items(&template["spec"]["tolerations"]);
        tolerations.iter().any(|it| it["key"] == key)
    };
    let control_plane = "node-role.kubernetes.io/control-plane";
    let budgets = |all: &[Value]| {
        let is_budget = |it: &&Value| it["kind"] == "PodDisruptionBudget";
        all.iter().filter(is_budget).count()
    };

    let usual = objects(json!({"tolerations": [{"key": "own", "operator": "Exists"}]})).await;
    for template in pod_templates(&usual) {
        assert!(tolerates(template, control_plane) && tolerates(template, "own"));
    }
    assert_eq!(budgets(&usual), 0);

    let other = objects(json!({"avoidControlPlane": true, "disruptionBudgets": true})).await;
    for template in pod_templates(&other) {
        assert!(!tolerates(template, control_plane));
    }
    assert_eq!(budgets(&other), 5);
}

#[tokio::test]
async fn the_usual_pod_values_reach_every_pod_and_a_programs_own_win() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let volume = json!({"name": "proxy", "configMap": {"name": "proxy"}});
    let mount = json!({"name": "proxy", "mountPath": "/proxy"});
    let all = objects(json!({
        "released": true, "image": {"digest": digest}, "affinity": affinity,
        "podAnnotations": {"note": "all"}, "podLabels": {"team": "all", "app.kubernetes.io/name": "other"},
        "extraVolumes": [volume], "extraVolumeMounts": [mount],
        "drain": {"podLabels": {"team": "drain"}, "podAnnotations": {"note": "drain"}},
    }))
    .await;

    let templates = pod_templates(&all);
    assert_eq!(templates.len(), 9);
    for template in templates {
        let (metadata, pod) = (&template["metadata"], &template["spec"]);
        let expected = if component(template) == "drain" {
            "drain"
        } else {
            "all"
        };
        assert_eq!(metadata["labels"]["team"], expected);
        assert_eq!(metadata["annotations"]["note"], expected);
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "offramp");
        assert_eq!(pod["affinity"], affinity);
        assert!(items(&pod["volumes"]).contains(&volume));
        let container = &pod["containers"][0];
        assert!(items(&container["volumeMounts"]).contains(&mount));
        assert!(
            container["image"]
                .as_str()
                .unwrap()
                .ends_with(&format!("@{digest}"))
        );
    }
    let bad_digest = render(json!({"image": {"digest": "latest"}})).await;
    bad_digest.exits(1).says("digest");
}

#[tokio::test]
async fn the_job_keeps_its_authority_and_a_renewed_certificate_serves_old_callers() {
    let scene = Scene::unmanaged("certificates").await;
    let mut offramp = scene.install(json!({})).await;
    let first = secret_data(&scene, "offramp-tls").await;
    let authority = decoded(&first["ca.crt"]);
    assert_eq!(published_authority(&scene).await, authority);

    scene.management.delete("ConfigMap", "offramp-ca").await;
    offramp
        .run_job("certificates")
        .await
        .exits(0)
        .says("is unchanged");
    assert_eq!(secret_data(&scene, "offramp-tls").await, first);
    assert_eq!(published_authority(&scene).await, authority);

    scene
        .on_management("certificates --renew")
        .await
        .exits(1)
        .says("-n offramp-system");
    scene
        .on_management("certificates -n certificates --renew")
        .await
        .exits(0);
    let renewed = secret_data(&scene, "offramp-tls").await;
    assert_ne!(renewed["tls.key"], first["tls.key"]);
    assert_eq!(renewed["ca.crt"], first["ca.crt"]);
    scene.mount_secret("offramp-tls").await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("worker").await;
    let through_the_service = format!(
        "drain {node} --cluster prod --dry-run --service {} --ca-file {1}/ca.crt --token-file {1}/token",
        offramp.url("drain"),
        scene.folder.display()
    );
    scene.on_management(&through_the_service).await.exits(0);
}

#[tokio::test]
async fn the_authority_of_somebody_elses_secret_is_published_and_the_secret_left_alone() {
    let modes = [
        ("own-secret", "mine", json!({"existingSecret": "mine"})),
        (
            "cert-manager",
            "offramp-tls",
            json!({"certManager": {"enabled": true}}),
        ),
    ];
    for (mode, secret, tls) in modes {
        let scene = Scene::empty(Lab::shared(), mode).await;
        let [first, second] = [mode; 2].map(foreign_secret);
        scene
            .management
            .create("Secret", secret, first.clone())
            .await;
        let offramp = scene.install(json!({"tls": tls})).await;
        assert_eq!(
            published_authority(&scene).await,
            first["stringData"]["ca.crt"]
        );

        scene
            .management
            .patch("Secret", secret, second.clone())
            .await;
        offramp.run_job("certificates").await.exits(0);
        let authority = &second["stringData"]["ca.crt"];
        assert_eq!(&published_authority(&scene).await, authority);

        for (unusable, cause) in [
            (&json!(""), "has no ca.crt"),
            (&second["stringData"]["ca.key"], "holds a private key"),
            (&json!("changeme"), "ca.crt is not a PEM certificate"),
            (&first["stringData"]["ca.crt"], "does not verify"),
        ] {
            scene
                .management
                .patch(
                    "Secret",
                    secret,
                    json!({"stringData": {"ca.crt": unusable}}),
                )
                .await;
            offramp.run_job("certificates").await.exits(1).says(cause);
            assert_eq!(&published_authority(&scene).await, authority);
        }
    }
}

#[tokio::test]
async fn a_renewal_that_would_not_verify_is_not_written() {
    let scene = Scene::empty(Lab::shared(), "own-authority").await;
    scene
        .management
        .create("Secret", "offramp-tls", foreign_secret("own-authority"))
        .await;
    let before = secret_data(&scene, "offramp-tls").await;
    let renew = "certificates -n own-authority --renew";
    scene
        .on_management(renew)
        .await
        .exits(1)
        .says("does not verify");
    assert_eq!(secret_data(&scene, "offramp-tls").await, before);

    scene
        .management
        .patch("Secret", "offramp-tls", json!({"data": {"ca.key": null}}))
        .await;
    scene
        .on_management(renew)
        .await
        .exits(1)
        .says("has no ca.key");
    assert_eq!(
        secret_data(&scene, "offramp-tls").await["tls.crt"],
        before["tls.crt"]
    );
}

#[tokio::test]
async fn every_pod_can_leave_its_ids_to_the_platform() {
    let unset = json!({"runAsUser": null, "runAsGroup": null, "fsGroup": null, "fsGroupChangePolicy": "OnRootMismatch"});
    let restricted = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    for (given, added) in [
        (
            json!({}),
            json!({"runAsUser": 65532, "runAsGroup": 65532, "fsGroup": 65532}),
        ),
        (unset, json!({"fsGroupChangePolicy": "OnRootMismatch"})),
    ] {
        let objects =
            objects(json!({"podSecurityContext": given, "alwaysRenderUninstallHook": true})).await;
        let templates = pod_templates(&objects);
        assert!(templates.len() >= 9);
        for template in templates {
            let expected = offramp_tests::api::merged(restricted.clone(), &added);
            assert_eq!(
                template["spec"]["securityContext"],
                expected,
                "{}",
                component(template)
            );
        }
    }
}
