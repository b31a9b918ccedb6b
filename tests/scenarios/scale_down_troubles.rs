//! Scale-downs that meet harm, a failing read, another set's victims, or a caller with no right.
//!
//! A "harm" is what a plan would cost a workload, such as a pod that fits on no remaining Node. A plan is "blind" if
//! the workload cluster could not be read, so that it knows of no harm.

use std::fs;
use std::future::poll_fn;

use axum::body::{Body, Bytes};
use futures::{StreamExt, stream};
use offramp::client::{ScalePlannerClient, Token};
use offramp::scale_planner::v1::{PlanScaleDownRequest, ScaleDown, Snapshot};
use offramp_tests::api::merged;
use offramp_tests::api_link::Trouble;
use tonic::client::GrpcService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Status};

use crate::support::*;

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

async fn healthy_pool(scene: &Scene, pool: &str, count: usize) -> Vec<String> {
    scene
        .create_pool("MachineSet", pool, count as u32, json!({}))
        .await;
    let machines = scene.pool_machines(pool, count).await;
    for machine in &machines {
        scene
            .management
            .until("Machine", machine, "is healthy", |it| {
                condition(it, "NodeHealthy")["status"] == "True"
            })
            .await;
    }
    machines
}

async fn replicas(scene: &Scene, pool: &str) -> Value {
    scene.management.get("MachineSet", pool).await["spec"]["replicas"].take()
}

#[tokio::test]
async fn a_failing_read_is_repeated_and_a_blind_plan_is_a_warning() {
    let scene = Scene::managed("blind").await;
    let link = scene.workload_link().await;
    let machines = healthy_pool(&scene, "pool", 3).await;
    scene
        .pod(
            "precious",
            &scene.node(&machines[0]),
            annotated(SAFE_TO_EVICT, "false"),
        )
        .await;

    // The Kubernetes client retries a 429 by itself, but gives up within two seconds. This outage lasts six, so the
    // planner has to repeat the read.
    link.trouble(
        "kubectl-offramp",
        Trouble::Refuse {
            one_in: 1,
            code: 429,
        },
    );
    let mend_later = async {
        tokio::time::sleep(seconds(6)).await;
        link.mend();
    };
    let (answer, ()) = tokio::join!(
        scene.on_management("scale-down ms/pool --to 2 --dry-run -o json"),
        mend_later
    );
    let plan = answer.exits(0).json()["plan"].take();
    assert_eq!(plan["victims"][0]["machine"], machines[1]);
    assert_eq!(plan["blind"], false);

    link.trouble(
        "kubectl-offramp",
        Trouble::Refuse {
            one_in: 1,
            code: 403,
        },
    );
    scene
        .on_management("scale-down ms/pool --by 1 --fail-on-harm")
        .await
        .exits(3)
        .says("warning: the workload cluster could not be read");
    assert_eq!(replicas(&scene, "pool").await, 3);

    link.trouble(
        "offramp-scale-planner",
        Trouble::Refuse {
            one_in: 1,
            code: 403,
        },
    );
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["scale-planner", "orchestrator"]).await;
    scene
        .management
        .annotate("MachineSet", "pool", marks::SCALE_DOWN_TO, "2")
        .await;
    let event = scene.event("ScaledDown").await;
    assert_eq!(event["type"], "Warning");
    assert!(
        event["message"].as_str().unwrap().contains("planned blind"),
        "{event}"
    );
}

#[tokio::test]
async fn another_sets_victim_is_no_room() {
    let scene = Scene::unmanaged("two-sets").await;
    let (left, right) = tokio::join!(
        healthy_pool(&scene, "left", 1),
        healthy_pool(&scene, "right", 2)
    );
    let has_gpu = labelled("gpu", "yes");
    scene
        .workload
        .patch("Node", &scene.node(&left[0]), has_gpu.clone())
        .await;
    scene
        .deploy(
            "model",
            1,
            merged(
                requesting_cores(1),
                &json!({"spec": {"nodeSelector": {"gpu": "yes"}}}),
            ),
        )
        .await;
    scene
        .workload
        .patch("Node", &scene.node(&right[0]), has_gpu)
        .await;

    scene
        .on_management("scale-down ms/left --to 0 --mark-only")
        .await
        .exits(0);
    let answer = scene
        .on_management("scale-down ms/right --to 1 --dry-run -o json")
        .await
        .exits(0)
        .json();
    assert_eq!(answer["plan"]["victims"][0]["machine"], right[1]);

    scene
        .on_management("scale-down ms/right --by 3")
        .await
        .exits(2)
        .says("cannot go down by 3");
    for flags in ["--dry-run", ""] {
        let refused = scene
            .on_management(&format!(
                "scale-down ms/right --by 2 --fail-on-harm {flags}"
            ))
            .await;
        refused
            .exits(3)
            .says("Stranded")
            .says("Nothing was changed");
    }
    assert_eq!(replicas(&scene, "right").await, 2);
    assert!(!has_annotation(&scene, &right[0], capi::DELETE_MACHINE).await);
    scene
        .on_management("scale-down ms/right --by 1 --fail-on-harm")
        .await
        .exits(0)
        .says("now has a count of 1");
    scene.management.gone("Machine", &right[1]).await;
}

