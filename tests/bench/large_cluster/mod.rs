//! The time and memory of a plan, of `check` and of a dry run, for clusters up to the largest that Kubernetes supports.

mod objects;
mod stand_in;

use std::time::Instant;

use kube::api::DynamicObject;
use offramp::ClusterRef;
use offramp::client::{Connection, ScalePlannerClient};
use offramp::scale_planner::v1::{PlanScaleDownRequest, ScaleDown};
use offramp_tests::process::{Process, command, free_port};
use offramp_tests::{control_plane, seconds, tools};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use stand_in::StandIn;
use tempfile::NamedTempFile;

use crate::report::{Sample, at_most, figure, heading, measure_to_exit};

const LISTS: [&str; 8] = [
    "/apis/cluster.x-k8s.io/v1beta2/machines",
    "/api/v1/nodes",
    "/api/v1/pods",
    "/api/v1/persistentvolumes",
    "/apis/policy/v1/poddisruptionbudgets",
    "/apis/apps/v1/deployments",
    "/apis/apps/v1/replicasets",
    "/apis/apps/v1/statefulsets",
];
const WORK: [&str; 4] = ["plan", "check", "check of a rollout", "rehearsed check"];

struct Cluster {
    stand_in: StandIn,
    kubeconfig: NamedTempFile,
    workloads: usize,
}

impl Cluster {
    async fn of(machines: usize) -> Self {
        let objects = objects::generate(machines);
        let bytes: usize = objects.pods.iter().map(String::len).sum();
        let pods = objects.pods.len();
        heading(&format!(
            "{machines} Machines, and {pods} pods of {:.1} KiB",
            bytes as f64 / pods as f64 / 1024.0
        ));
        let workloads = objects.replica_sets.len() + objects.stateful_sets.len();
        let stand_in = StandIn::serving(objects).await;
        let kubeconfig = NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, &stand_in.kubeconfig).unwrap();
        Self {
            stand_in,
            kubeconfig,
            workloads,
        }
    }

    /// Fetches every page, decodes each object as an `Item`, and keeps nothing.
    async fn seconds_to_list<Item: DeserializeOwned>(&self) -> f64 {
        #[derive(Deserialize)]
        struct Page<Item> {
            metadata: kube::core::ListMeta,
            #[serde(rename = "items")]
            _items: Vec<Item>,
        }
        let client = control_plane::connect(&self.stand_in.kubeconfig).await;
        let started = Instant::now();
        for list in LISTS {
            let mut next = Some("0".to_owned());
            while let Some(token) = next {
                let request = http::Request::get(format!("{list}?limit=500&continue={token}"));
                let page: Page<Item> = client
                    .request(request.body(Vec::new()).unwrap())
                    .await
                    .unwrap();
                next = page.metadata.continue_;
            }
        }
        started.elapsed().as_secs_f64()
    }

    async fn measure(&self, label: &str, arguments: &str, exit_code: i32, runs: usize) -> Sample {
        let mut samples = Vec::new();
        for _ in 0..runs {
            let mut cli = command(tools::program("kubectl-offramp"));
            cli.env("KUBECONFIG", self.kubeconfig.path())
                .args(arguments.split(' '));
            let (sample, output) = measure_to_exit(cli, exit_code).await;
            let gaps = [
                "cannot be read",
                "would find room is unknown",
                "Not rehearsed",
            ];
            assert!(!gaps.iter().any(|it| output.contains(it)), "{output}");
            samples.push(sample);
        }
        Sample {
            seconds: figure(label, "s", samples.iter().map(|it| it.seconds)),
            mebibytes: figure("", "MiB", samples.iter().map(|it| it.mebibytes)),
            requests: 0.0,
        }
    }
}

pub async fn run(runs: usize) {
    let (_, tenth) = at_size(500, runs).await;
    let (listing, full) = at_size(5000, runs).await;
    for ((work, full), tenth) in WORK.iter().zip(full).zip(tenth) {
        at_most(&format!("{work}, MiB"), full.mebibytes, 600.0);
        at_most(
            &format!("{work}, growth in time"),
            full.seconds / tenth.seconds,
            15.0,
        );
        at_most(
            &format!("{work}, growth in memory"),
            full.mebibytes / tenth.mebibytes,
            15.0,
        );
        if work.starts_with("check") {
            at_most(
                &format!("{work} over listing"),
                full.seconds / listing.decoding,
                2.0,
            );
            at_most(
                &format!("{work} over listing with no decoding"),
                full.seconds / listing.skipping,
                2.0,
            );
        }
    }
    plans_at_once(100).await;
    plans_at_once(2000).await;
}

