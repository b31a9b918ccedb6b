//! A stand-in for both API servers, because etcd on a small machine cannot hold 150,000 pods. It serves pages
//! that are already encoded, over TLS, so it is far quicker than a real one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use futures::stream;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use offramp_tests::control_plane::kubeconfig;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::task::AbortOnDropHandle;

use super::objects::Objects;

/// Lists are stored as encoded chunks of this many objects, and a page is a whole number of chunks. Every client here
/// asks for a multiple of it.
const OBJECTS_PER_CHUNK: usize = 250;

pub struct StandIn {
    pub kubeconfig: String,
    content: Arc<Content>,
    _task: AbortOnDropHandle<()>,
}

/// What is served, keyed by the last segment of the request's path.
struct Content {
    lists: HashMap<&'static str, Vec<Bytes>>,
    objects: HashMap<&'static str, Value>,
    /// The objects that a path names: one by its name, or a namespace's. Under a field selector, a Node's pods.
    by_path: HashMap<String, Vec<Bytes>>,
    dry_runs: AtomicUsize,
}

#[derive(Deserialize)]
struct Named {
    metadata: Fields,
    #[serde(default)]
    spec: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    name: String,
    namespace: Option<String>,
    node_name: Option<String>,
}

impl StandIn {
    /// It has the Cluster `fleet/prod`, whose MachineDeployment `pool` has all the Machines.
    pub async fn serving(objects: Objects) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let kubeconfig = kubeconfig(
            &identity.cert.pem(),
            listener.local_addr().unwrap().port(),
            "none",
            "fleet",
        );
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        #[allow(deprecated, reason = "ring is the provider that kube and tonic use")]
        let tls = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key);
        let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));
        let content = Arc::new(Content::new(objects, &kubeconfig));
        let served = content.clone();
        let task = tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                connection.set_nodelay(true).unwrap();
                let (tls, content) = (tls.clone(), served.clone());
                tokio::spawn(async move {
                    let service = hyper::service::service_fn(|request| content.respond(request));
                    let connection = TokioIo::new(tls.accept(connection).await.unwrap());
                    let _ = hyper::server::conn::http1::Builder::new()
                        .serve_connection(connection, service)
                        .await;
                });
            }
        });
        Self {
            kubeconfig,
            content,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn dry_runs(&self) -> usize {
        self.content.dry_runs.load(Ordering::Relaxed)
    }
}

