//! Unusual kubeconfigs, each judged by the real kubectl.

use std::fs;

use k8s_openapi::ByteString;
use offramp_tests::api::merged;
use offramp_tests::control_plane::ADMIN_TOKEN;
use offramp_tests::process::Output;
use offramp_tests::relay::Relay;

use crate::support::*;

/// Reads the Node with kubectl and with the plugin, through a kubeconfig with these changes to its cluster and this user.
async fn read_with_both(
    scene: &Scene,
    cluster: Value,
    user: Value,
    environment: &[(&str, &str)],
) -> (Output, Output) {
    let mut config: Value =
        serde_json::from_str(&fs::read_to_string(scene.folder.join("workload")).unwrap()).unwrap();
    config["clusters"][0]["cluster"] = merged(config["clusters"][0]["cluster"].take(), &cluster);
    config["users"][0]["user"] = user;
    fs::write(scene.folder.join("odd"), config.to_string()).unwrap();
    let node = scene.node("old");
    let mut kubectl = scene.tool("kubectl", "odd", &format!("get node {node}"));
    let mut plugin = scene.cli("odd", &format!("drain {node} --dry-run"));
    kubectl.envs(environment.iter().copied());
    plugin.envs(environment.iter().copied());
    tokio::join!(process::run(kubectl), process::run(plugin))
}

#[tokio::test]
async fn what_kubectl_takes_is_taken() {
    let scene = Scene::unmanaged("odd-configs").await;
    scene.machine("old").await;
    fs::write(scene.folder.join("token"), format!("{ADMIN_TOKEN}\n")).unwrap();
    let mut wrapped = json!(ByteString(scene.lab.workload.certificate().into()))
        .as_str()
        .unwrap()
        .to_owned();
    wrapped.insert(76, '\n');
    let unused = Relay::to(scene.link.port).await;
    let proxy = format!("http://127.0.0.1:{}", unused.port);
    let admin = || json!({"token": ADMIN_TOKEN});

    let cases: [(&str, Value, Value, &[_]); 7] = [
        (
            "a final comma in NO_PROXY",
            json!({}),
            admin(),
            &[("HTTPS_PROXY", &*proxy), ("NO_PROXY", "127.0.0.1,")],
        ),
        (
            "a proxy, and a server on loopback",
            json!({}),
            admin(),
            &[("HTTPS_PROXY", &*proxy)],
        ),
        (
            "a token file that ends in a newline",
            json!({}),
            json!({"tokenFile": "token"}),
            &[],
        ),
        (
            "a stale token beside a token file",
            json!({}),
            json!({"token": "stale", "tokenFile": "token"}),
            &[],
        ),
        (
            "empty values beside a token",
            json!({}),
            json!({
                "token": ADMIN_TOKEN, "tokenFile": "", "client-certificate": "", "client-key": "",
                "username": "", "password": "",
            }),
            &[],
        ),
        (
            "wrapped base64",
            json!({"certificate-authority-data": wrapped}),
            admin(),
            &[],
        ),
        (
            "an empty tls-server-name",
            json!({"tls-server-name": ""}),
            admin(),
            &[],
        ),
    ];
    for (case, cluster, user, environment) in cases {
        let (kubectl, plugin) = read_with_both(&scene, cluster, user, environment).await;
        assert_eq!(
            (kubectl.code, plugin.code),
            (0, 0),
            "{case}: {} {}",
            kubectl.stderr,
            plugin.stderr
        );
    }
    assert!(unused.connections().is_empty());
}

#[tokio::test]
async fn credentials_that_cannot_be_used_are_refused_with_their_cause() {
    let scene = Scene::unmanaged("odd-keys").await;
    scene.machine("old").await;
    let identity = async |name: &str, curve: &str| {
        let (key, certificate) = (format!("{name}.key"), format!("{name}.crt"));
        let line = format!(
            "openssl req -x509v1 -config /dev/null -subj /CN=odd -newkey ec -pkeyopt ec_paramgen_curve:{curve} \
             -nodes -keyout {key} -out {certificate}"
        );
        scene.shell("workload", &line).await.exits(0);
        json!({"client-certificate": certificate, "client-key": key})
    };
    for (user, cause) in [
        (
            identity("large", "P-521").await,
            "client key that offramp cannot use, such as P-521",
        ),
        (identity("old", "P-256").await, "not X.509 version 3"),
        (
            json!({"token": format!("{ADMIN_TOKEN}\n")}),
            "token with a line break",
        ),
    ] {
        let (_, plugin) = read_with_both(&scene, json!({}), user, &[]).await;
        assert!(!plugin.exits(1).says(cause).stderr.contains(ADMIN_TOKEN));
    }
}
