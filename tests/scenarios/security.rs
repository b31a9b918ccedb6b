//! Who may call, over what, and what each program may read.

use std::fs;

use offramp::client::{DrainClient, NodeDeletionClient, Token};
use offramp::drain::v1::{
    DrainOptions, DrainRequest, DrainStage, InstanceProof, PreviewDrainRequest,
};
use offramp::node_deletion::v1::DeleteNodeRequest;
use offramp_tests::{control_plane, install::Offramp, token};
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn every_caller_without_the_exact_right_is_refused_and_changes_nothing() {
    let scene = Scene::managed("callers").await;
    let mut offramp = scene.install(json!({"logFilter": "trace"})).await;
    offramp.start(&["drain", "node-deletion"]).await;
    let node = scene.machine("old").await;
    let looker = caller(&scene, "looker", &["drain-look"]).await;
    let actor = caller(&scene, "actor", &["drain-act", "node-deletion-act"]).await;
    let deleter = caller(&scene, "deleter", &["node-deletion-act"]).await;
    let revoked = caller(&scene, "revoked", &["drain-act"]).await;
    scene.management.delete("ServiceAccount", "revoked").await;
    scene
        .user(
            "management",
            "neighbour",
            json!([{
                "apiGroups": ["offramp.dev"],
                "resources": ["drain"],
                "resourceNames": ["staging"],
                "verbs": ["*"],
            }]),
        )
        .await;
    let neighbour = token(&scene.management, "neighbour", &["offramp"]).await;
    let wrong_audience = token(&scene.management, "actor", &[]).await;
    let account = scene.management.get("ServiceAccount", "actor").await;
    let [expired, unexpired] = [-3600, 3600].map(|expires_in| {
        scene
            .lab
            .management
            .sign_token(&account, "offramp", expires_in)
    });

    let plain = drain_request(&scene, &node);
    let with = |options| DrainRequest {
        options: Some(options),
        ..plain.clone()
    };
    let mut own_cluster = plain.clone();
    own_cluster.target.as_mut().unwrap().cluster = None;
    let cases = [
        (None, plain.clone(), Code::Unauthenticated),
        (Some(&wrong_audience), plain.clone(), Code::Unauthenticated),
        (
            Some(&control_plane::ADMIN_TOKEN.to_owned()),
            plain.clone(),
            Code::Unauthenticated,
        ),
        (Some(&expired), plain.clone(), Code::Unauthenticated),
        (Some(&revoked), plain.clone(), Code::Unauthenticated),
        (Some(&neighbour), plain.clone(), Code::PermissionDenied),
        (Some(&deleter), plain.clone(), Code::PermissionDenied),
        (Some(&looker), plain.clone(), Code::PermissionDenied),
        (
            Some(&actor),
            with(DrainOptions {
                override_pdbs_after: Some(seconds(1).into()),
                ..Default::default()
            }),
            Code::PermissionDenied,
        ),
        (
            Some(&actor),
            with(DrainOptions {
                grace_period_seconds: Some(0),
                ..Default::default()
            }),
            Code::PermissionDenied,
        ),
        (
            Some(&actor),
            DrainRequest {
                fence: Some(InstanceProof::default()),
                ..plain.clone()
            },
            Code::PermissionDenied,
        ),
        (Some(&actor), own_cluster, Code::PermissionDenied),
    ];
    let drain = |token: Option<&String>| {
        DrainClient::new(offramp.connect_as("drain", token.cloned().map(Token::Value)))
    };
    for (index, (token, request, code)) in cases.into_iter().enumerate() {
        assert_eq!(
            drain(token)
                .drain(request, seconds(20))
                .await
                .unwrap_err()
                .code,
            code,
            "case {index}"
        );
    }
    let free = DeleteNodeRequest {
        cluster: Some(scene.cluster()),
        node: node.clone(),
        provider_id: format!("lab://{node}"),
        instance_gone: true,
        ..Default::default()
    };
    let deleting =
        NodeDeletionClient::new(offramp.connect_as("node-deletion", Some(Token::Value(deleter))));
    assert_eq!(
        deleting
            .delete_node(free, seconds(20))
            .await
            .unwrap_err()
            .code,
        Code::PermissionDenied
    );
    drain(Some(&looker))
        .preview_drain(
            PreviewDrainRequest {
                target: plain.target.clone(),
                ..Default::default()
            },
            seconds(20),
        )
        .await
        .unwrap();
    assert_offramp_changed_nothing(&scene);

    assert_eq!(
        drain(Some(&unexpired))
            .drain(plain, seconds(20))
            .await
            .unwrap()
            .stage(),
        DrainStage::Drained
    );
    let secured = format!(
        "--service {} --ca-file {}/ca.crt --service-account callers/actor",
        offramp.url("drain"),
        scene.folder.display()
    );
    scene
        .on_management(&format!("drain {node} --cluster prod {secured}"))
        .await
        .exits(0)
        .says("drained");

    let log = offramp.process("drain").log();
    assert!(log.lines().any(|line| line.contains("acting for a caller")
        && line.contains("system:serviceaccount:callers:actor")));
    // Every ServiceAccount token starts like this.
    assert!(!log.contains("eyJhbGci") && !log.contains("secret-token"));
}

