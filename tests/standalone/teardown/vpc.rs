//! The course of a teardown: its order, its rights, its interruptions and its errors.

use std::collections::BTreeSet;

use offramp_tests::aws::{ACCOUNT, Kind, Network, RegionAccess, tags};
use offramp_tests::process::Process;
use offramp_tests::{eventually, process, tools};
use serde_json::Value;

use super::Account;

/// offramp makes these calls only for a Cluster that the provider is deleting. These tests have no Cluster, so the
/// calls are added to those that they observe before comparing with the IAM policies.
const CALLS_FOR_A_CLUSTER: [&str; 5] = [
    "eks:DescribeCluster",
    "eks:DescribeFargateProfile",
    "eks:DescribeNodegroup",
    "eks:ListFargateProfiles",
    "eks:ListNodegroups",
];

fn policy_actions(file: &str) -> BTreeSet<String> {
    let policy: Value = serde_json::from_str(
        &std::fs::read_to_string(tools::repository().join("deploy").join(file)).unwrap(),
    )
    .unwrap();
    let statements = policy["Statement"].as_array().unwrap().iter();
    statements
        .flat_map(|statement| statement["Action"].as_array().unwrap())
        .map(|action| action.as_str().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn every_kind_of_leftover_goes_in_order_with_exactly_the_calls_of_the_iam_policies() {
    let account = Account::new(1).await;
    account.aws.state().page_size = 3;
    let (network, (volume, named)) = account.cluster("prod", |vpc| {
        let ours = vpc.network.service_tags();
        let nodes = vpc.network.node_security_group.clone();
        let made = vpc.network.provider_tags();
        vpc.load_balancer(Kind::Classic, ours.clone(), Some(&nodes));
        let protected = vpc.load_balancer(
            Kind::Balancer,
            tags("elbv2.k8s.aws/cluster=fleet_prod"),
            Some(&nodes),
        );
        vpc.edit(&protected).is_protected = true;
        // Tags are read 20 resources at a time, so these unused target groups take more than one batch.
        for _ in 0..22 {
            vpc.add(Kind::TargetGroup, ours.clone(), |_| {});
        }
        let of_eks = vpc.add(Kind::Group, tags("aws:eks:cluster-name=fleet_prod"), |it| {
            it.rules = [vec![nodes.clone()], vec![nodes.clone()]]
        });
        vpc.edit(&nodes).rules[1].push(of_eks);
        vpc.leaked_interface();
        vpc.guardduty();
        vpc.instance(tags(
            "kubernetes.io/cluster/fleet_prod=owned karpenter.sh/nodepool=default",
        ));
        vpc.add(Kind::EgressGateway, made.clone(), |_| {});
        vpc.add(Kind::Acl, vpc.network.kubernetes_tags(), |_| {});
        vpc.add(Kind::RouteTable, made, |it| it.parent = "igw-edge".into());
        (vpc.add(Kind::Volume, ours, |_| {}), vpc.csi_volume("pvc-1"))
    });
    account.aws.state().eks_clusters = vec!["fleet_prod".into()];
    let called = || {
        account.aws.state().actions["lab"]
            .iter()
            .filter(|action| !action.starts_with("sts:"))
            .cloned()
            .chain(CALLS_FOR_A_CLUSTER.map(String::from))
            .collect::<BTreeSet<_>>()
    };

    account
        .teardown(&network.flags())
        .await
        .exits(3)
        .says("the cluster looks alive")
        .says("[kept]")
        .says("20 GiB");
    account
        .teardown(&format!("{} --graph", network.flags()))
        .await
        .says("digraph teardown");
    account
        .teardown(&format!("{} --yes", network.flags()))
        .await
        .exits(3)
        .says("ClusterAlive");
    process::run(account.aws.leaks("--all-regions"))
        .await
        .exits(0);
    assert!(account.touched().is_empty());
    assert_eq!(called(), policy_actions("iam-policy-read-only.json"));

    account
        .teardown(&format!(
            "{} --yes --terminate-instances --delete-protected --trust-cluster-tags --delete-volume {named}",
            network.flags()
        ))
        .await
        .exits(0)
        .says("Done");
    assert_eq!(account.live().into_keys().collect::<Vec<_>>(), [volume]);
    assert_eq!(called(), policy_actions("iam-policy-delete.json"));
    let changes = account.aws.state().changes.clone();
    assert_eq!(changes[0].action, "TerminateInstances");
    // Two groups that name each other race, and one may lose once. Nothing else is tried before its time.
    assert!(
        changes.iter().all(|call| call
            .error
            .is_none_or(|code| code.ends_with("NotFound") || call.action == "DeleteSecurityGroup")),
        "{changes:#?}"
    );
}

#[tokio::test]
async fn a_foreign_database_is_named_and_keeps_its_network() {
    let account = Account::new(2).await;
    let (network, (database, leaked, guardduty)) = account.cluster("prod", |vpc| {
        (
            vpc.service_interface("RDSNetworkInterface"),
            vpc.leaked_interface(),
            vpc.guardduty(),
        )
    });
    let subnet = account.live()[&database].subnets[0].clone();

    let output = account
        .teardown(&format!("{} --yes", network.flags()))
        .await
        .exits(3);
    output
        .says(&format!(
            "{} ← {subnet} ← {database} ← RDS (foreign): delete or move the database",
            network.vpc
        ))
        .says("made by GuardDuty");
    assert_eq!(
        account.touched(),
        [leaked, network.node_security_group].into()
    );
    assert!(account.aws.state().has(&guardduty));
}

#[tokio::test]
async fn an_earlier_cluster_of_the_same_name_keeps_its_vpc_and_addresses() {
    let account = Account::new(3).await;
    let (_, unattached) = account.cluster("x", |vpc| {
        vpc.add(Kind::Address, vpc.network.provider_tags(), |_| {})
    });
    let earlier = account.live();
    let (network, ()) = account.cluster("x", |_| {});

    account
        .teardown(&format!("{} --yes", network.flags()))
        .await
        .exits(0)
        .says(&unattached)
        .says("nothing ties it to this VPC");
    assert_eq!(account.live(), earlier);
}

#[tokio::test]
async fn a_teardown_that_is_killed_still_releases_its_addresses() {
    let account = Account::new(4).await;
    let (network, ()) = account.cluster("prod", |_| {});
    let arguments = format!("{} --yes", network.flags());
    let mut first = Process::start(
        account.aws.teardown(account.folder.path(), &arguments),
        account.folder.path().join("log"),
    );
    eventually("both NAT gateways are going", async || {
        account
            .live()
            .values()
            .filter(|it| it.state == "deleting")
            .count()
            == 2
    })
    .await;
    first.kill();
    eventually("nothing in AWS ties the addresses to the VPC", async || {
        account.live().values().all(|it| it.kind != Kind::Nat)
    })
    .await;

    account.teardown(&arguments).await.exits(0);
    assert!(account.live().is_empty());
}

#[tokio::test]
async fn a_missing_iam_action_is_named_and_the_rest_goes_on() {
    let account = Account::new(5).await;
    let (network, (leaked, balancer, retagged)) = account.cluster("prod", |vpc| {
        let ours = vpc.network.service_tags();
        (
            vpc.leaked_interface(),
            vpc.load_balancer(Kind::Classic, ours.clone(), None),
            vpc.add(Kind::Group, ours, |it| it.label = "k8s-elb-b2".into()),
        )
    });
    account.aws.state().denied = ["ec2:DeleteNetworkInterface", "ec2:DescribeVpnGateways"]
        .map(String::from)
        .into();
    let mut first = account.aws.teardown(
        account.folder.path(),
        &format!("{} --yes --timeout 1s", network.flags()),
    );
    account
        .aws
        .state()
        .denied
        .insert("ec2:DescribeInstances".into());
    first.arg("--account").arg(ACCOUNT);
    process::run(first)
        .await
        .exits(3)
        .says("cannot be shown to be dead");
    assert!(account.touched().is_empty());

    account.aws.state().denied.remove("ec2:DescribeInstances");
    account
        .aws
        .state()
        .retag_after_listing
        .insert(retagged.clone());
    let output = account
        .teardown(&format!("{} --yes", network.flags()))
        .await
        .exits(3);
    output
        .says("Allow ec2:DeleteNetworkInterface")
        .says("Allow ec2:DescribeVpnGateways")
        .says("incomplete");
    assert!(account.aws.state().has(&leaked) && !account.aws.state().has(&balancer));
    assert!(
        !account.touched().contains(&retagged),
        "ownership is checked again before each delete"
    );
}

#[tokio::test]
async fn a_wrong_target_or_a_mistyped_name_is_an_error_and_a_wildcard_is_only_text() {
    let account = Account::new(6).await;
    let (network, _) = account.cluster("prod", |vpc| {
        vpc.add(Kind::Volume, vpc.network.kubernetes_tags(), |_| {})
    });
    let with = |vpc: &str, name: &str, more: &str| {
        format!("--yes --vpc {vpc} --cluster-name {name} {more}")
    };
    let vpc = &network.vpc;
    let cases = [
        (
            with("vpc-*", "prod", "--region eu-west-1"),
            2,
            "is not a VPC id",
        ),
        (
            with(vpc, "prod", "--region example.test/"),
            2,
            "is not a region",
        ),
        (
            with(vpc, "prod", "--region us-east-1"),
            1,
            "does not exist in account 111111111111, region us-east-1",
        ),
        (
            with(vpc, "prod", "--region eu-west-1 --account 222222222222"),
            1,
            "the credentials are for account 111111111111",
        ),
        (
            with(
                "vpc-00000fff",
                "prod",
                "--region EU-West-1 --account 111111111111",
            ),
            0,
            "Done: 0 resources",
        ),
        (
            with(vpc, "prod", "--region us-east-1 --account 111111111111"),
            1,
            "is in eu-west-1, not in us-east-1",
        ),
        (
            with(vpc, "*", "--region eu-west-1"),
            1,
            "the names on it are fleet_prod, prod",
        ),
        (
            with(
                vpc,
                "pro?",
                "--region eu-west-1 --eks-cluster-name fleet_pro?",
            ),
            1,
            "the names on it are fleet_prod, prod",
        ),
        (
            with(
                vpc,
                "prdo",
                "--region eu-west-1 --eks-cluster-name fleet_prod",
            ),
            1,
            r#"name the Cluster "prod" with the EKS cluster "fleet_prod""#,
        ),
        (
            with(
                vpc,
                "prod",
                "--region eu-west-1 --eks-cluster-name fleet_prdo",
            ),
            1,
            r#"name the Cluster "prod" with the EKS cluster "fleet_prod""#,
        ),
    ];
    for (arguments, code, words) in cases {
        account.teardown(&arguments).await.exits(code).says(words);
    }
    assert!(account.touched().is_empty());
}

#[tokio::test]
async fn a_vpc_counts_as_gone_only_if_no_region_has_it_or_it_was_seen_in_this_one() {
    let account = Account::new(13).await;
    let (network, ()) = account.cluster("prod", |_| {});
    let flags = format!("--account {ACCOUNT}");
    let set = |region: &str, access| {
        account
            .aws
            .state()
            .regions
            .insert(region.to_owned(), access)
    };
    set("ap-east-1", RegionAccess::Disabled);
    set("us-east-1", RegionAccess::Open);
    let mistaken = Network {
        region: "us-east-1".into(),
        ..network.clone()
    };
    let plan = account
        .teardown(&format!("{} {flags}", mistaken.flags()))
        .await;
    plan.exits(1).says("is in eu-west-1, not in us-east-1");

    set("eu-west-1", RegionAccess::Denied);
    let output = account.delete(&mistaken, &flags).await;
    output.exits(1).says("may be in eu-west-1");

    set("eu-west-1", RegionAccess::Open);
    set("sa-east-1", RegionAccess::Denied);
    account.delete(&network, &flags).await.exits(0);
    let again = account.delete(&network, &flags).await;
    again.exits(0).says("so it is gone");

    set("sa-east-1", RegionAccess::Open);
    let output = account.delete(&mistaken, &flags).await;
    output.exits(0).says("is in no other region");
}

#[tokio::test]
async fn a_finished_teardown_of_a_borrowed_vpc_can_be_run_again() {
    let account = Account::new(7).await;
    let (network, ()) = account.users_vpc("", |_| {});
    account
        .delete(&network, "")
        .await
        .exits(0)
        .says("1 resource deleted");
    account
        .delete(&network, "")
        .await
        .exits(0)
        .says("0 resources deleted");
}

#[tokio::test]
async fn a_policy_from_before_dhcp_options_were_listed_still_finishes() {
    let account = Account::new(8).await;
    let (network, ()) = account.cluster("prod", |_| {});
    account.aws.state().denied = ["ec2:DescribeDhcpOptions".to_owned()].into();
    account.delete(&network, "").await.exits(0);
    assert!(account.live().is_empty());
}

#[tokio::test]
async fn a_rule_that_holds_a_group_is_named_with_the_command_that_revokes_it() {
    let account = Account::new(9).await;
    let (network, database) = account.users_vpc("", |vpc| {
        let nodes = vpc.network.node_security_group.clone();
        vpc.add(Kind::Group, tags(""), |it| {
            it.label = "orders-db".into();
            it.rules[0].push(nodes);
        })
    });
    let nodes = &network.node_security_group;
    let output = account.delete(&network, "").await.exits(3);
    assert!(
        !output.stdout.contains("delete or move"),
        "{}",
        output.stdout
    );
    output
        .says(&format!(
            r#"{nodes} ← the ingress rule for tcp 1-2 in {database} (foreign, named "orders-db")"#
        ))
        .says(&format!(
            "aws ec2 revoke-security-group-ingress --region eu-west-1 --group-id {database} \
             --ip-permissions 'IpProtocol=tcp,FromPort=1,ToPort=2,UserIdGroupPairs=[{{GroupId={nodes}}}]'"
        ));
    assert!(account.touched().is_empty());
}

#[tokio::test]
async fn an_interface_that_load_balancing_detached_and_forgot_goes_after_a_wait() {
    let account = Account::new(10).await;
    let (network, forgotten) = account.cluster("prod", |vpc| {
        let interface = vpc.unattached_interface("ELB a1b2c3", tags(""));
        vpc.edit(&interface).flavour = "amazon-elb".into();
        interface
    });
    let plan = account.plan(&network, "").await;
    super::assert_judged(&plan, &forgotten, "OWNED", "after a wait");
    account.delete(&network, "").await.exits(0);
    assert!(account.live().is_empty());
    let changes = account.aws.state().changes.clone();
    let deletion = changes
        .iter()
        .find(|call| call.target == forgotten)
        .unwrap();
    assert!(
        deletion.time >= 60.0,
        "AWS gets a minute first: {deletion:?}"
    );
}

#[tokio::test]
async fn a_teardown_that_waits_without_end_asks_aws_ever_less_often() {
    let account = Account::new(11).await;
    let (network, ()) = account.users_vpc("", |vpc| {
        vpc.add(Kind::Endpoint, vpc.network.provider_tags(), |it| {
            it.state = "deleting".into()
        });
        let instance = vpc.instance(vpc.network.karpenter_tags());
        vpc.edit(&instance).state = "shutting-down".into();
    });
    // The timeout is 600 poll intervals. Each listing is about 22 calls, so without a back-off there would be
    // thousands.
    let flags = format!(
        "{} --yes --timeout 30s --poll-interval 50ms",
        network.flags()
    );
    account
        .teardown(&flags)
        .await
        .exits(3)
        .says("AWS is removing it");
    let served = account.aws.state().served;
    assert!(served < 22 * 80, "{served} calls");
}

#[tokio::test]
async fn silence_from_sts_is_a_passing_error_and_missing_credentials_are_not() {
    let account = Account::new(12).await;
    let (network, ()) = account.cluster("prod", |_| {});
    let command = || {
        account
            .aws
            .teardown(account.folder.path(), &network.flags())
    };

    let mut unanswered = command();
    unanswered.env(
        "AWS_ENDPOINT_URL_STS",
        format!("http://127.0.0.1:{}", process::free_port()),
    );
    let output = process::run(unanswered).await.exits(1);
    assert!(
        !output.stderr.contains("identity does not work"),
        "{}",
        output.stderr
    );
    output
        .says("sts:GetCallerIdentity got NoAnswer")
        .says("It is tried again");

    let mut without_keys = command();
    without_keys
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY");
    process::run(without_keys)
        .await
        .exits(1)
        .says("the AWS identity does not work");
}
