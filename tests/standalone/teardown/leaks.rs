//! The audit of an account.

use offramp_tests::api::items;
use offramp_tests::aws::{ACCOUNT, Kind, RegionAccess, tags};
use offramp_tests::process::{self, Output};
use serde_json::Value;

use super::{Account, entry};

impl Account {
    pub(super) async fn leaks(&self, arguments: &str) -> Output {
        process::run(self.aws.leaks(arguments)).await
    }

    pub(super) async fn audit(&self) -> Value {
        self.leaks("--region eu-west-1 -o json").await.json()
    }
}

/// `vpc` is empty for what is outside any VPC.
#[track_caller]
pub(super) fn found<'a>(audit: &'a Value, name: &str, vpc: &str) -> &'a Value {
    let is_it = |it: &&Value| {
        it["scope"]["clusterName"] == name && it["scope"]["vpcId"].as_str().unwrap_or("") == vpc
    };
    let cluster = items(&audit["clusters"]).iter().find(is_it);
    cluster.unwrap_or_else(|| panic!("no {name} in {vpc:?}: {audit:#}"))
}

#[track_caller]
pub(super) fn assert_state(cluster: &Value, liveness: &str, reason: &str) {
    assert!(
        cluster["liveness"] == format!("LIVENESS_{liveness}")
            && cluster["reasons"].to_string().contains(reason),
        "expected {liveness} and {reason:?}: {cluster:#}"
    );
    let command = cluster["teardownCommand"].as_str().unwrap_or("");
    assert!(liveness == "DEAD" || command.is_empty(), "{cluster:#}");
    let covered = items(&cluster["cleanups"])
        .iter()
        .flat_map(|it| items(&it["resourceIds"]));
    let expected = if liveness == "DEAD" {
        items(&cluster["resources"]).len()
    } else {
        0
    };
    assert_eq!(covered.count(), expected, "{cluster:#}");
}

#[tokio::test]
async fn a_dead_cluster_is_found_with_its_costs_and_a_command_that_works_as_printed() {
    let account = Account::new(30).await;
    let (dead, (address, volume)) = account.cluster("old", |vpc| {
        vpc.leaked_interface();
        (
            vpc.add(Kind::Address, vpc.network.provider_tags(), |_| {}),
            vpc.add(Kind::Volume, vpc.network.kubernetes_tags(), |_| {}),
        )
    });
    let (living, _) = account.cluster("new", |vpc| vpc.instance(vpc.network.kubernetes_tags()));

    let audit = account.audit().await;
    assert_eq!(items(&audit["clusters"]).len(), 2);
    assert_state(
        found(&audit, "new", &living.vpc),
        "ALIVE",
        "it has 1 instance",
    );
    let leak = found(&audit, "old", &dead.vpc);
    assert_state(leak, "DEAD", "no instance has its tags");
    assert!(
        entry(leak, &address)["costsMoney"] == true && entry(leak, &volume)["costsMoney"] == true
    );
    assert!(entry(leak, &dead.vpc)["costsMoney"] != true);

    let output = account.leaks("--region EU-West-1").await.exits(3);
    let output = output
        .says(&format!("$ Volume {volume}"))
        .says("AWS charges for 6 of them");
    let commands: Vec<_> = output
        .stdout
        .lines()
        .filter_map(|line| line.trim().strip_prefix("kubectl offramp teardown "))
        .collect();
    assert_eq!(commands, [format!("{} --account {ACCOUNT}", dead.flags())]);
    account
        .teardown(commands[0])
        .await
        .exits(0)
        .says("Nothing was changed");
    assert!(account.touched().is_empty());

    account
        .leaks("--region eu-west-1 --cluster-name fleet_new")
        .await
        .exits(0);
}

#[tokio::test]
async fn a_name_that_was_used_again_is_judged_in_each_vpc_by_itself() {
    let account = Account::new(31).await;
    let (earlier, ()) = account.cluster("x", |_| {});
    let (current, volume) = account.cluster("x", |vpc| {
        vpc.service_interface("Amazon EKS fleet_x");
        vpc.add(Kind::Volume, vpc.network.kubernetes_tags(), |_| {})
    });
    let (only_listed, ()) = account.cluster("y", |_| {});
    account.aws.state().eks_clusters = vec!["fleet_x".into(), "fleet_y".into()];

    let audit = account.audit().await;
    assert_state(
        found(&audit, "x", &earlier.vpc),
        "DEAD",
        "no EKS control plane",
    );
    assert_state(
        found(&audit, "x", &current.vpc),
        "ALIVE",
        "fleet_x has interfaces",
    );
    assert_state(
        found(&audit, "y", &only_listed.vpc),
        "ALIVE",
        "fleet_y exists",
    );
    let outside = found(&audit, "fleet_x", "");
    assert_state(outside, "ALIVE", "fleet_x exists");
    entry(outside, &volume);
}

