//! A teardown against its critical path, on the simulator's clock, and an audit against the size of the account.

use offramp_tests::aws::{Aws, BALANCER_INTERFACE_SECONDS, Kind, NAT_SECONDS, Network, REGION};

use crate::report::{Sample, at_most, heading, line, measure, measure_to_exit};

/// How many times faster than real time the simulator's clock runs.
const SPEED: f64 = 10.0;

async fn eks_vpc(speed: f64, scale: usize) -> (Aws, Network) {
    let aws = Aws::start(speed, 0).await;
    let network = {
        let mut state = aws.state();
        let mut vpc = state.network("prod", "fleet_prod", 3);
        let tags = vpc.network.service_tags();
        let nodes = vpc.network.node_security_group.clone();
        for _ in 0..20 * scale {
            vpc.load_balancer(Kind::Balancer, tags.clone(), Some(&nodes));
        }
        for _ in 0..200 * scale {
            vpc.leaked_interface();
        }
        vpc.network
    };
    (aws, network)
}

async fn repeat(runs: usize, speed: f64, scale: usize, flags: &str) -> Vec<Sample> {
    let mut samples = Vec::new();
    for _ in 0..runs {
        let (aws, network) = eks_vpc(speed, scale).await;
        let folder = tempfile::tempdir().unwrap();
        let (sample, _) =
            measure(aws.teardown(folder.path(), &format!("{} {flags}", network.flags()))).await;
        samples.push(Sample {
            requests: aws.state().served as f64,
            ..sample
        });
    }
    samples
}

pub async fn run(runs: usize) {
    heading(
        "A three-zone EKS VPC with 20 load balancers and 200 leaked interfaces, in the simulator's seconds",
    );
    let on_its_clock = |samples: Vec<Sample>| {
        samples
            .into_iter()
            .map(|it| Sample {
                seconds: it.seconds * SPEED,
                ..it
            })
            .collect::<Vec<_>>()
    };
    let ours = line(
        "offramp",
        &on_its_clock(repeat(runs, SPEED, 1, "--yes").await),
    );
    line(
        "one at a time",
        &on_its_clock(repeat(1, SPEED, 1, "--yes --max-parallel 1").await),
    );
    // The critical path is the longest wait that no teardown can avoid. For the 200 interfaces that is the rate limit,
    // which lets 100 go at once and the other 100 at 5 a second.
    let critical_path = NAT_SECONDS.max(BALANCER_INTERFACE_SECONDS).max(100.0 / 5.0);
    at_most(
        &format!("times the critical path of {critical_path} s"),
        ours.seconds / critical_path,
        1.2,
    );

    heading(
        "Listing and planning that VPC, and one with ten times the resources, with no rate limit",
    );
    let once = line("once", &repeat(runs, 1e6, 1, "").await);
    let tenfold = line("tenfold", &repeat(runs, 1e6, 10, "").await);
    at_most("growth in time", tenfold.seconds / once.seconds, 10.0);
    at_most("growth in memory", tenfold.mebibytes / once.mebibytes, 10.0);
}

/// Each VPC has three zones, a load balancer and ten leaked interfaces. Every second cluster is alive.
async fn audit(runs: usize, vpcs: usize) -> Vec<Sample> {
    let aws = Aws::start(1e6, 0).await;
    for number in 0..vpcs {
        let mut state = aws.state();
        let mut vpc = state.network(&format!("c{number}"), &format!("fleet_c{number}"), 3);
        vpc.load_balancer(Kind::Balancer, vpc.network.service_tags(), None);
        for _ in 0..10 {
            vpc.leaked_interface();
        }
        if number % 2 == 0 {
            vpc.instance(vpc.network.kubernetes_tags());
        }
    }
    let mut samples = Vec::new();
    for _ in 0..runs {
        aws.state().served = 0;
        let (sample, _) = measure_to_exit(aws.leaks(&format!("--region {REGION}")), 3).await;
        let requests = aws.state().served as f64;
        samples.push(Sample { requests, ..sample });
    }
    samples
}

pub async fn leaks(runs: usize) {
    heading("An audit of one region, with no rate limit");
    let small = line("leaks, 20 VPCs", &audit(runs, 20).await);
    let large = line("leaks, 200 VPCs", &audit(runs, 200).await);
    at_most("growth in time", large.seconds / small.seconds, 10.0);
    at_most(
        "calls for each added VPC",
        (large.requests - small.requests) / 180.0,
        1.0,
    );
}
