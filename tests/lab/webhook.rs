//! Real admission webhooks on loopback, each narrowed to one scene.

use std::net::Ipv4Addr;
use std::sync::Arc;

use futures::future::BoxFuture;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use kube::api::PostParams;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::api::merged;
use crate::{Scene, eventually};

pub const WEBHOOK_NAME: &str = "guard.lab.test";

/// The requests that a webhook is asked about.
#[derive(Clone, Copy)]
pub enum Guards {
    Evictions,
    /// Cordons, labels and taints, by anybody but the lab itself.
    NodeUpdates,
    NodeDeletions,
}

pub enum Admission {
    Allow,
    Deny(u16, &'static str),
    /// Allow, with this JSON patch.
    Patch(Value),
}

type Judge = Arc<dyn Fn(Value) -> BoxFuture<'static, Admission> + Send + Sync>;

/// Dropping it takes the webhook down, and leaves its configuration.
pub struct Webhook {
    _task: AbortOnDropHandle<()>,
}

impl Scene {
    /// `judge` gets each AdmissionRequest. `changes` is laid over the webhook's configuration, which fails open.
    pub async fn webhook<Judging: Future<Output = Admission> + Send + 'static>(
        &self,
        guards: Guards,
        changes: Value,
        judge: impl Fn(Value) -> Judging + Send + Sync + 'static,
    ) -> Webhook {
        let judge: Judge = Arc::new(move |request| Box::pin(judge(request)));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let tls = self.lab.workload.tls_acceptor();
        let task = tokio::spawn(async move {
            let mut open = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                let (tls, judge) = (tls.clone(), judge.clone());
                open.spawn(async move {
                    let connection = TokioIo::new(tls.accept(connection).await.ok()?);
                    let service =
                        hyper::service::service_fn(|request| review(request, judge.clone()));
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(connection, service)
                        .await
                        .ok()
                });
            }
        });
        self.register(port, guards, &changes).await;
        Webhook {
            _task: AbortOnDropHandle::new(task),
        }
    }

    async fn register(&self, port: u16, guards: Guards, changes: &Value) {
        let authority = ByteString(self.lab.workload.certificate().into());
        let webhook = |name: &str, operation: &str, resource: &str| {
            json!({
                "name": name, "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun", "failurePolicy": "Ignore",
                "clientConfig": {"url": format!("https://127.0.0.1:{port}"), "caBundle": authority},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
            })
        };
        let own_nodes = json!({
            "objectSelector": {"matchLabels": {"scene": self.name}},
            "matchConditions": [{"name": "not-the-lab", "expression": "request.userInfo.username != 'lab'"}],
        });
        let guard = match guards {
            Guards::Evictions => webhook(WEBHOOK_NAME, "CREATE", "pods/eviction"),
            Guards::NodeUpdates => merged(webhook(WEBHOOK_NAME, "UPDATE", "nodes"), &own_nodes),
            Guards::NodeDeletions => merged(webhook(WEBHOOK_NAME, "DELETE", "nodes"), &own_nodes),
        };
        // A new configuration takes a moment to come into force, and trying the guard itself would call `judge`. So the
        // same configuration has a second webhook, which denies every new Secret. Once a dry run of creating a Secret
        // fails, both are in force.
        let webhooks = [
            merged(guard, changes),
            webhook("probe.lab.test", "CREATE", "secrets"),
        ];
        self.workload
            .create(
                "MutatingWebhookConfiguration",
                &self.name,
                json!({"webhooks": webhooks}),
            )
            .await;

        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let probe = serde_json::from_value(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "probe"}}),
        )
        .unwrap();
        let secrets = self.workload.api("Secret");
        eventually("the webhook is in force", async || {
            secrets.create(&dry_run, &probe).await.is_err()
        })
        .await;
    }
}

async fn review(request: Request<Incoming>, judge: Judge) -> Result<Response<String>, axum::Error> {
    let body = axum::body::to_bytes(axum::body::Body::new(request.into_body()), usize::MAX).await?;
    // A body that is not JSON is an error and no panic: the port may have been an earlier scene's link, which Cluster
    // API still probes.
    let request =
        serde_json::from_slice::<Value>(&body).map_err(axum::Error::new)?["request"].take();
    let uid = request["uid"].clone();
    let verdict = match request["resource"]["resource"] == "secrets" {
        true => Admission::Deny(403, "the probe has arrived"),
        false => judge(request).await,
    };
    let response = match verdict {
        Admission::Allow => json!({"uid": uid, "allowed": true}),
        Admission::Deny(code, message) => {
            json!({"uid": uid, "allowed": false, "status": {"code": code, "message": message}})
        }
        Admission::Patch(patch) => {
            json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": ByteString(patch.to_string().into())})
        }
    };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string())
        .unwrap())
}
