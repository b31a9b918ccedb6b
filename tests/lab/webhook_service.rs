//! An admission webhook behind a real Service, which answers only while that Service has a ready endpoint.
//!
//! The workload cluster's Service addresses are on loopback. The server listens on its Service's own address, and so
//! stands in for both kube-proxy and the pods.

use std::{fs, io, sync::Arc};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio_util::task::AbortOnDropHandle;

use crate::Scene;
use crate::api::{Kube, items};

/// Dropping it takes the server down, and leaves the Service.
pub struct WebhookService {
    client_config: Value,
    _task: AbortOnDropHandle<()>,
}

impl WebhookService {
    /// The `clientConfig` of a webhook that allows every request, or that denies every one.
    pub fn client_config(&self, allows: bool) -> Value {
        let mut config = self.client_config.clone();
        config["service"]["path"] = json!(if allows { "/allow" } else { "/deny" });
        config
    }
}

impl Scene {
    /// Creates the Service `app` over that app's pods.
    pub async fn webhook_service(&self, app: &str) -> WebhookService {
        let spec = json!({"spec": {"selector": {"app": app}, "ports": [{"port": 443}]}});
        let service = self.workload.create("Service", app, spec).await;
        let address = service["spec"]["clusterIP"].as_str().unwrap();
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let ports = json!({"spec": {"ports": [{"port": port}]}});
        self.workload.patch("Service", app, ports).await;

        let tls = self.tls_for(format!("{app}.{}.svc", self.name));
        let endpoints = (self.workload.clone(), app.to_owned());
        let task = tokio::spawn(async move {
            let mut open = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                let (tls, (kube, app)) = (tls.clone(), endpoints.clone());
                open.spawn(async move {
                    let connection = TokioIo::new(tls.accept(connection).await.ok()?);
                    let service = hyper::service::service_fn(|it| review(it, &kube, &app));
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(connection, service)
                        .await
                        .ok()
                });
            }
        });
        WebhookService {
            client_config: json!({
                "service": {"namespace": self.name, "name": app, "port": port},
                "caBundle": ByteString(self.lab.workload.certificate().into()),
            }),
            _task: AbortOnDropHandle::new(task),
        }
    }

    fn tls_for(&self, host: String) -> TlsAcceptor {
        let authority_key = fs::read_to_string(self.lab.workload.folder().join("ca.key")).unwrap();
        let mut authority = rcgen::CertificateParams::default();
        authority
            .distinguished_name
            .push(rcgen::DnType::CommonName, "lab");
        let authority =
            rcgen::Issuer::new(authority, rcgen::KeyPair::from_pem(&authority_key).unwrap());
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = rcgen::CertificateParams::new([host]).unwrap();
        let certificate = certificate.signed_by(&key, &authority).unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the provider that kube and tonic use")]
        let config = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key);
        Arc::new(config.unwrap()).into()
    }
}

/// An error closes the connection with no answer.
async fn review(
    request: Request<Incoming>,
    kube: &Kube,
    app: &str,
) -> io::Result<Response<String>> {
    let of_service = format!("kubernetes.io/service-name={app}");
    let slices = kube.list("EndpointSlice", &of_service).await;
    let mut endpoints = slices.iter().flat_map(|it| items(&it["endpoints"]));
    if !endpoints.any(|it| it["conditions"]["ready"] == true) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let allowed = request.uri().path() == "/allow";
    let body = axum::body::to_bytes(axum::body::Body::new(request.into_body()), usize::MAX).await;
    let asked: Value = serde_json::from_slice(&body.map_err(io::Error::other)?)?;
    let mut response = json!({"uid": asked["request"]["uid"], "allowed": allowed});
    if !allowed {
        response["status"] = json!({"code": 403, "message": "the rules forbid it"});
    }
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string())
        .map_err(io::Error::other)
}
