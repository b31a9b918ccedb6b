//! Teardowns of randomly generated accounts. The generator knows who made each resource, and offramp has to work it
//! out.
//!
//! For each seed, a first teardown runs against a failing AWS and is killed, and a second one runs without faults. They
//! may change only what the generator allows, and delete only what the plan called owned. Whatever else they were
//! allowed to delete must be explained in the last answer. `OFFRAMP_ACCOUNTS` sets the number of seeds.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use offramp_tests::api::items;
use offramp_tests::aws::{ACCOUNT, Builder, Kind, Network, tags};
use offramp_tests::process::Process;

use super::{Account, entry};

const CLUSTER_TAG: &str = "kubernetes.io/cluster/fleet_dev=owned";
const PROVIDER_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/cluster/fleet_dev=owned";
const BALANCER_MARKS: [&str; 3] = [
    "kubernetes.io/cluster/fleet_dev=owned kubernetes.io/service-name=shop/web",
    "KubernetesCluster=fleet_dev kubernetes.io/service-name=shop/web",
    "elbv2.k8s.aws/cluster=fleet_dev",
];
const STRANGERS_TAGS: [&str; 7] = [
    "",
    "kubernetes.io/cluster/fleet_dev-2=owned kubernetes.io/service-name=shop/web",
    "kubernetes.io/cluster/fleet_dev=shared kubernetes.io/service-name=shop/web",
    "kubernetes.io/cluster/fleet_dev=shared elbv2.k8s.aws/cluster=fleet_dev",
    "kubernetes.io/cluster/dev=owned kubernetes.io/service-name=shop/web",
    "karpenter.sh/discovery=fleet_dev",
    "elbv2.k8s.aws/cluster=fleet_dev-2",
];
const NETWORK_IDS: [&str; 7] = [
    "vpc-",
    "subnet-",
    "igw-",
    "rtb-",
    "acl-",
    "nat-",
    "eipalloc-",
];

/// The truth about one thing that the generator has placed.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Cluster,
    /// The cluster's, and to be kept: data, or something that has a protection.
    ClusterButKept,
    /// The cluster made it, and somebody else depends on it.
    ClusterButServing,
    /// The cluster's only if the VPC is.
    Vpc,
    /// The cluster's only if the VPC is, and has no other tenant.
    VpcAlone,
    /// A person made it, and it has the cluster's tag. It goes only with `--trust-cluster-tags`.
    LookAlike,
    /// A look-alike that is part of the network. It goes only if the VPC is the cluster's too.
    LookAlikeNetwork,
    Stranger,
}

struct Placed {
    owner: Owner,
    /// It needs the VPC's routes.
    lives_in_vpc: bool,
}

fn pick<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn place_own(vpc: &mut Builder, random: &mut fastrand::Rng) -> Placed {
    let nodes = vpc.network.node_security_group.clone();
    let marks = tags(pick(random, &BALANCER_MARKS));
    let (owner, lives_in_vpc) = match random.u8(..9) {
        0 | 1 => {
            let balancer = vpc.load_balancer(Kind::Balancer, marks, Some(&nodes));
            register_own(vpc, random, &balancer);
            (Owner::Cluster, false)
        }
        2 => {
            vpc.load_balancer(Kind::Classic, vpc.network.service_tags(), Some(&nodes));
            (Owner::Cluster, false)
        }
        3 => {
            vpc.instance(vpc.network.karpenter_tags());
            (Owner::Cluster, false)
        }
        4 => {
            vpc.leaked_interface();
            (Owner::Vpc, false)
        }
        5 => {
            vpc.leaked_cilium_interface();
            (Owner::Vpc, false)
        }
        6 => {
            vpc.guardduty();
            (Owner::VpcAlone, false)
        }
        7 => {
            let protected = vpc.load_balancer(Kind::Balancer, marks, None);
            vpc.edit(&protected).is_protected = true;
            (Owner::ClusterButKept, true)
        }
        _ => {
            let kind = pick(random, &[Kind::Volume, Kind::Address, Kind::Peering]);
            vpc.add(kind, tags(PROVIDER_TAG), |_| {});
            (Owner::ClusterButKept, false)
        }
    };
    Placed {
        owner,
        lives_in_vpc,
    }
}

/// Nothing, the cluster's Node or pod, or what is left of a pod that has gone.
fn register_own(vpc: &mut Builder, random: &mut fastrand::Rng, balancer: &str) {
    match random.u8(..3) {
        0 => {}
        1 => vpc.register(balancer, "10.0.200.1", "unhealthy Target.Timeout"),
        _ => {
            let node = vpc.instance(vpc.network.karpenter_tags());
            let target = node_or_pod(vpc, random, node);
            vpc.register(balancer, &target, "healthy");
        }
    }
}

fn node_or_pod(vpc: &mut Builder, random: &mut fastrand::Rng, node: String) -> String {
    match random.u8(..3) {
        0 => node,
        1 => vpc.pod_on(&node),
        _ => vpc.pod_in_prefix_on(&node),
    }
}

