//! `status` and `why` against a stand-in for a management API that has thousands of deleting Machines.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{HeaderMap, Method, StatusCode, Uri};
use k8s_openapi::ByteString;
use offramp_kinds::marks;
use offramp_tests::process::{self, Output};
use offramp_tests::tools;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// The objects that the API lists, by their resource's plural name. Half of the Machines have a record, and Cluster API
/// drains the others by itself.
fn fleet(count: usize) -> HashMap<&'static str, Vec<Value>> {
    let metadata = |name: &str| json!({"name": name, "namespace": "fleet", "uid": name});
    let mut machines = Vec::new();
    let mut records = Vec::new();
    for index in 0..count {
        let name = format!("machine-{index}");
        let mut machine = json!({
            "metadata": metadata(&name), "spec": {"clusterName": "prod"},
            "status": {
                "nodeRef": {"name": name},
                "conditions": [{"type": "Deleting", "status": "True", "reason": "DrainingNode"}],
            },
        });
        machine["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        if index % 2 == 0 {
            machine["metadata"]["annotations"] = json!({marks::HOOK: ""});
            let spec = json!({
                "namespace": "fleet", "cluster": "prod", "machine": name, "machineUID": name, "mode": "manage",
                "infrastructure": {"apiGroup": "", "kind": "", "name": ""},
            });
            records.push(
                json!({"metadata": metadata(&name), "spec": spec, "status": {"state": "Queued"}}),
            );
        }
        machines.push(machine);
    }
    let held = json!({"holderIdentity": "leader", "leaseDurationSeconds": 15, "renewTime": "2999-01-01T00:00:00.000000Z"});
    let lease = json!({"metadata": metadata(marks::LEASE), "spec": held});
    HashMap::from([
        ("machines", machines),
        ("machineremovals", records),
        ("clusters", vec![json!({"metadata": metadata("prod")})]),
        (
            "machinedeployments",
            vec![json!({"metadata": metadata("pool")})],
        ),
        ("clusterteardowns", Vec::new()),
        ("machinedrainrules", Vec::new()),
        ("leases", vec![lease]),
        ("deployments", Vec::new()),
    ])
}

/// The Cluster and its kubeconfig Secret, by name. With these, a command that inspects each Node gets as far as reading
/// that Node's Machine, so the request count would show it.
fn cluster_and_secret(server: &str) -> Value {
    let kubeconfig = json!({
        "current-context": "prod",
        "contexts": [{"name": "prod", "context": {"cluster": "prod", "user": "admin"}}],
        "clusters": [{"name": "prod", "cluster": {"server": server}}],
        "users": [{"name": "admin", "user": {"token": "none"}}],
    });
    json!({
        "prod": {"metadata": {"name": "prod", "namespace": "fleet"}},
        "prod-kubeconfig": {"data": {"value": ByteString(kubeconfig.to_string().into())}},
    })
}

/// Returns the command's output, and how many requests it made that were not for a further page.
async fn run(arguments: &str, machines: usize) -> (Output, usize) {
    let objects = Arc::new(fleet(machines));
    let requests = Arc::new(AtomicUsize::new(0));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let single_objects = Arc::new(cluster_and_secret(&server));
    let counter = requests.clone();
    let answer = async move |uri: Uri| {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<_, _> = query.collect();
        let number = |key: &str| query.get(key).map(|value| value.parse::<usize>().unwrap());
        if number("continue").is_none() {
            counter.fetch_add(1, Ordering::Relaxed);
        }
        let last = uri.path().rsplit('/').next().unwrap();
        if let Some(object) = single_objects
            .get(last)
            .filter(|_| uri.path().contains("/fleet/"))
        {
            return (StatusCode::OK, object.to_string());
        }
        let Some(all) = objects.get(last) else {
            let refusal =
                json!({"kind": "Status", "status": "Failure", "reason": "Forbidden", "code": 403});
            return (StatusCode::FORBIDDEN, refusal.to_string());
        };
        let start = number("continue").unwrap_or(0);
        let end = all.len().min(start + number("limit").unwrap_or(all.len()));
        let metadata = json!({"continue": (end < all.len()).then(|| end.to_string())});
        (
            StatusCode::OK,
            json!({"metadata": metadata, "items": all[start..end]}).to_string(),
        )
    };
    let output = run_against(listener, axum::Router::new().fallback(answer), arguments).await;
    (output.exits(0), requests.load(Ordering::Relaxed))
}

