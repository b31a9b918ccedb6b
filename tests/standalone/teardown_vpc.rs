//! `kubectl offramp teardown --vpc` against the strict simulator. No Kubernetes is involved.

use std::collections::{BTreeMap, BTreeSet};

use offramp_tests::aws::{ACCOUNT, Aws, Builder, Kind, Network, Resource, tags};
use offramp_tests::process::{Output, Process};
use offramp_tests::{eventually, process, tools};
use serde_json::Value;

struct Account {
    aws: Aws,
    folder: tempfile::TempDir,
}

impl Account {
    async fn new(seed: u64) -> Self {
        Self {
            aws: Aws::start(30.0, seed).await,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// A two-zone EKS VPC, and whatever `extras` adds to it.
    fn cluster<T>(&self, name: &str, extras: impl FnOnce(&mut Builder) -> T) -> (Network, T) {
        let mut state = self.aws.state();
        let mut builder = state.network(name, &format!("fleet_{name}"), 2);
        let extras = extras(&mut builder);
        (builder.network, extras)
    }

    async fn teardown(&self, arguments: &str) -> Output {
        process::run(self.aws.teardown(self.folder.path(), arguments)).await
    }

    fn live(&self) -> BTreeMap<String, Resource> {
        self.aws
            .state()
            .live()
            .map(|resource| (resource.id.clone(), resource.clone()))
            .collect()
    }

    fn touched(&self) -> BTreeSet<String> {
        self.aws
            .state()
            .changes
            .iter()
            .map(|call| call.target.clone())
            .collect()
    }
}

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
    let (network, volume) = account.cluster("prod", |vpc| {
        let (ours, nodes, made) = (
            vpc.network.kubernetes_tags(),
            vpc.network.node_group.clone(),
            vpc.network.provider_tags(),
        );
        vpc.load_balancer(Kind::Classic, ours.clone(), Some(&nodes));
        let protected = vpc.load_balancer(
            Kind::Balancer,
            tags("elbv2.k8s.aws/cluster=fleet_prod"),
            Some(&nodes),
        );
        vpc.edit(&protected).is_protected = true;
        // More than one batch of tags, attached to nothing.
        (0..22).for_each(|_| drop(vpc.add(Kind::TargetGroup, ours.clone(), |_| {})));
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
        vpc.add(Kind::Acl, made.clone(), |_| {});
        vpc.add(Kind::RouteTable, made, |it| it.parent = "igw-edge".into());
        vpc.add(Kind::Volume, ours, |_| {})
    });
    let called = || {
        account.aws.state().actions["lab"]
            .iter()
            .filter(|action| !action.starts_with("sts:"))
            .cloned()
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
    assert!(account.touched().is_empty());
    assert_eq!(called(), policy_actions("iam-policy-read-only.json"));

    account
        .teardown(&format!(
            "{} --yes --terminate-instances --delete-protected",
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
    assert_eq!(account.touched(), [leaked, network.node_group].into());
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
        let ours = vpc.network.kubernetes_tags();
        (
            vpc.leaked_interface(),
            vpc.load_balancer(Kind::Classic, ours.clone(), None),
            vpc.add(Kind::Group, ours, |_| {}),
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
async fn a_wrong_target_is_an_error_and_a_wildcard_is_only_text() {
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
            with(vpc, "*", "--region eu-west-1"),
            0,
            "0 owned resources, 0 kept",
        ),
        (
            with(
                vpc,
                "pro?",
                "--region eu-west-1 --eks-cluster-name fleet_pro?",
            ),
            0,
            "0 owned resources, 0 kept",
        ),
    ];
    for (arguments, code, words) in cases {
        account.teardown(&arguments).await.exits(code).says(words);
    }
    assert!(account.touched().is_empty());
}

/// Returns the target, and the ids that offramp may change. The generator knows them; the planner must work them out.
fn generate(account: &Account, random: &mut fastrand::Rng) -> (Network, BTreeSet<String>) {
    let mut state = account.aws.state();
    let (owns_vpc, mut has_tenant) = (random.u8(..4) > 0, false);
    state.network("dev", "fleet_dev", 1);
    let host = state.network(
        if owns_vpc { "dev" } else { "landlord" },
        if owns_vpc { "fleet_dev" } else { "landlord" },
        random.usize(1..3),
    );
    let (mut ours, network) = (
        if owns_vpc {
            host.made.clone()
        } else {
            Vec::new()
        },
        host.network.clone(),
    );
    let network = Network {
        cluster: "dev".into(),
        kubernetes_name: "fleet_dev".into(),
        ..network
    };
    let marks = [
        "kubernetes.io/cluster/fleet_dev=owned",
        "elbv2.k8s.aws/cluster=fleet_dev",
        "KubernetesCluster=fleet_dev",
    ];
    let foreign = [
        "kubernetes.io/cluster/fleet_dev-2=owned",
        "kubernetes.io/cluster/fleet_dev=shared",
        "",
        "karpenter.sh/discovery=fleet_dev",
        "kubernetes.io/cluster/dev=owned",
    ];
    let mut guardduty = Vec::new();
    for _ in 0..random.usize(3..9) {
        let (mut vpc, is_ours) = (state.within(&network), random.u8(..5) > 0);
        let marks = tags(if is_ours {
            marks[random.usize(..marks.len())]
        } else {
            foreign[random.usize(..foreign.len())]
        });
        let choice = random.u8(..9);
        let id = match choice {
            0 | 1 => vpc.load_balancer(
                [Kind::Balancer, Kind::Classic][usize::from(choice)],
                marks,
                Some(&network.node_group),
            ),
            2 => vpc.add(
                [Kind::Group, Kind::TargetGroup][random.usize(..2)],
                marks,
                |_| {},
            ),
            3 => vpc.leaked_interface(),
            4 => vpc.instance(marks),
            5 => vpc.add(
                [Kind::Volume, Kind::Address, Kind::Peering][random.usize(..3)],
                marks,
                |_| {},
            ),
            6 => vpc.load_balancer(Kind::Balancer, marks, None),
            7 if !is_ours => vpc.service_interface("AWS Lambda VPC ENI-f"),
            _ => vpc.guardduty(),
        };
        vpc.edit(&id).is_protected = choice == 6;
        match choice {
            0 | 1 | 2 | 4 if is_ours => ours.extend(vpc.made),
            3 if owns_vpc => ours.extend(vpc.made),
            _ if id.starts_with("vpce-") => guardduty.extend(vpc.made),
            _ => {}
        }
        has_tenant |= !is_ours && matches!(choice, 0 | 1 | 4 | 6 | 7);
    }
    if has_tenant {
        ours.retain(|id| {
            ![
                "vpc-",
                "subnet-",
                "igw-",
                "rtb-",
                "acl-",
                "nat-",
                "eipalloc-",
            ]
            .iter()
            .any(|network| id.starts_with(network))
        });
    } else if owns_vpc {
        ours.extend(guardduty);
    }
    (network, ours.into_iter().collect())
}

async fn check_generated_account(seed: u64) -> bool {
    let (account, mut random) = (Account::new(seed).await, fastrand::Rng::with_seed(seed));
    let (network, may_change) = generate(&account, &mut random);
    let arguments = format!(
        "{} --account {ACCOUNT} --terminate-instances -o json",
        network.flags()
    );
    account.teardown(&arguments).await;
    assert!(
        account.touched().is_empty(),
        "seed {seed}: a plan changed something"
    );

    account.aws.state().fault_rate = 0.15;
    let mut faulty = Process::start(
        account
            .aws
            .teardown(account.folder.path(), &format!("{arguments} --yes")),
        account.folder.path().join("log"),
    );
    tokio::time::sleep(std::time::Duration::from_millis(random.u64(1000..6000))).await;
    faulty.kill();
    account.aws.state().fault_rate = 0.0;
    let answer = account.teardown(&format!("{arguments} --yes")).await.json();

    let wrongly: Vec<_> = account.touched().difference(&may_change).cloned().collect();
    assert!(wrongly.is_empty(), "seed {seed}: changed {wrongly:?}");
    let (listed, blockers) = (
        offramp_tests::api::items(&answer["plan"]["resources"]),
        &answer["plan"]["blockers"],
    );
    for id in account.live().keys().filter(|id| may_change.contains(*id)) {
        let entry = listed
            .iter()
            .find(|entry| entry["id"] == *id)
            .unwrap_or_else(|| panic!("seed {seed}: {id} is not in {answer}"));
        let explained = entry["class"] == "RESOURCE_CLASS_KEPT"
            || (entry["class"] == "RESOURCE_CLASS_OWNED" && blockers.is_array());
        let could_go = entry["class"] == "RESOURCE_CLASS_OWNED"
            && entry["heldBy"].is_null()
            && (id.contains("targetgroup") || id.starts_with("eni-") || id.starts_with("i-"));
        assert!(
            explained && !could_go,
            "seed {seed}: {entry} remains, with {blockers}"
        );
    }
    answer["done"] == true
}

#[tokio::test]
async fn under_faults_nothing_foreign_or_kept_is_touched_and_the_rest_goes_or_is_explained() {
    use futures::StreamExt;
    let finished: Vec<bool> = futures::stream::iter(0..24)
        .map(check_generated_account)
        .buffered(6)
        .collect()
        .await;
    assert!(
        finished.contains(&true) && finished.contains(&false),
        "the seeds must cover both endings"
    );
}