/// A load balancer with all the cluster's marks, and a stranger as its target.
fn place_serving(vpc: &mut Builder, random: &mut fastrand::Rng) -> Placed {
    let kind = pick(random, &[Kind::Balancer, Kind::Balancer, Kind::Classic]);
    let their_tags = tags(pick(random, &STRANGERS_TAGS[..2]));
    let their_group = vpc.add(Kind::Group, their_tags.clone(), |it| {
        it.rule_description = "elbv2.k8s.aws/targetGroupBinding=shared".into()
    });
    let marks = match kind {
        Kind::Classic => vpc.network.service_tags(),
        _ => tags(pick(random, &BALANCER_MARKS)),
    };
    let balancer = vpc.load_balancer(kind, marks, Some(&their_group));
    let target = match random.u8(..5) {
        _ if kind == Kind::Classic => vpc.instance(their_tags),
        0 => "172.31.0.7".to_owned(),
        1 => format!("arn:aws:lambda:eu-west-1:{ACCOUNT}:function:f"),
        2 => vpc.load_balancer(Kind::Balancer, their_tags, None),
        _ => {
            let node = vpc.instance(their_tags);
            node_or_pod(vpc, random, node)
        }
    };
    vpc.register(&balancer, &target, "healthy");
    Placed {
        owner: Owner::ClusterButServing,
        lives_in_vpc: true,
    }
}

fn place_look_alike(vpc: &mut Builder, random: &mut fastrand::Rng) -> Placed {
    let mut owner = Owner::LookAlike;
    let mut lives_in_vpc = false;
    match random.u8(..6) {
        // What a person tagged.
        0 => {
            vpc.load_balancer(pick(random, &[Kind::Balancer, Kind::Classic]), tags(CLUSTER_TAG), None);
            lives_in_vpc = true;
        }
        1 => drop(vpc.add(pick(random, &[Kind::Group, Kind::TargetGroup]), tags(CLUSTER_TAG), |_| {})),
        2 => {
            vpc.nat_gateway(&vpc.network.subnets[0].clone(), tags(CLUSTER_TAG));
            owner = Owner::LookAlikeNetwork;
            lives_in_vpc = true;
        }
        // What the provider, the VPC CNI and EKS tagged without having made it.
        3 => drop(vpc.unattached_interface("", tags(&format!("{PROVIDER_TAG} {CLUSTER_TAG}")))),
        4 => drop(vpc.unattached_interface(
            "appliance",
            tags("cluster.k8s.amazonaws.com/name=fleet_dev node.k8s.amazonaws.com/instance_id=i-0dead0000"),
        )),
        _ => {
            vpc.instance(tags("aws:eks:cluster-name=fleet_dev"));
            lives_in_vpc = true;
        }
    }
    Placed {
        owner,
        lives_in_vpc,
    }
}

fn place_strangers(vpc: &mut Builder, random: &mut fastrand::Rng) -> Placed {
    let their_tags = tags(pick(random, &STRANGERS_TAGS));
    let choice = random.u8(..4);
    match choice {
        0 => vpc.load_balancer(Kind::Balancer, their_tags, None),
        1 => vpc.instance(their_tags),
        2 => vpc.service_interface("AWS Lambda VPC ENI-f"),
        _ => vpc.add(
            pick(random, &[Kind::Group, Kind::TargetGroup, Kind::Volume]),
            their_tags,
            |_| {},
        ),
    };
    Placed {
        owner: Owner::Stranger,
        lives_in_vpc: choice < 3,
    }
}

