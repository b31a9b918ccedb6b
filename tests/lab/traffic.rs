//! Real requests to real Pods, through kube-proxy, while their Node is emptied. It needs [real Nodes](crate::real_nodes).
//!
//! Three Services have their pods on the Node: one replica, three under `maxUnavailable: 1`, and three with no budget.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::AddAssign;
use std::time::{Duration, Instant};

use futures::future::join_all;
use offramp_kinds::marks;
use offramp_kinds::records::{Outcome, Step};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::api::{manifests, merged};
use crate::control_plane::ADMIN_TOKEN;
use crate::real_nodes::{LAB_IMAGE, PodLab};
use crate::{CLUSTER, Scene, eventually, install_crd, process, seconds, tools};

const APPS: [(&str, usize); 3] = [("single", 1), ("guarded", 3), ("plain", 3)];
/// For each Service. With the time limit, that bounds how many are open at once.
const NEW_CONNECTION_EVERY: Duration = Duration::from_millis(10);
const REQUEST_LIMIT: Duration = Duration::from_secs(2);
const KEPT_CONNECTIONS: usize = 4;
const KEPT_REQUEST_EVERY: Duration = Duration::from_millis(40);
const LONGEST_LOAD: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    KubectlDrain,
    ClusterApi,
    /// `kubectl offramp drain`, with these flags.
    Drain(&'static str),
    /// Of a Machine, with the surge mode `always`.
    Removal,
    /// Two runs of `drain --surge=always` at once, on two Nodes that share the pods.
    TwoDrains,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    /// Requests that each had a new connection.
    pub new: Tally,
    pub kept_alive: Tally,
    /// Of the move itself.
    pub took: Duration,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.failed += other.failed;
    }
}

impl Tally {
    fn of(is_served: bool) -> Self {
        Self {
            sent: 1,
            failed: (!is_served).into(),
        }
    }
}

/// On a fresh lab. The load runs from a second before the move until a second after every replica serves again.
pub async fn measure(how: Move) -> Losses {
    let mut pods = PodLab::start().await;
    let mut scene = Scene::empty(pods.lab.clone(), "shop").await;
    scene.workload = scene.management.clone();
    let leaving: &[&str] = if how == Move::TwoDrains {
        &["old", "other"]
    } else {
        &["old"]
    };
    for machine in leaving {
        add_node(&mut pods, &scene, machine).await;
    }
    let services = deploy_apps(&scene).await;
    add_node(&mut pods, &scene, "spare").await;
    pods.start_proxy(&scene.node("spare")).await;
    if matches!(how, Move::ClusterApi | Move::Removal) {
        add_machine(&scene, how).await;
    }
    let mut offramp = None;
    if how == Move::Removal {
        for crd in manifests(&tools::repository().join("deploy/chart/crds")) {
            install_crd(&scene.management, &crd).await;
        }
        offramp = Some(scene.offramp().await);
        scene.hooked("old").await;
    }
    let load = Load::start(&services).await;
    let start = Instant::now();
    join_all(leaving.iter().map(|machine| empty(&scene, machine, how))).await;
    let took = start.elapsed();
    for (app, replicas) in APPS {
        for pod in scene.serving(app, replicas).await {
            assert_eq!(pod["spec"]["nodeName"], scene.node("spare"));
        }
    }
    let losses = Losses {
        took,
        ..load.stop().await
    };
    drop(offramp);
    losses
}

/// Returns the addresses of their Services.
pub async fn deploy_apps(scene: &Scene) -> Vec<SocketAddr> {
    let services = join_all(APPS.map(|(app, replicas)| deploy(scene, app, replicas))).await;
    scene
        .budget("guarded", "guarded", json!({"maxUnavailable": 1}))
        .await;
    services
}

pub struct Load {
    stop: CancellationToken,
    new: Vec<JoinHandle<Tally>>,
    kept: Vec<JoinHandle<Tally>>,
}

impl Load {
    pub async fn start(services: &[SocketAddr]) -> Self {
        for service in services {
            eventually("the Service answers", async || request_anew(*service).await).await;
        }

        let stop = CancellationToken::new();
        let new = Vec::from_iter(
            services
                .iter()
                .map(|it| tokio::spawn(new_connections(*it, stop.clone()))),
        );
        let kept = services.iter().flat_map(|it| [*it; KEPT_CONNECTIONS]);
        let kept = Vec::from_iter(kept.map(|it| tokio::spawn(kept_connection(it, stop.clone()))));
        sleep(seconds(1)).await;
        Self { stop, new, kept }
    }

    pub async fn stop(self) -> Losses {
        let (Self { stop, new, kept }, mut losses) = (self, Losses::default());
        sleep(seconds(1)).await;
        stop.cancel();
        for (total, clients) in [(&mut losses.new, new), (&mut losses.kept_alive, kept)] {
            join_all(clients)
                .await
                .into_iter()
                .for_each(|tally| *total += tally.unwrap());
        }
        losses
    }
}