impl Content {
    fn new(objects: Objects, kubeconfig: &str) -> Self {
        let spec = json!({"clusterName": "prod", "replicas": objects.machines.len()});
        let owner = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineDeployment", "name": "pool", "uid": "deployment",
        });
        let metadata =
            json!({"name": "pool", "namespace": "fleet", "uid": "set", "ownerReferences": [owner]});
        let set = json!({"metadata": metadata, "spec": spec});
        let mut by_path = HashMap::<_, Vec<_>>::new();
        let kinds = [
            ("nodes", &objects.nodes),
            ("pods", &objects.pods),
            ("deployments", &objects.deployments),
            ("replicasets", &objects.replica_sets),
            ("statefulsets", &objects.stateful_sets),
        ];
        for (plural, items) in kinds {
            for item in items {
                let Named { metadata, spec } = serde_json::from_str(item).unwrap();
                let mut paths = vec![format!("{plural}/{}", metadata.name)];
                paths.extend(metadata.namespace.map(|it| format!("{it}/{plural}")));
                paths.extend(spec.node_name.map(|it| format!("spec.nodeName={it}")));
                let item = Bytes::from(item.clone());
                for path in paths {
                    by_path.entry(path).or_default().push(item.clone());
                }
            }
        }
        let lists = [
            ("machinesets", vec![set.to_string()]),
            ("machines", objects.machines),
            ("nodes", objects.nodes),
            ("pods", objects.pods),
            ("poddisruptionbudgets", objects.budgets),
            ("persistentvolumes", objects.volumes),
            ("deployments", objects.deployments),
            ("replicasets", objects.replica_sets),
            ("statefulsets", objects.stateful_sets),
        ];
        let chunks = |items: Vec<String>| {
            items
                .chunks(OBJECTS_PER_CHUNK)
                .map(|chunk| Bytes::from(chunk.join(",")))
                .collect()
        };
        let objects = [
            (
                "prod",
                json!({"metadata": {"name": "prod", "namespace": "fleet"}}),
            ),
            (
                "prod-kubeconfig",
                json!({"data": {"value": ByteString(kubeconfig.into())}}),
            ),
            (
                "pool",
                json!({"metadata": {"name": "pool", "namespace": "fleet", "uid": "deployment"}, "spec": spec}),
            ),
        ];
        Self {
            lists: lists.map(|(plural, items)| (plural, chunks(items))).into(),
            objects: objects.into(),
            by_path,
            dry_runs: AtomicUsize::new(0),
        }
    }

    /// Every dry run is admitted, and answered with the pod that was sent.
    async fn respond(&self, request: Request<Incoming>) -> Result<Response<Body>, axum::Error> {
        if request.method() == Method::GET {
            return Ok(self.answer(&request));
        }
        assert!(request.uri().query().unwrap().contains("dryRun=All"));
        self.dry_runs.fetch_add(1, Ordering::Relaxed);
        let pod = axum::body::to_bytes(Body::new(request.into_body()), usize::MAX).await?;
        Ok(Response::new(pod.into()))
    }

    fn answer(&self, request: &Request<Incoming>) -> Response<Body> {
        let mut segments = request.uri().path().rsplit('/');
        let (last, parent) = (segments.next().unwrap(), segments.next().unwrap());
        if let Some(object) = self.objects.get(last) {
            return Response::new(object.to_string().into());
        }
        let query: HashMap<_, _> =
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).collect();
        let number = |key: &str| query.get(key).map(|value| value.parse::<usize>().unwrap());
        if query.contains_key("watch") {
            return Response::new(Body::from_stream(stream::pending::<
                Result<Bytes, Infallible>,
            >()));
        }
        let at = |path: &str| self.by_path.get(path).map_or(&[][..], Vec::as_slice);
        let path = format!("{parent}/{last}");
        match (parent, query.get("fieldSelector")) {
            ("daemonsets", _) => return Response::new("{}".into()),
            ("nodes" | "pods" | "deployments" | "replicasets" | "statefulsets", _) => {
                return Response::new(at(&path)[0].clone().into());
            }
            (_, Some(selector)) => return page(at(selector), json!({})),
            _ if segments.next() == Some("namespaces") && !at(&path).is_empty() => {
                return page(at(&path), json!({}));
            }
            _ => {}
        }
        // A dry run asks for one pod, to learn how many there are. Like an API server under a selector, this does not say.
        if number("limit") == Some(1) {
            return page(&[], json!({"continue": "0"}));
        }
        let chunks = self.lists.get(last).map_or(&[][..], Vec::as_slice);
        let start = number("continue").unwrap_or(0);
        let end = number("limit").map_or(chunks.len(), |limit| {
            chunks.len().min(start + limit / OBJECTS_PER_CHUNK)
        });
        let next = (end < chunks.len()).then(|| end.to_string());
        page(&chunks[start..end], json!({"continue": next}))
    }
}

fn page(chunks: &[Bytes], mut metadata: Value) -> Response<Body> {
    metadata["resourceVersion"] = json!("1");
    let mut parts = vec![Bytes::from(format!(r#"{{"metadata":{metadata},"items":["#))];
    for (index, chunk) in chunks.iter().enumerate() {
        if index > 0 {
            parts.push(",".into());
        }
        parts.push(chunk.clone());
    }
    parts.push("]}".into());
    Response::new(Body::from_stream(stream::iter(
        parts.into_iter().map(Ok::<_, Infallible>),
    )))
}