#[tokio::test]
async fn leaks_in_a_borrowed_vpc_and_outside_any_vpc_are_found() {
    let account = Account::new(32).await;
    let (host, (balancer, volume)) = account.cluster("host", |vpc| {
        let nodes = vpc.network.node_security_group.clone();
        let instance = vpc.instance(vpc.network.kubernetes_tags());
        vpc.edit(&instance).groups.push(nodes.clone());
        vpc.add(Kind::Balancer, tags("elbv2.k8s.aws/cluster=bare"), |_| {});
        // The host's own controller, under a name that nothing else has.
        vpc.load_balancer(
            Kind::Balancer,
            tags("elbv2.k8s.aws/cluster=alias"),
            Some(&nodes),
        );
        vpc.add(
            Kind::Subnet,
            tags("kubernetes.io/cluster/visitor=shared"),
            |_| {},
        );
        (
            vpc.load_balancer(Kind::Balancer, tags("elbv2.k8s.aws/cluster=guest"), None),
            vpc.add(
                Kind::Volume,
                tags("kubernetes.io/cluster/long-gone=owned"),
                |_| {},
            ),
        )
    });
    let audit = account.audit().await;
    assert_eq!(items(&audit["clusters"]).len(), 5);
    assert_state(
        found(&audit, "bare", &host.vpc),
        "UNKNOWN",
        "only an add-on",
    );
    assert_state(
        found(&audit, "alias", &host.vpc),
        "UNKNOWN",
        "admits traffic",
    );
    let guest = found(&audit, "guest", &host.vpc);
    assert_state(guest, "DEAD", "no instance");
    assert!(
        guest["ownsVpc"] != true && entry(guest, &balancer)["maker"] == "load balancer controller"
    );
    let outside = found(&audit, "long-gone", "");
    assert_state(outside, "DEAD", "no instance");
    entry(outside, &volume);
}

#[tokio::test]
async fn nothing_is_concluded_from_a_listing_that_fails() {
    let account = Account::new(33).await;
    let (network, ()) = account.cluster("old", |_| {});
    account.aws.state().denied = ["ec2:DescribeInstances".to_owned()].into();
    assert_state(
        found(&account.audit().await, "old", &network.vpc),
        "UNKNOWN",
        "instances could not be listed",
    );
    account
        .leaks("--region eu-west-1")
        .await
        .exits(1)
        .says("Allow ec2:DescribeInstances");

    account.aws.state().denied = ["ec2:DescribeVolumes".to_owned()].into();
    account
        .leaks("--region eu-west-1")
        .await
        .exits(3)
        .says("Allow ec2:DescribeVolumes");
}

#[tokio::test]
async fn a_region_that_is_disabled_or_denied_is_named_and_stops_no_other() {
    let account = Account::new(34).await;
    let regions = [
        ("ap-east-1", RegionAccess::Disabled),
        ("sa-east-1", RegionAccess::Denied),
        ("us-west-2", RegionAccess::Open),
    ];
    account
        .aws
        .state()
        .regions
        .extend(regions.map(|(name, access)| (name.to_owned(), access)));
    account
        .leaks("--all-regions")
        .await
        .exits(1)
        .says("sa-east-1: could not be read");

    account.aws.state().network_in("us-west-2", "old", "old", 1);
    let output = account.leaks("--all-regions").await.exits(3);
    output
        .says("ap-east-1: disabled")
        .says("--region us-west-2");
    let output = account
        .leaks("--region ap-east-1 --region us-west-2")
        .await
        .exits(3);
    output.says("ap-east-1: could not be read");

    account
        .leaks("--region ap-east-1")
        .await
        .exits(1)
        .says("cannot read ap-east-1");
    account
        .leaks("--region example.test/")
        .await
        .exits(2)
        .says("is not a region");
    account.leaks("").await.exits(2).says("has no region");
    let mut from_environment = account.aws.leaks("");
    from_environment.env("AWS_REGION", "us-west-2");
    process::run(from_environment).await.exits(3);
}

#[tokio::test]
async fn calls_grow_with_the_pages_and_not_with_the_vpcs() {
    let account = Account::new(35).await;
    let mut calls = Vec::new();
    for names in [0..1, 1..15] {
        for number in names {
            account.cluster(&format!("c{number}"), |vpc| {
                vpc.instance(vpc.network.karpenter_tags());
                vpc.load_balancer(Kind::Balancer, vpc.network.service_tags(), None)
            });
            account
                .aws
                .state()
                .eks_clusters
                .push(format!("fleet_c{number}"));
            account.cluster(&format!("dead{number}"), |_| {});
        }
        account.aws.state().served = 0;
        account.audit().await;
        calls.push(account.aws.state().served);
    }
    assert_eq!(calls[0], calls[1]);

    // Only the targets of a cluster with no instance are read.
    account.cluster("leaky", |vpc| {
        vpc.load_balancer(Kind::Balancer, vpc.network.service_tags(), None)
    });
    account.aws.state().served = 0;
    account.audit().await;
    assert_eq!(account.aws.state().served, calls[0] + 1);
}

#[tokio::test]
async fn a_hostile_name_stays_one_word_in_the_printed_command() {
    let account = Account::new(36).await;
    let name = "-x; touch $(pwned) 'a";
    account.users_vpc("", |vpc| {
        let hostile = [("elbv2.k8s.aws/cluster".to_owned(), name.to_owned())];
        vpc.add(Kind::TargetGroup, hostile.into(), |_| {})
    });
    let audit = account.audit().await;
    let cluster = items(&audit["clusters"])
        .iter()
        .find(|it| it["scope"]["clusterName"] == name);
    let printed = cluster.unwrap()["teardownCommand"].as_str().unwrap();

    let program = offramp_tests::tools::program("kubectl-offramp");
    let mut shell = process::command("/bin/sh");
    shell
        .envs(account.aws.environment())
        .env("XDG_STATE_HOME", account.folder.path())
        .current_dir(account.folder.path())
        .arg("-c")
        .arg(printed.replacen("kubectl offramp", program.to_str().unwrap(), 1));
    process::run(shell).await.exits(0).says("1 owned resource");
}
