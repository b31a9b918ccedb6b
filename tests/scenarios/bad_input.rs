//! Bad input names its cause, and changes nothing.

use offramp::client::{DrainClient, NodeDeletionClient};
use offramp::drain::v1::DrainRequest;
use offramp::node_deletion::v1::DeleteNodeRequest;
use offramp_tests::tools;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn each_bad_request_gets_a_status_that_names_the_cause() {
    let scene = Scene::managed("bad-input").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain", "node-deletion"]).await;
    let node = scene.machine("old").await;
    scene.machine("other").await;
    let kubeconfigs = [
        ("garbled", "users: [{user: {token: garbled-secret-token"),
        (
            "plugin",
            "users: [{name: u, user: {exec: {command: 'false', apiVersion: v1}}}]",
        ),
    ];
    for (cluster, kubeconfig) in kubeconfigs {
        scene
            .add_cluster(cluster, scene.link.port, json!({"spec": {"paused": true}}))
            .await;
        scene
            .management
            .patch(
                "Secret",
                &format!("{cluster}-kubeconfig"),
                json!({"stringData": {"value": kubeconfig}}),
            )
            .await;
    }

    let cluster = |name: &str| json!({"target": {"cluster": {"name": name}}});
    let cases = [
        (
            json!({"target": {"node": "absent"}}),
            Code::NotFound,
            "Node absent does not exist",
        ),
        (
            json!({"target": {"node": ""}}),
            Code::InvalidArgument,
            "the Node's name is empty",
        ),
        (
            json!({"target": {"node": "a,spec.nodeName!=a"}}),
            Code::InvalidArgument,
            "is not a Kubernetes name",
        ),
        (
            json!({"target": {"providerId": "lab://other"}}),
            Code::FailedPrecondition,
            "has the providerID",
        ),
        (
            json!({"target": {"machine": {"name": "other"}}}),
            Code::FailedPrecondition,
            "is not the Node of Machine other",
        ),
        (
            json!({"target": {"machine": {"name": "old", "uid": "1"}}}),
            Code::NotFound,
            "no Machine old with the UID 1",
        ),
        (
            json!({"options": {"podSelector": "a in b"}}),
            Code::InvalidArgument,
            "the pod selector is invalid",
        ),
        (
            json!({"options": {"overridePdbsAfter": "-5s"}}),
            Code::InvalidArgument,
            "override_pdbs_after",
        ),
        (
            json!({"options": {"podSelector": "a".repeat(2 << 20)}}),
            Code::OutOfRange,
            "too large",
        ),
        (
            cluster("absent"),
            Code::NotFound,
            "Cluster bad-input/absent does not exist",
        ),
        (
            cluster(""),
            Code::InvalidArgument,
            "the Cluster's name is empty",
        ),
        (
            cluster("garbled"),
            Code::FailedPrecondition,
            "garbled-kubeconfig is not a kubeconfig",
        ),
        (
            cluster("plugin"),
            Code::FailedPrecondition,
            "names an exec plugin",
        ),
    ];
    let drain = DrainClient::new(offramp.connect("drain"));
    for (changes, code, words) in cases {
        let request: DrainRequest = serde_json::from_value(offramp_tests::api::merged(
            json!(drain_request(&scene, &node)),
            &changes,
        ))
        .unwrap();
        let failure = drain.drain(request, seconds(20)).await.unwrap_err();
        assert!(
            failure.code == code
                && failure.message.contains(words)
                && !failure.message.contains("secret-token"),
            "{words}: {failure:?}"
        );
    }

    let invalid = json!({"selector": {"matchExpressions": [{"key": "app", "operator": "In"}]}});
    scene
        .management
        .create(
            "MachineDrainRule",
            "broken",
            json!({
                "metadata": {"labels": {offramp_tests::UNVALIDATED: ""}},
                "spec": {"drain": {"behavior": "Skip"}, "pods": [invalid]},
            }),
        )
        .await;
    assert!(
        drain
            .drain(drain_request(&scene, &node), seconds(20))
            .await
            .unwrap_err()
            .message
            .contains("broken has an invalid selector")
    );
    let by_name_alone = DeleteNodeRequest {
        cluster: Some(scene.cluster()),
        node,
        ..Default::default()
    };
    let failure = NodeDeletionClient::new(offramp.connect("node-deletion"))
        .delete_node(by_name_alone, seconds(20))
        .await
        .unwrap_err();
    assert_eq!(failure.code, Code::InvalidArgument);
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn an_unset_shell_variable_widens_no_command() {
    let scene = Scene::managed("blank-values").await;
    let node = scene.machine("old").await;
    let cases = [
        ("release --all -n blank-values -l".to_owned(), "--selector"),
        ("release --all -l a=b -n".to_owned(), "--namespace"),
        ("release --cluster prod --as".to_owned(), "--as"),
        (
            format!("drain {node} --cluster prod --pod-selector"),
            "--pod-selector",
        ),
        (format!("drain {node} --cluster"), "--cluster"),
        (
            format!("delete-node {node} --cluster prod --provider-id"),
            "--provider-id",
        ),
        ("fall-back -n".to_owned(), "--namespace"),
        ("hold".to_owned(), "TARGET"),
    ];
    for (arguments, named) in cases {
        for blank in ["", " \t"] {
            let mut command = scene.cli("management", &arguments);
            command.arg(blank);
            process::run(command)
                .await
                .exits(2)
                .says(named)
                .says("is empty");
        }
    }
    assert!(
        scene.management.get("Cluster", CLUSTER).await["metadata"]["annotations"][marks::RELEASED]
            .is_null()
    );
    assert_offramp_changed_nothing(&scene);
}

#[tokio::test]
async fn the_orchestrator_says_so_where_its_crds_are_not_installed() {
    let scene = Scene::unmanaged("no-machines").await;
    let mut command = process::command(tools::program("offramp-orchestrator"));
    command
        .env("KUBECONFIG", scene.folder.join("workload"))
        .env("OFFRAMP_INSECURE", "TRUE");
    command.args([
        "--drain=http://127.0.0.1:1",
        "--node-deletion=http://127.0.0.1:1",
    ]);
    process::run(command)
        .await
        .exits(1)
        .says("install offramp's CRDs");
}

#[tokio::test]
async fn grpcurl_works_unaided_against_a_plain_kubernetes_cluster() {
    let scene = Scene::unmanaged("grpcurl").await;
    let node = scene.machine("old").await;
    let (port, admin) = (process::free_port(), process::free_port());
    let mut command = process::command(tools::program("offramp-drain"));
    command
        .env("KUBECONFIG", scene.folder.join("workload"))
        .env("OFFRAMP_LISTEN", format!("127.0.0.1:{port}"));
    command.args(["--insecure", &format!("--admin-listen=127.0.0.1:{admin}")]);
    let mut drain = process::Process::start(command, scene.folder.join("drain.log"));
    drain.listening(admin).await;

    let grpcurl = |before: &str, after: &str| {
        process::run(scene.tool(
            "grpcurl",
            "workload",
            &format!("-plaintext {before} 127.0.0.1:{port} {after}"),
        ))
    };
    grpcurl("", "list")
        .await
        .exits(0)
        .says("offramp.drain.v1.DrainService");
    grpcurl("", "grpc.health.v1.Health/Check")
        .await
        .exits(0)
        .says("SERVING");
    let request = format!("-d {}", json!({"target": {"node": node}}));
    grpcurl(&request, "offramp.drain.v1.DrainService/Drain")
        .await
        .exits(0)
        .says("DRAIN_STAGE_DRAINED");
    for path in ["/healthz", "/readyz"] {
        assert!(offramp_tests::api::http(admin, path, None).await.is_some());
    }
}
