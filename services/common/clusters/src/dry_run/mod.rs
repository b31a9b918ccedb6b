//! Asks the API server, by a dry run, whether it would admit a request that a move needs. Nothing is stored.

mod answer;
mod rehearsal;
mod replacement;

pub(crate) use answer::Unanswered;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Client, core::Request as Requests};
use offramp::ObjectRef;
use offramp_forecast::{Rejection, Request};
pub use rehearsal::Rehearsal;
use serde_json::{Value, json};

use crate::with_timeout;

/// `object` is the Node to cordon, or else the pod that would move. None means that the request would be admitted.
pub(crate) async fn dry_run(
    client: &Client,
    request: Request,
    object: &ObjectRef,
) -> Result<Option<Rejection>, Unanswered> {
    let ObjectRef {
        namespace, name, ..
    } = object;
    let pods = Requests::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let post = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let patch = PatchParams::default().dry_run();
    let nothing = Patch::Merge(json!({}));
    let mut is_of_a_copy = false;
    let built = match request {
        Request::Creation => {
            let pod = get(client, &pods, name).await.map_err(Unanswered::from)?;
            let replacement = replacement::of(&pod, &read_owner(client, namespace, &pod).await?);
            is_of_a_copy = replacement.is_copy;
            pods.create(&post, replacement.pod.to_string().into())
        }
        Request::Cordon => {
            let cordon = Patch::Merge(json!({"spec": {"unschedulable": true}}));
            Requests::new("/api/v1/nodes").patch(name, &patch, &cordon)
        }
        // The pod has a Node already, so this ends in a conflict once it has been admitted.
        Request::Binding => {
            let node =
                &get(client, &pods, name).await.map_err(Unanswered::from)?["spec"]["nodeName"];
            let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": node}});
            pods.create_subresource("binding", name, &post, binding.to_string().into())
        }
        Request::Update => pods.patch(name, &patch, &nothing),
        Request::Status => pods.patch_subresource("status", name, &patch, &nothing),
        Request::Deletion => pods
            .delete(name, &DeleteParams::default().dry_run())
            .and_then(with_dry_run_in_query),
        _ => {
            return Err(Unanswered::Failed(format!(
                "there is no dry run for {}",
                request.words()
            )));
        }
    };
    let built = built.map_err(kube::Error::BuildRequest)?;
    match with_timeout(client.request_text(built)).await {
        Ok(_) => Ok(None),
        Err(kube::Error::Api(status)) => answer::read(&status, is_of_a_copy),
        Err(error) => Err(error.into()),
    }
}

/// The API server reads a deletion's options from its body. An audit log shows only the query, and the query is what
/// counts if a proxy drops the body.
fn with_dry_run_in_query(
    request: http::Request<Vec<u8>>,
) -> Result<http::Request<Vec<u8>>, kube::core::request::Error> {
    http::Request::delete(format!("{}?dryRun=All", request.uri().path()))
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(request.into_body())
        .map_err(kube::core::request::Error::BuildRequest)
}

/// Null unless it is one of Kubernetes' own controllers, which keep a template, and may be read.
async fn read_owner(client: &Client, namespace: &str, pod: &Value) -> Result<Value, Unanswered> {
    let owner = replacement::controller(pod);
    let [version, kind, name] =
        ["apiVersion", "kind", "name"].map(|field| owner[field].as_str().unwrap_or_default());
    let (root, plural) = match (version, kind) {
        _ if offramp::text::check_name("", name).is_err() => return Ok(Value::Null),
        ("apps/v1", "ReplicaSet") => ("apis", "replicasets"),
        ("apps/v1", "StatefulSet") => ("apis", "statefulsets"),
        ("batch/v1", "Job") => ("apis", "jobs"),
        ("v1", "ReplicationController") => ("api", "replicationcontrollers"),
        _ => return Ok(Value::Null),
    };
    let owners = Requests::new(format!("/{root}/{version}/namespaces/{namespace}/{plural}"));
    match get(client, &owners, name).await.map_err(Unanswered::from) {
        Err(Unanswered::NoRight(_)) => Ok(Value::Null),
        result => result,
    }
}

/// As plain JSON, which keeps the fields that are newer than this program.
async fn get(client: &Client, objects: &Requests, name: &str) -> kube::Result<Value> {
    let request = objects
        .get(name, &Default::default())
        .map_err(kube::Error::BuildRequest)?;
    with_timeout(client.request(request)).await
}