#[tokio::test]
async fn the_orchestrator_cannot_read_secrets_and_services_cannot_list_them() {
    let scene = Scene::managed("least-rights").await;
    let _offramp = scene.install(json!({})).await;
    let can = async |account: &str, question: &str| {
        process::run(scene.tool(
            "kubectl",
            &format!("offramp-{account}"),
            &format!("auth can-i {question}"),
        ))
        .await
        .code
            == 0
    };
    assert!(can("drain", "get secrets").await);
    for (account, question) in [
        ("orchestrator", "get secrets"),
        ("drain", "list secrets"),
        ("drain", "get secrets -n default"),
        ("drain", "patch nodes"),
        ("fall-back", "list secrets"),
        ("fall-back", "patch clusters.cluster.x-k8s.io"),
        ("fall-back", "patch leases/offramp-orchestrator"),
    ] {
        assert!(!can(account, question).await, "{account} can {question}");
    }
}

#[tokio::test]
async fn a_renewed_certificate_is_served_without_a_restart() {
    let scene = Scene::managed("renewal").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let reaches = async || {
        let answer = DrainClient::new(offramp.connect("drain"))
            .drain(drain_request(&scene, "absent"), seconds(3))
            .await;
        // On a busy machine the call's time is up before the Node is read, and it answers with its progress.
        answer
            .err()
            .is_none_or(|failure| failure.code == Code::NotFound)
    };
    eventually("the first certificate works", reaches).await;

    let renewed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(scene.folder.join("ca.crt"), renewed.cert.pem()).unwrap();
    assert!(
        !reaches().await,
        "a certificate from another authority must be refused"
    );
    fs::write(scene.folder.join("tls.crt"), renewed.cert.pem()).unwrap();
    fs::write(
        scene.folder.join("tls.key"),
        renewed.signing_key.serialize_pem(),
    )
    .unwrap();
    eventually("the second certificate works", reaches).await;
}

/// The flags with which the plugin calls the drain service as a new ServiceAccount.
async fn as_new_caller(scene: &Scene, offramp: &Offramp, roles: &[&str]) -> String {
    caller(scene, "actor", roles).await;
    let (url, folder) = (offramp.url("drain"), scene.folder.display());
    format!(
        "--cluster prod --service {url} --ca-file {folder}/ca.crt --service-account {}/actor",
        scene.name
    )
}

#[tokio::test]
async fn a_drain_through_the_service_outlasts_its_first_token() {
    let scene = Scene::managed("token-life").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let held = blocked_machine(&scene, json!({})).await;
    let next = scene.machine("next").await;
    let flags = as_new_caller(&scene, &offramp, &["drain-look", "drain-act"]).await;
    let command = scene.cli("management", &format!("drain {held} {next} {flags}"));
    let mut drain = process::Process::start(command, scene.folder.join("drain.log"));
    eventually("the first Node blocks", async || {
        drain.log().contains("blocked: ")
    })
    .await;

    // No token lasts under ten minutes, but replacing its account ends one just as well.
    let old_token = token(&scene.management, "actor", &["offramp"]).await;
    let old_caller = DrainClient::new(offramp.connect_as("drain", Some(Token::Value(old_token))));
    let is_refused = async || {
        let answer = old_caller
            .preview_drain(PreviewDrainRequest::default(), seconds(5))
            .await;
        answer.is_err_and(|failure| failure.code == Code::Unauthenticated)
    };
    // Its review is now cached for at least as long as that of the plugin's token.
    assert!(!is_refused().await);
    scene.management.delete("ServiceAccount", "actor").await;
    scene
        .management
        .create("ServiceAccount", "actor", json!({}))
        .await;
    eventually("the old account's tokens are refused", is_refused).await;

    scene.workload.delete("PodDisruptionBudget", "held").await;
    assert!(drain.exited().await.success(), "{}", drain.log());
}

#[tokio::test]
async fn nodes_are_selected_through_the_service_by_a_user_who_may_read_no_secret() {
    let scene = Scene::managed("select-remote").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["drain"]).await;
    let node = scene.machine("old").await;
    let flags = as_new_caller(&scene, &offramp, &["drain-act"]).await;
    let rules =
        json!([{"apiGroups": [""], "resources": ["serviceaccounts/token"], "verbs": ["create"]}]);
    scene.user("management", "operator", rules).await;

    let output =
        process::run(scene.cli("operator", &format!("drain -l scene=select-remote {flags}"))).await;
    output.exits(0).says(&format!("node/{node} drained"));
}
