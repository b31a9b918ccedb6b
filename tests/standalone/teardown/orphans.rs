//! What an audit makes of instances that have outlived their cluster, and of networks that other tools made.

use offramp_tests::api::items;
use offramp_tests::aws::{ACCOUNT, Builder, Kind, Network, tags};

use super::leaks::{assert_state, found};
use super::{Account, cleanup, entry};

impl Account {
    /// A two-zone network all of whose parts have `marks` and no other tag.
    fn network_marked<T>(
        &self,
        name: &str,
        marks: &str,
        extras: impl FnOnce(&mut Builder) -> T,
    ) -> (Network, T) {
        let mut state = self.aws.state();
        let mut vpc = state.network(name, name, 2);
        for id in vpc.made.clone() {
            let part = vpc.edit(&id);
            if !part.tags.is_empty() {
                part.tags = tags(marks);
            }
        }
        let extras = extras(&mut vpc);
        (vpc.network, extras)
    }

    fn first(&self, kind: Kind, network: &Network) -> String {
        self.live()
            .into_values()
            .find(|it| it.kind == kind && it.vpc == network.vpc)
            .unwrap()
            .id
    }
}

#[tokio::test]
async fn an_instance_that_has_outlived_its_eks_cluster_is_a_leak() {
    let account = Account::new(70).await;
    let (network, (instance, volume)) = account.cluster("old", |vpc| {
        let instance = vpc.instance(vpc.network.karpenter_tags());
        let nodes = vpc.network.node_security_group.clone();
        let balancer = vpc.load_balancer(Kind::Balancer, vpc.network.service_tags(), Some(&nodes));
        vpc.register(&balancer, &instance, "healthy");
        vpc.edit(&instance).groups.push(nodes);
        let volume = vpc.csi_volume("data");
        vpc.edit(&volume).parent = instance.clone();
        (instance, volume)
    });
    account
        .leaks("--region eu-west-1")
        .await
        .exits(3)
        .says(&format!("$ Instance {instance}"))
        .says("may still be serving");
    let audit = account.audit().await;
    let leak = found(&audit, "old", &network.vpc);
    assert_state(leak, "DEAD", "the EKS cluster fleet_old is gone");
    assert_eq!(cleanup(leak, &volume), &leak["cleanups"][1]);
    for cleanup in items(&leak["cleanups"]) {
        account.follow(&cleanup["command"]).await.exits(0);
    }
    assert!(account.live().is_empty());
}

#[tokio::test]
async fn an_instance_is_no_orphan_while_its_control_plane_may_exist() {
    const KARPENTER: &str =
        "kubernetes.io/cluster/prod=owned karpenter.sh/nodepool=default eks:eks-cluster-name=prod";
    let joined = format!("{KARPENTER} aws:eks:cluster-name=prod");
    let control_plane =
        "kubernetes.io/cluster/prod=owned sigs.k8s.io/cluster-api-provider-aws/role=control-plane";
    let cases: [(&[&str], _, _, _); 7] = [
        (&[&joined], "", "DEAD", "is gone"),
        (&[&joined], "listed", "ALIVE", "prod exists"),
        (&[&joined], "elsewhere", "UNKNOWN", "in another VPC"),
        (&[&joined], "denied", "UNKNOWN", "could not be listed"),
        (&[&joined, control_plane], "", "ALIVE", "2 instances"),
        (
            &["aws:eks:cluster-name=prod kubernetes.io/cluster/prod=shared"],
            "",
            "ALIVE",
            "1 instance",
        ),
        (
            &[KARPENTER],
            "",
            "UNKNOWN",
            "either gone or outside this VPC",
        ),
    ];
    for (instances, eks, liveness, reason) in cases {
        let account = Account::new(71).await;
        let (network, ()) = account.users_vpc("", |vpc| {
            instances
                .iter()
                .for_each(|marks| drop(vpc.instance(tags(marks))))
        });
        if eks == "elsewhere" {
            account.users_vpc("", |vpc| vpc.service_interface("Amazon EKS prod"));
        }
        match eks {
            "listed" | "elsewhere" => account.aws.state().eks_clusters.push("prod".into()),
            "denied" => account.aws.state().denied = ["eks:ListClusters".to_owned()].into(),
            _ => {}
        }
        assert_state(
            found(&account.audit().await, "prod", &network.vpc),
            liveness,
            reason,
        );
    }
}

#[tokio::test]
async fn an_auto_scaling_group_goes_before_the_teardown_that_it_would_stop() {
    let account = Account::new(72).await;
    let marks = tags("aws:eks:cluster-name=fleet_old aws:autoscaling:groupName=workers");
    let (network, _) = account.cluster("old", |vpc| {
        [vpc.instance(marks.clone()), vpc.instance(marks)]
    });
    let audit = account.audit().await;
    let commands: Vec<_> = items(&found(&audit, "old", &network.vpc)["cleanups"])
        .iter()
        .map(|it| &it["command"])
        .collect();
    let expected = [
        "aws autoscaling delete-auto-scaling-group --force-delete --region eu-west-1 --auto-scaling-group-name workers",
        &format!(
            "kubectl offramp teardown {} --account {ACCOUNT}",
            network.flags()
        ),
    ];
    assert_eq!(commands, expected);
}