async fn run_against(listener: TcpListener, api: axum::Router, arguments: &str) -> Output {
    let mut command = process::command(tools::program("kubectl-offramp"));
    let server = format!("http://{}", listener.local_addr().unwrap());
    command
        .args(["--server", &server])
        .args(arguments.split_whitespace());
    let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, api).into_future()));
    process::run(command).await
}

#[tokio::test]
async fn why_reads_every_record_from_an_api_that_cannot_select_them() {
    let answer = async |uri: Uri| {
        let plural = uri.path().rsplit('/').next().unwrap();
        if plural == "machineremovals" && uri.query().unwrap_or("").contains("fieldSelector") {
            let refusal = json!({"kind": "Status", "status": "Failure", "code": 400, "message": "field label not supported"});
            return (StatusCode::BAD_REQUEST, refusal.to_string());
        }
        let items = fleet(2).remove(plural).unwrap_or_default();
        (
            StatusCode::OK,
            json!({"metadata": {}, "items": items}).to_string(),
        )
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let output = run_against(
        listener,
        axum::Router::new().fallback(answer),
        "why -o json",
    )
    .await;
    let answer = output.exits(0).json();
    let removals = answer["removals"].as_array().unwrap();
    assert!(
        removals.iter().any(|it| it["record"].is_object()),
        "{answer}"
    );
}

#[tokio::test]
async fn a_server_with_no_scheme_is_reached_over_http_and_gets_no_token() {
    let answer = async |headers: HeaderMap| match headers.contains_key("authorization") {
        true => (StatusCode::UNAUTHORIZED, String::new()),
        false => (
            StatusCode::OK,
            json!({"metadata": {}, "items": []}).to_string(),
        ),
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let mut command = process::command(tools::program("kubectl-offramp"));
    let server = listener.local_addr().unwrap().to_string();
    command.args(["why", "--server", &server, "--token", "secret"]);
    let serving = axum::serve(listener, axum::Router::new().fallback(answer));
    let _server = AbortOnDropHandle::new(tokio::spawn(serving.into_future()));
    let output = process::run(command).await;
    output.exits(0).says("No Machine is being removed");
}

#[tokio::test]
async fn a_write_that_the_api_answers_with_504_is_sent_once_and_the_answer_is_quoted() {
    let patches = Arc::new(AtomicUsize::new(0));
    let counter = patches.clone();
    let answer = async move |method: Method| {
        if method != Method::PATCH {
            return (StatusCode::OK, fleet(1)["machines"][0].to_string());
        }
        counter.fetch_add(1, Ordering::Relaxed);
        let refusal = json!({"kind": "Status", "status": "Failure", "code": 504, "message": "the webhook is slow"});
        (StatusCode::GATEWAY_TIMEOUT, refusal.to_string())
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let output = run_against(
        listener,
        axum::Router::new().fallback(answer),
        "hold fleet/machine-0",
    )
    .await;
    output.exits(1).says("the webhook is slow");
    assert_eq!(patches.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn the_requests_of_status_and_why_do_not_grow_with_the_machines() {
    for (arguments, words) in [
        ("status -o json", r#""queued": 2500"#),
        ("why", "and 4950 more"),
        ("why cluster/prod", "and 4950 more"),
        ("why machinedeployment/pool", "queued   2500"),
        ("why node/machine-7", "fleet/machine-7"),
    ] {
        let (_, for_few) = run(arguments, 50).await;
        let (output, for_many) = run(arguments, 5000).await;
        output.says(words);
        assert_eq!(for_many, for_few, "{arguments}");
    }
}