async fn add_node(pods: &mut PodLab, scene: &Scene, machine: &str) {
    let node = scene.node(machine);
    pods.add_node(&node, json!([])).await;
    let has_no_taint = |node: &Value| node["spec"]["taints"].is_null();
    scene
        .workload
        .until("Node", &node, "takes pods", has_no_taint)
        .await;
}

/// Returns the address of its Service.
async fn deploy(scene: &Scene, app: &str, replicas: usize) -> SocketAddr {
    let server = json!({
        "name": "server", "image": LAB_IMAGE, "imagePullPolicy": "Never",
        "command": ["offramp-lab-server", "$(ADDRESS)"],
        "env": [{"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5},
    });
    let pod = json!({"spec": {"containers": [server], "nodeSelector": null, "automountServiceAccountToken": false}});
    scene.deploy(app, replicas, pod).await;
    let spec = json!({"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8080}]});
    let service = scene
        .workload
        .create("Service", app, json!({"spec": spec}))
        .await;
    let address: Ipv4Addr = service["spec"]["clusterIP"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    (address, 80).into()
}

/// Makes the management cluster a Cluster of its own, in which the Node is that of Machine `old`.
async fn add_machine(scene: &Scene, how: Move) {
    let plane = &scene.lab.management;
    let mut cluster = json!({"metadata": {"annotations": {marks::surge::MODE: "always"}}});
    if how == Move::Removal {
        cluster = merged(
            cluster,
            &json!({"metadata": {"labels": {marks::MODE: "manage"}}}),
        );
    }
    scene
        .add_cluster_with(
            CLUSTER,
            &plane.kubeconfig(plane.port, ADMIN_TOKEN, "default"),
            cluster,
        )
        .await;
    scene.machine("old").await;
}

async fn empty(scene: &Scene, machine: &str, how: Move) {
    let drain = format!("drain {} --timeout 3m", scene.node(machine));
    let command = match how {
        Move::KubectlDrain => scene.tool("kubectl", "management", &drain),
        Move::Drain(flags) => scene.cli("management", &format!("{drain} {flags}")),
        Move::TwoDrains => scene.cli("management", &format!("{drain} --surge=always")),
        Move::ClusterApi | Move::Removal => {
            scene.management.delete("Machine", machine).await;
            scene.management.gone("Machine", machine).await;
            if how == Move::Removal {
                let record = scene
                    .record(machine, "has its drain", |it| {
                        it.outcome(Step::Drain).is_some()
                    })
                    .await;
                assert_eq!(
                    (record.outcome(Step::Drain), record.surged.len()),
                    (Some(Outcome::Done), 7)
                );
            }
            return;
        }
    };
    process::run(command).await.exits(0);
}

async fn new_connections(service: SocketAddr, stop: CancellationToken) -> Tally {
    let (mut ticks, mut requests, start) = (
        interval(NEW_CONNECTION_EVERY),
        JoinSet::new(),
        Instant::now(),
    );
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while !stop.is_cancelled() && start.elapsed() < LONGEST_LOAD {
        ticks.tick().await;
        requests.spawn(request_anew(service));
    }
    let mut tally = Tally::default();
    requests
        .join_all()
        .await
        .into_iter()
        .for_each(|is_served| tally += Tally::of(is_served));
    tally
}

/// Like the usual client libraries, it opens another connection once it sees that the server has closed its own. Unlike
/// them, it repeats no request.
async fn kept_connection(service: SocketAddr, stop: CancellationToken) -> Tally {
    let (mut tally, mut connection, start) = (Tally::default(), None::<TcpStream>, Instant::now());
    while !stop.is_cancelled() && start.elapsed() < LONGEST_LOAD {
        sleep(KEPT_REQUEST_EVERY).await;
        let is_open = |it: &TcpStream| {
            it.try_read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        connection = request(service, connection.filter(is_open), "keep-alive").await;
        tally += Tally::of(connection.is_some());
    }
    tally
}

async fn request_anew(service: SocketAddr) -> bool {
    request(service, None, "close").await.is_some()
}

/// Returns the connection if the whole answer came in time.
async fn request(
    service: SocketAddr,
    open: Option<TcpStream>,
    afterwards: &str,
) -> Option<TcpStream> {
    let exchange = async {
        let mut connection = match open {
            Some(open) => open,
            None => TcpStream::connect(service).await.ok()?,
        };
        let head = format!("GET / HTTP/1.1\r\nHost: lab\r\nConnection: {afterwards}\r\n\r\n");
        connection.write_all(head.as_bytes()).await.ok()?;
        let mut answer = Vec::new();
        while !answer.ends_with(b"served") {
            connection
                .read_buf(&mut answer)
                .await
                .ok()
                .filter(|length| *length > 0)?;
        }
        answer.starts_with(b"HTTP/1.1 200").then_some(connection)
    };
    timeout(REQUEST_LIMIT, exchange).await.ok()?
}