#[tokio::test]
async fn a_request_by_annotation_outlasts_offramps_own_missing_right() {
    let scene = Scene::managed("own-right").await;
    healthy_pool(&scene, "pool", 2).await;
    let mut offramp = scene.install(json!({})).await;
    let bindings = scene.management.list("RoleBinding", "").await;
    let binding = bindings
        .iter()
        .find(|it| name(it).ends_with("scale-planner"))
        .unwrap();
    scene
        .management
        .patch("RoleBinding", name(binding), json!({"subjects": []}))
        .await;
    offramp.start(&["scale-planner", "orchestrator"]).await;

    scene
        .management
        .annotate("MachineSet", "pool", marks::SCALE_DOWN_TO, "1")
        .await;
    assert_eq!(scene.event("ScaleDownPostponed").await["type"], "Warning");
    scene
        .management
        .patch(
            "RoleBinding",
            name(binding),
            json!({"subjects": binding["subjects"]}),
        )
        .await;
    scene.event("ScaledDown").await;
    assert_eq!(replicas(&scene, "pool").await, 1);
    assert_eq!(scene.events("ScaleDownPostponed").await.len(), 1);
}

/// Sends the start of a message of 60 MiB, and never the rest.
async fn begin_a_large_request(scene: &Scene, url: String, token: Option<&str>) -> Status {
    let authority = Certificate::from_pem(fs::read(scene.folder.join("ca.crt")).unwrap());
    let endpoint = Channel::from_shared(url)
        .unwrap()
        .tls_config(ClientTlsConfig::new().ca_certificate(authority));
    let mut channel = endpoint.unwrap().connect().await.unwrap();
    let request = PlanScaleDownRequest {
        scale_down: Some(ScaleDown {
            cluster: Some(scene.cluster()),
            ..Default::default()
        }),
        snapshot: Some(Snapshot {
            pods: vec![b' '; 8192],
            ..Default::default()
        }),
    };
    // A gRPC frame: one byte for "not compressed", four for the length that is claimed, and then the message.
    let start = [
        &[0],
        &(60_u32 << 20).to_be_bytes()[..],
        &prost::Message::encode_to_vec(&request),
    ]
    .concat();
    let body = stream::iter([Ok::<_, Status>(Bytes::from(start))]).chain(stream::pending());
    let mut call =
        http::Request::post("/offramp.scale_planner.v1.ScalePlannerService/PlanScaleDown")
            .header("content-type", "application/grpc");
    if let Some(token) = token {
        call = call.header("authorization", format!("Bearer {token}"));
    }
    poll_fn(|context| channel.poll_ready(context))
        .await
        .unwrap();
    let response = channel.call(
        call.body(tonic::body::Body::new(Body::from_stream(body)))
            .unwrap(),
    );
    let response = tokio::time::timeout(seconds(60), response)
        .await
        .expect("it waits for the whole body");
    Status::from_header_map(response.unwrap().headers()).unwrap()
}

#[tokio::test]
async fn a_large_request_is_refused_before_its_body_is_held() {
    let scene = Scene::unmanaged("large-request").await;
    let mut offramp = scene.install(json!({})).await;
    offramp.start(&["scale-planner"]).await;
    let stranger = caller(&scene, "stranger", &[]).await;
    let looker = caller(&scene, "looker", &["scale-planner-look"]).await;
    let begin = |token| begin_a_large_request(&scene, offramp.url("scale-planner"), token);
    assert_eq!(begin(None).await.code(), Code::Unauthenticated);
    assert_eq!(begin(Some(&stranger)).await.code(), Code::PermissionDenied);
    // Two such requests fit, and wait for the rest of their bodies. The first answer is the third one's.
    let (first, ..) =
        futures::future::select_all([(); 3].map(|()| Box::pin(begin(Some(&looker))))).await;
    assert_eq!(first.code(), Code::ResourceExhausted);

    let plan_with = async |token: Option<&String>, pods: usize| {
        let client = ScalePlannerClient::new(
            offramp.connect_as("scale-planner", token.cloned().map(Token::Value)),
        );
        let request = PlanScaleDownRequest {
            scale_down: Some(ScaleDown {
                cluster: Some(scene.cluster()),
                replicas: Some(0),
                ..Default::default()
            }),
            snapshot: Some(Snapshot {
                pods: format!(r#"{{"items":[{}]}}"#, vec!["{}"; pods].join(",")).into_bytes(),
                ..Default::default()
            }),
        };
        client.plan_scale_down(request, seconds(60)).await
    };
    assert!(plan_with(Some(&looker), 30_000).await.is_ok());
    assert!(
        plan_with(Some(&looker), 350_000)
            .await
            .unwrap_err()
            .message
            .contains("250000 objects")
    );
    assert_eq!(
        plan_with(None, 5_000_000).await.unwrap_err().code,
        Code::Unauthenticated
    );
}