/// `drain --all --dry-run` of this many Nodes, and of a tenth of them.
pub async fn dry_run_of_all(nodes: usize, runs: usize) {
    let mut cpu = Vec::new();
    for nodes in [nodes / 10, nodes] {
        let cluster = Cluster::of(nodes).await;
        let before = cpu_seconds_of_ended_children();
        cluster
            .measure("dry run of all Nodes", "drain --all --dry-run", 3, runs)
            .await;
        let mean = (cpu_seconds_of_ended_children() - before) / runs as f64;
        cpu.push(figure("", "s of CPU", [mean].into_iter()));
    }
    at_most("dry run of all Nodes, growth in CPU", cpu[1] / cpu[0], 12.0);
}

/// `cutime` and `cstime` of proc_pid_stat(5), which are in hundredths of a second.
fn cpu_seconds_of_ended_children() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = fields.skip(13).take(2).map(|it| it.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}

/// How many seconds it takes just to list the cluster, which is the baseline for `check`.
struct Listing {
    /// Decoding every object, as an ordinary client does.
    decoding: f64,
    /// Skipping over every object, which is the least that any client can do.
    skipping: f64,
}

/// Measures a cluster of this many Machines. The samples are in the order of `WORK`.
async fn at_size(machines: usize, runs: usize) -> (Listing, [Sample; 4]) {
    let cluster = Cluster::of(machines).await;
    let (mut decoding, mut skipping) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        decoding.push(cluster.seconds_to_list::<DynamicObject>().await);
        skipping.push(cluster.seconds_to_list::<IgnoredAny>().await);
    }
    let listing = Listing {
        decoding: figure("listing", "s", decoding.into_iter()),
        skipping: figure("listing, no decoding", "s", skipping.into_iter()),
    };
    let a_tenth = format!("scale-down md/pool --by {} --dry-run", machines / 10);
    let samples = [
        cluster.measure(WORK[0], &a_tenth, 0, runs).await,
        cluster
            .measure(WORK[1], "check --cluster prod --no-rehearsal", 3, runs)
            .await,
        cluster
            .measure(WORK[2], "check md/pool --no-rehearsal", 3, runs)
            .await,
        cluster
            .measure(WORK[3], "check --cluster prod", 3, runs)
            .await,
    ];
    let dry_runs = cluster.stand_in.dry_runs() / runs;
    assert_eq!(dry_runs, cluster.workloads, "one dry run for each workload");
    figure("dry runs of a rehearsal", "", [dry_runs as f64].into_iter());
    (listing, samples)
}

/// Sends 16 plans at once to the service with its default limits, and compares its peak memory with the 2 GiB that the
/// chart gives it. Callers that it turns away try again.
async fn plans_at_once(machines: usize) {
    const PLANS: usize = 16;
    let cluster = Cluster::of(machines).await;
    let port = free_port();
    let log = NamedTempFile::new().unwrap();
    let mut planner = command(tools::program("offramp-scale-planner"));
    planner.env("KUBECONFIG", cluster.kubeconfig.path()).args([
        "--insecure",
        "--listen",
        &format!("127.0.0.1:{port}"),
    ]);
    let mut planner = Process::start(planner, log.path().to_owned());
    planner.listening(port).await;
    let plan = async |_| {
        let scale_down = ScaleDown {
            cluster: Some(ClusterRef::new("fleet", "prod")),
            kind: "MachineDeployment".into(),
            name: "pool".into(),
            replicas: Some(machines as i32 * 9 / 10),
            ..ScaleDown::default()
        };
        let request = PlanScaleDownRequest {
            scale_down: Some(scale_down),
            snapshot: None,
        };
        let client =
            ScalePlannerClient::new(Connection::new(&format!("http://127.0.0.1:{port}")).unwrap());
        let answer = client.plan_scale_down(request, seconds(290)).await;
        answer.is_ok_and(|answer| answer.plan.is_some_and(|plan| !plan.blind()))
    };
    let started = Instant::now();
    let answers = futures::future::join_all((0..PLANS).map(plan)).await;
    let made = answers.into_iter().filter(|is_made| *is_made).count();
    println!(
        "  {made} of {PLANS} plans at once were made, in {:.1?}",
        started.elapsed()
    );
    at_most("the service's peak MiB", planner.memory("VmHWM"), 2048.0);
}
