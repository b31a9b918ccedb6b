//! A strict AWS, reached over HTTP by the real SDK. It holds only what offramp calls, and shares no code with it.
//!
//! It enforces dependencies, deletes slowly, lets interfaces linger, pages, limits batches and rates, and serves
//! stale reads. Its rules come from AWS's documentation, not from measurements of AWS.

mod build;
pub mod capa;
mod changes;
mod listings;
mod state;
mod wire;

use std::collections::BTreeMap;
use std::{net::Ipv4Addr, process::Command, sync::Arc};

use axum::{Router, extract::State as Shared, routing::post};
pub use build::{Builder, Network, tags};
pub use changes::{BALANCER_INTERFACE_SECONDS, ENDPOINT_SECONDS, NAT_SECONDS};
use http::{HeaderMap, StatusCode};
use parking_lot::{Mutex, MutexGuard};
pub use state::{ACCOUNT, Call, Kind, REGION, Resource, State};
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
        let routes = Router::new()
            .route("/", post(answer))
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
        let mut command = crate::process::command(crate::tools::program("kubectl-offramp"));
        command
            .envs(self.environment())
            .env("XDG_STATE_HOME", state_folder)
            .arg("teardown")
            .args(arguments.split_whitespace());
        command
    }
}

async fn answer(
    Shared(state): Shared<Arc<Mutex<State>>>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, String) {
    let parameters: BTreeMap<String, String> = form_urlencoded::parse(body.as_bytes())
        .into_owned()
        .collect();
    let authorization = headers
        .get("authorization")
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let scope: Vec<&str> = authorization
        .split_once("Credential=")
        .unwrap_or_default()
        .1
        .split('/')
        .collect();
    let request = wire::Request {
        key: scope[0].to_owned(),
        region: scope.get(2).unwrap_or(&"").to_string(),
        parameters,
    };
    let result = state.lock().serve(&request);
    wire::encode(&request, result)
}
