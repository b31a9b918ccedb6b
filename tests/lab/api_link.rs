//! A link to an API server that can trouble one program and spare the others.
//!
//! Cluster API and offramp read the same kubeconfig Secret, so only a request's user agent tells them
//! apart. This link therefore ends TLS, with the API server's own key, and passes each request on.
//! `Relay` is cheaper where everybody is to suffer alike.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{Request, Response, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::control_plane::ControlPlane;

/// A fault that the link injects into the traffic of one program.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Trouble {
    #[default]
    None,
    /// Connections are closed.
    Cut,
    /// Connections stay, and nothing gets through.
    Silent,
    /// Requests for such a path are never answered, and all others are.
    Swallow { path_ending: &'static str },
    /// Each request waits this long before it is passed on.
    Latency(Duration),
    /// Every so many requests, one is answered with this status and not passed on.
    Refuse { one_in: u32, code: u16 },
    /// Every so many requests, one is passed on, and its connection is closed in place of the answer.
    LoseReply { one_in: u32 },
}

#[derive(Clone, Default)]
struct Setting {
    /// The trouble applies to user agents that start with this. An empty string matches all of them.
    program: String,
    trouble: Trouble,
    /// Raised by `silence_open_connections`. Each connection remembers the generation in which it was accepted, and
    /// stays silent for ever once this has moved on.
    generation: u32,
}

impl Setting {
    fn trouble_of(&self, agent: Option<&String>) -> Trouble {
        match agent {
            Some(agent) if agent.starts_with(&self.program) => self.trouble,
            _ => Trouble::None,
        }
    }
}

pub struct ApiLink {
    pub port: u16,
    setting: watch::Sender<Setting>,
    _task: AbortOnDropHandle<()>,
}

struct Upstream {
    client: kube::Client,
    tls: TlsAcceptor,
    setting: watch::Receiver<Setting>,
    troubled_requests: AtomicU32,
}

impl ApiLink {
    /// Passes each request on with its own credentials.
    pub async fn to(plane: &ControlPlane) -> Self {
        Self::through(plane, plane.anonymous_client().await).await
    }

    /// Replaces each request's credentials with an administrator's.
    pub async fn as_admin(plane: &ControlPlane) -> Self {
        Self::through(plane, plane.admin_client().await).await
    }

    async fn through(plane: &ControlPlane, client: kube::Client) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let setting = watch::Sender::default();
        let upstream = Arc::new(Upstream {
            client,
            tls: plane.tls_acceptor(),
            setting: setting.subscribe(),
            troubled_requests: AtomicU32::new(0),
        });
        let task = tokio::spawn(async move {
            let mut open = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                while open.try_join_next().is_some() {}
                open.spawn(upstream.clone().serve(connection));
            }
        });
        Self {
            port,
            setting,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// `program` is the start of a user agent, such as `offramp` or `offramp-drain`. This replaces any earlier trouble.
    pub fn trouble(&self, program: &str, trouble: Trouble) {
        self.setting.send_modify(|setting| {
            setting.program = program.to_owned();
            setting.trouble = trouble;
        });
    }

    /// Ends the trouble. Connections that `silence_open_connections` has silenced stay silent.
    pub fn mend(&self) {
        self.trouble("", Trouble::None);
    }

    /// As when a firewall forgets its connections: those that are open hear nothing more, and new ones work.
    pub fn silence_open_connections(&self) {
        self.setting.send_modify(|setting| setting.generation += 1);
    }
}

impl Upstream {
    async fn serve(self: Arc<Self>, connection: TcpStream) {
        let mut setting = self.setting.clone();
        let generation = setting.borrow().generation;
        let _ = connection.set_nodelay(true);
        let Ok(connection) = self.tls.accept(connection).await else {
            return;
        };
        // A connection belongs to the user agent of its first request.
        let agent = OnceLock::new();
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let sent = request
                .headers()
                .get(header::USER_AGENT)
                .and_then(|value| value.to_str().ok());
            let agent = agent.get_or_init(|| sent.unwrap_or_default().to_owned());
            self.answer(request, agent)
        });
        let mut serving = pin!(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(connection), service)
        );
        loop {
            let now = setting.borrow_and_update().clone();
            let trouble = now.trouble_of(agent.get());
            if trouble == Trouble::Cut {
                return;
            }
            // A silent connection is one that is not polled: it stays open, and nothing is read or written.
            tokio::select! {
                _ = &mut serving, if now.generation == generation && trouble != Trouble::Silent => return,
                changed = setting.changed() => if changed.is_err() { return },
            }
        }
    }

    /// Passes one request on to the API server, subject to the trouble. Returning an error closes the connection.
    async fn answer(
        &self,
        request: Request<Incoming>,
        agent: &String,
    ) -> Result<Response<Body>, String> {
        let mut setting = self.setting.clone();
        let audible = setting
            .wait_for(|setting| setting.trouble_of(Some(agent)) != Trouble::Silent)
            .await;
        let trouble = audible
            .map(|setting| setting.trouble_of(Some(agent)))
            .map_err(|error| error.to_string())?;
        let is_its_turn = |one_in: u32| {
            self.troubled_requests
                .fetch_add(1, Ordering::Relaxed)
                .is_multiple_of(one_in)
        };
        match trouble {
            Trouble::Cut => return Err("cut".into()),
            Trouble::Swallow { path_ending } if request.uri().path().ends_with(path_ending) => {
                std::future::pending().await
            }
            Trouble::Latency(delay) => tokio::time::sleep(delay).await,
            Trouble::Refuse { one_in, code } if is_its_turn(one_in) => return Ok(refusal(code)),
            _ => {}
        }
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(axum::body::Body::new(body), usize::MAX)
            .await
            .map_err(|error| error.to_string())?;
        let response = self
            .client
            .send(Request::from_parts(head, Body::from(body)))
            .await;
        match trouble {
            Trouble::LoseReply { one_in } if is_its_turn(one_in) => Err("reply lost".into()),
            _ => response.map_err(|error| error.to_string()),
        }
    }
}

fn refusal(code: u16) -> Response<Body> {
    let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "the link refuses"});
    let response = Response::builder()
        .status(code)
        .header(header::CONTENT_TYPE, "application/json");
    response
        .body(Body::from(status.to_string().into_bytes()))
        .unwrap()
}
