//! A strict AWS, reached over HTTP by the real SDK. It holds only what offramp calls, and shares no code with it.
//!
//! It enforces dependencies, deletes slowly, lets interfaces linger, pages, limits batches and rates, and serves
//! stale reads. Its rules come from AWS's documentation, not from measurements of AWS.

mod build;
mod changes;
pub mod eks_cluster;
mod listings;
mod state;
mod targets;
pub mod volumes;
mod wire;

use std::collections::BTreeMap;
use std::{net::Ipv4Addr, process::Command, sync::Arc};

use axum::{
    Router,
    extract::State as Shared,
    routing::{get, post},
};
pub use build::{Builder, Network, tags};
pub use changes::{BALANCER_INTERFACE_SECONDS, ENDPOINT_SECONDS, NAT_SECONDS};
use http::{HeaderMap, StatusCode};
use parking_lot::{Mutex, MutexGuard};
pub use state::{ACCOUNT, Call, Kind, REGION, RegionAccess, Resource, State};
pub use targets::Target;
use tokio_util::task::AbortOnDropHandle;

pub struct Aws {
    pub url: String,
    state: Arc<Mutex<State>>,
    speed: f64,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Aws {
    /// Its clock runs `speed` times as fast as the real one.
    pub async fn start(speed: f64, seed: u64) -> Self {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::new(speed, seed)));
        let eks = |action| get(move |state, headers| answer_for_eks(action, state, headers));
        let routes = Router::new()
            .route("/", post(answer))
            .route("/clusters", eks("ListClusters"))
            .route("/clusters/{name}", eks("DescribeCluster"))
            .route("/clusters/{name}/node-groups", eks("ListNodegroups"))
            .route(
                "/clusters/{name}/fargate-profiles",
                eks("ListFargateProfiles"),
            )
            .with_state(state.clone());
        let listener = axum::serve::ListenerExt::tap_io(listener, |connection| {
            drop(connection.set_nodelay(true))
        });
        Self {
            url,
            state,
            speed,
            _server: AbortOnDropHandle::new(tokio::spawn(
                axum::serve(listener, routes).into_future(),
            )),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.advance();
        state
    }

    /// What a program needs to find this cloud, and to keep its pace with this clock.
    pub fn environment(&self) -> [(&'static str, String); 2] {
        [
            ("AWS_ENDPOINT_URL", self.url.clone()),
            (
                "OFFRAMP_POLL_INTERVAL",
                format!("{}ms", (2000.0 / self.speed).ceil()),
            ),
        ]
    }

    /// `kubectl offramp teardown`, with no Kubernetes in reach.
    pub fn teardown(&self, state_folder: &std::path::Path, arguments: &str) -> Command {
        self.cli("teardown", state_folder, arguments)
    }

    /// `kubectl offramp leaks`, likewise. It keeps no state.
    pub fn leaks(&self, arguments: &str) -> Command {
        self.cli("leaks", "/nonexistent".as_ref(), arguments)
    }

    fn cli(&self, verb: &str, state_folder: &std::path::Path, arguments: &str) -> Command {
        let mut command = crate::process::command(crate::tools::cli());
        command
            .envs(self.environment())
            .env("XDG_STATE_HOME", state_folder)
            .arg(verb)
            .args(arguments.split_whitespace());
        command
    }
}

async fn answer(
    Shared(state): Shared<Arc<Mutex<State>>>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, String) {
    let parameters = form_urlencoded::parse(body.as_bytes()).into_owned();
    let request = signed_request(&headers, parameters.collect());
    let result = state.lock().serve(&request);
    wire::encode(&request, result)
}

/// EKS speaks JSON and not the query protocol, so each of its calls has a route of its own.
async fn answer_for_eks(
    action: &'static str,
    Shared(state): Shared<Arc<Mutex<State>>>,
    headers: HeaderMap,
) -> (StatusCode, String) {
    let parameters = [("Version", "eks"), ("Action", action)];
    let parameters = parameters.map(|(name, value)| (name.to_owned(), value.to_owned()));
    match state
        .lock()
        .serve(&signed_request(&headers, parameters.into()))
    {
        Ok(clusters) => (StatusCode::OK, clusters.to_string()),
        Err(code) => (
            StatusCode::FORBIDDEN,
            serde_json::json!({"code": code}).to_string(),
        ),
    }
}

/// Reads the access key and the region from the request's SigV4 header. The signature is not checked.
fn signed_request(headers: &HeaderMap, parameters: BTreeMap<String, String>) -> wire::Request {
    let authorization = headers["authorization"].to_str().unwrap();
    let (_, credential) = authorization.split_once("Credential=").unwrap();
    let scope: Vec<&str> = credential.split('/').collect();
    wire::Request {
        key: scope[0].to_owned(),
        region: scope[2].to_owned(),
        parameters,
    }
}