/// Returns the target, and the ids that offramp may change.
fn generate(
    account: &Account,
    random: &mut fastrand::Rng,
    trusts_tags: bool,
) -> (Network, BTreeSet<String>) {
    let mut state = account.aws.state();
    // An earlier cluster of the same name, in a VPC of its own.
    state.network("dev", "fleet_dev", 1);
    let owns_vpc = random.u8(..4) > 0;
    let (cluster, eks) = if owns_vpc {
        ("dev", "fleet_dev")
    } else {
        ("landlord", "landlord")
    };
    let host = state.network(cluster, eks, random.usize(1..3));
    let mut may_change = if owns_vpc { host.made } else { Vec::new() };
    let network = Network {
        cluster: "dev".into(),
        kubernetes_name: "fleet_dev".into(),
        ..host.network
    };
    // This gives the cluster's name to a borrowed VPC too, so that it does not pass for mistyped.
    let mut vpc = state.within(&network);
    may_change.push(vpc.add(Kind::Group, vpc.network.provider_tags(), |_| {}));

    let mut network_is_needed = false;
    let mut has_tenant = false;
    let mut only_without_tenant = Vec::new();
    for _ in 0..random.usize(3..9) {
        let mut vpc = state.within(&network);
        let placed = match random.u8(..12) {
            0 => place_strangers(&mut vpc, random),
            3 => place_serving(&mut vpc, random),
            1 | 2 => place_look_alike(&mut vpc, random),
            _ => place_own(&mut vpc, random),
        };
        let goes = match placed.owner {
            Owner::Cluster => true,
            Owner::Vpc | Owner::VpcAlone => owns_vpc,
            Owner::LookAlike => trusts_tags,
            Owner::LookAlikeNetwork => trusts_tags && owns_vpc,
            Owner::ClusterButKept | Owner::ClusterButServing | Owner::Stranger => false,
        };
        let stays_in_vpc = placed.lives_in_vpc && !goes;
        network_is_needed |= stays_in_vpc;
        has_tenant |= stays_in_vpc && placed.owner != Owner::ClusterButKept;
        match placed.owner {
            Owner::VpcAlone if goes => only_without_tenant.push(vpc.made),
            _ if goes => may_change.extend(vpc.made),
            _ => {}
        }
    }
    if network_is_needed {
        may_change.retain(|id| !NETWORK_IDS.iter().any(|start| id.starts_with(start)));
    }
    // A person who knows the reclaim policies names the volumes that may go.
    let volumes: Vec<_> = (0..random.usize(..5))
        .map(|_| state.within(&network).random_volume(random))
        .collect();
    may_change.extend(volumes.into_iter().filter(|it| it.may_go).map(|it| it.id));
    if !has_tenant {
        may_change.extend(only_without_tenant.concat());
    }
    (network, may_change.into_iter().collect())
}

/// Returns whether the teardown finished.
async fn check_generated_account(seed: u64) -> bool {
    let account = Account::new(seed).await;
    let mut random = fastrand::Rng::with_seed(seed);
    let trusts_tags = seed.is_multiple_of(3);
    let (network, may_change) = generate(&account, &mut random, trusts_tags);
    let volumes = may_change.iter().filter(|id| id.starts_with("vol-"));
    let volumes: Vec<_> = volumes.map(|id| format!("--delete-volume {id}")).collect();
    let volumes = volumes.join(" ");
    let arguments = format!(
        "{} --account {ACCOUNT} --terminate-instances {volumes} -o json {}",
        network.flags(),
        if trusts_tags {
            "--trust-cluster-tags"
        } else {
            ""
        }
    );
    let before = account.live();
    let plan = account.teardown(&arguments).await.json();
    assert!(
        account.touched().is_empty(),
        "seed {seed}: a plan changed something"
    );

    account.aws.state().fault_rate = 0.15;
    let deleting = format!("{arguments} --yes");
    let mut faulty = Process::start(
        account.aws.teardown(account.folder.path(), &deleting),
        account.folder.path().join("log"),
    );
    tokio::time::sleep(Duration::from_millis(random.u64(1000..6000))).await;
    faulty.kill();
    account.aws.state().fault_rate = 0.0;
    let answer = account.teardown(&deleting).await.json();

    let wrongly: Vec<_> = account.touched().difference(&may_change).cloned().collect();
    let wrongly: Vec<_> = wrongly.iter().map(|id| before.get(id)).collect();
    assert!(wrongly.is_empty(), "seed {seed}: changed {wrongly:?}");
    let after = account.live();
    for id in before.keys().filter(|id| !after.contains_key(*id)) {
        let planned = entry(&plan, id);
        assert!(
            planned["class"] == "RESOURCE_CLASS_OWNED",
            "seed {seed}: the plan did not foresee the loss of {planned}"
        );
    }
    let blockers = items(&answer["plan"]["blockers"]);
    let looks_alive = blockers
        .iter()
        .any(|it| it["reason"] == "BLOCKER_REASON_CLUSTER_ALIVE");
    for id in after.keys().filter(|id| may_change.contains(*id)) {
        let left = entry(&answer["plan"], id);
        let is_owned = left["class"] == "RESOURCE_CLASS_OWNED";
        let is_explained =
            left["class"] == "RESOURCE_CLASS_KEPT" || (is_owned && !blockers.is_empty());
        let could_go = is_owned
            && !looks_alive
            && items(&left["heldBy"]).is_empty()
            && (id.contains("targetgroup")
                || ["eni-", "i-", "vol-"]
                    .iter()
                    .any(|start| id.starts_with(start)));
        assert!(
            is_explained && !could_go,
            "seed {seed}: {left} remains, with {blockers:?}"
        );
    }
    answer["done"] == true
}

#[tokio::test]
async fn under_faults_only_what_the_plan_names_and_the_cluster_made_goes_and_the_rest_is_explained()
{
    let accounts = std::env::var("OFFRAMP_ACCOUNTS").map_or(30, |count| count.parse().unwrap());
    let finished: Vec<bool> = futures::stream::iter(0..accounts)
        .map(check_generated_account)
        .buffered(6)
        .collect()
        .await;
    assert!(
        finished.contains(&true) && finished.contains(&false),
        "the seeds must cover both endings"
    );
}