#[tokio::test]
async fn the_network_of_eksctl_is_listed_with_its_stack_and_never_deleted_piecemeal() {
    const STACK: &str = "arn:aws:cloudformation:eu-west-1:111111111111:stack/eksctl-demo-cluster/1";
    let account = Account::new(73).await;
    let marks = format!(
        "alpha.eksctl.io/cluster-name=demo kubernetes.io/cluster/demo=shared \
         aws:cloudformation:stack-name=eksctl-demo-cluster aws:cloudformation:stack-id={STACK}"
    );
    let (network, interface) = account.network_marked("demo", &marks, |vpc| vpc.leaked_interface());
    let nat = account.first(Kind::Nat, &network);
    let audit = account.audit().await;
    let leak = found(&audit, "demo", &network.vpc);
    assert_state(leak, "DEAD", "no instance");
    assert!(entry(leak, &nat)["maker"] == "eksctl" && entry(leak, &nat)["costsMoney"] == true);
    let stack = cleanup(leak, &nat);
    assert!(
        stack["command"]
            .to_string()
            .contains("aws cloudformation delete-stack")
            && stack["command"].to_string().contains(STACK)
    );
    assert!(
        stack["resourceIds"].to_string().contains("eipalloc-")
            && stack == cleanup(leak, &network.vpc)
    );
    // The interface would make the stack's deletion fail, so it goes first.
    assert_eq!(cleanup(leak, &interface), &leak["cleanups"][0]);
    account
        .delete(&network, "--trust-cluster-tags")
        .await
        .exits(0);
    assert_eq!(account.touched(), [interface].into());

    account
        .aws
        .state()
        .within(&network)
        .service_interface("RDSNetworkInterface");
    let audit = account.audit().await;
    let offer = cleanup(found(&audit, "demo", &network.vpc), &nat);
    assert!(
        offer["command"] == "" && offer["caution"].to_string().contains("tenants"),
        "{offer}"
    );
}

#[tokio::test]
async fn the_network_of_kops_is_a_leak_only_without_its_etcd() {
    const MARKS: &str =
        "KubernetesCluster=k.example kubernetes.io/cluster/k.example=owned Name=a.k.example";
    let account = Account::new(74).await;
    let etcd_marks = tags(&format!("{MARKS} k8s.io/etcd/main=a/a"));
    let (network, etcd) = account.network_marked("k.example", MARKS, |vpc| {
        vpc.add(Kind::Volume, etcd_marks, |_| {})
    });
    assert_state(
        found(&account.audit().await, "k.example", &network.vpc),
        "UNKNOWN",
        "scaled to zero",
    );

    account.aws.state().resources.remove(&etcd);
    let audit = account.audit().await;
    let leak = found(&audit, "k.example", &network.vpc);
    assert_state(leak, "DEAD", "no instance");
    assert_eq!(entry(leak, &network.vpc)["maker"], "kops");
    account.delete(&network, "").await.exits(0);
    assert!(account.touched().is_empty());
    account
        .follow(&cleanup(leak, &network.vpc)["command"])
        .await
        .exits(0);
    assert!(account.live().is_empty());
}

#[tokio::test]
async fn no_command_takes_along_what_gets_none() {
    let account = Account::new(75).await;
    let with_shared_volume = |vpc: &mut Builder, marks: &str| {
        let [first, second] = [(); 2].map(|()| vpc.instance(tags(marks)));
        vpc.add(
            Kind::Volume,
            tags("kubernetes.io/cluster/other=shared"),
            |it| it.parent = first,
        );
        second
    };
    let (grouped, member) = account.cluster("a", |vpc| {
        with_shared_volume(vpc, "eks:cluster-name=fleet_a aws:autoscaling:groupName=g")
    });
    let (loose, sibling) = account.cluster("b", |vpc| {
        with_shared_volume(vpc, "eks:cluster-name=fleet_b karpenter.sh/nodepool=p")
    });
    let stack = |name: &str| {
        format!(
            "alpha.eksctl.io/cluster-name={name} aws:cloudformation:stack-name=eksctl-{name}-cluster"
        )
    };
    let (lent, ()) = account.network_marked("c", &stack("c"), |vpc| {
        let subnet = vpc.network.subnets[0].clone();
        vpc.edit(&subnet)
            .tags
            .extend(tags("kubernetes.io/cluster/other=shared"));
    });
    let (renamed, ()) = account.network_marked("d", &stack("d"), |_| {});
    account.users_vpc("", |vpc| vpc.service_interface("Amazon EKS d"));

    let audit = account.audit().await;
    let offer = |network: &Network, id: &str| {
        cleanup(found(&audit, &network.cluster, &network.vpc), id)["command"].clone()
    };
    assert_eq!(offer(&grouped, &member), "");
    assert_eq!(
        offer(&loose, &sibling),
        format!("aws ec2 terminate-instances --region eu-west-1 --instance-ids {sibling}")
    );
    for network in [&loose, &lent, &renamed] {
        assert_eq!(offer(network, &network.vpc), "", "{}", network.cluster);
    }
    assert_eq!(
        cleanup(
            &account.plan(&renamed, "").await,
            &account.first(Kind::Nat, &renamed)
        )["command"],
        ""
    );
}

#[tokio::test]
async fn a_worker_in_another_clusters_security_group_is_no_orphan() {
    let account = Account::new(76).await;
    let (network, ()) = account.users_vpc("", |vpc| {
        let group = vpc.add(Kind::Group, tags("aws:eks:cluster-name=green"), |_| {});
        let instance = vpc.instance(tags("eks:cluster-name=blue"));
        vpc.edit(&instance).groups.push(group);
    });
    assert_state(
        found(&account.audit().await, "blue", &network.vpc),
        "UNKNOWN",
        "another cluster's security group",
    );
}
