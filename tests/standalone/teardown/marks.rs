//! What counts as proof that a resource is the cluster's.

use offramp_tests::aws::{Kind, tags};

use super::{Account, assert_judged, entry};

const HAND_TAGGED: &str = "kubernetes.io/cluster/prod=owned ManagedBy=terraform";

#[tokio::test]
async fn a_users_interface_that_the_provider_tagged_outlives_its_instance() {
    let account = Account::new(20).await;
    let (network, (instance, interface)) = account.users_vpc("", |vpc| {
        let mut machines_tags = vpc.network.provider_tags();
        machines_tags.extend(vpc.network.kubernetes_tags());
        let instance = vpc.instance(machines_tags.clone());
        let interface = vpc.unattached_interface("licence server", machines_tags);
        vpc.edit(&interface).parent.clone_from(&instance);
        vpc.edit(&interface).outlives_parent = true;
        (instance, interface)
    });
    let plan = account.plan(&network, "--terminate-instances").await;
    assert_judged(&plan, &instance, "OWNED", "made by AWS provider");
    assert_judged(&plan, &interface, "KEPT", "no maker's mark");

    account
        .delete(&network, "--terminate-instances")
        .await
        .exits(0);
    assert!(account.has(&interface) && !account.has(&instance));
}

#[tokio::test]
async fn what_a_user_tagged_by_hand_goes_only_with_the_opt_in() {
    let account = Account::new(21).await;
    let (network, tagged) = account.users_vpc(HAND_TAGGED, |vpc| {
        let subnet = vpc.add(Kind::Subnet, tags(HAND_TAGGED), |_| {});
        let first = vpc.made.len() - 1;
        vpc.add(Kind::Gateway, tags(HAND_TAGGED), |_| {});
        vpc.nat_gateway(&subnet, tags(HAND_TAGGED));
        vpc.load_balancer(Kind::Balancer, tags(HAND_TAGGED), None);
        vpc.made[first..].to_vec()
    });
    let plan = account.plan(&network, "").await;
    for id in &tagged {
        assert_judged(&plan, id, "KEPT", "trust-cluster-tags would delete it");
    }
    account.delete(&network, "").await.exits(0);
    assert_eq!(
        account.touched(),
        [network.node_security_group.clone()].into()
    );

    // The user's untagged subnets still hold the VPC.
    account
        .delete(&network, "--trust-cluster-tags")
        .await
        .exits(3);
    assert!(tagged.iter().all(|id| !account.has(id)));
    assert!(network.subnets.iter().all(|id| account.has(id)));
}

#[tokio::test]
async fn even_the_opt_in_spares_what_is_shared_or_anothers_and_a_borrowed_network() {
    let account = Account::new(22).await;
    let (network, (trusted, gateway)) = account.users_vpc("", |vpc| {
        let subnet = vpc.add(Kind::Subnet, tags(HAND_TAGGED), |_| {});
        vpc.nat_gateway(&subnet, tags(HAND_TAGGED));
        vpc.add(Kind::RouteTable, vpc.network.provider_tags(), |_| {});
        for group_tags in [
            "kubernetes.io/cluster/prod=shared",
            "kubernetes.io/cluster/prod=shared elbv2.k8s.aws/cluster=prod",
            "kubernetes.io/cluster/prod=owned kubernetes.io/cluster/stage=shared",
        ] {
            vpc.add(Kind::Group, tags(group_tags), |_| {});
        }
        (
            vpc.add(Kind::Group, tags(HAND_TAGGED), |_| {}),
            vpc.add(Kind::Gateway, tags(HAND_TAGGED), |_| {}),
        )
    });
    let plan = account.plan(&network, "").await;
    assert_judged(
        &plan,
        &gateway,
        "KEPT",
        "trust-cluster-tags alone would not delete it",
    );

    account
        .delete(&network, "--trust-cluster-tags")
        .await
        .exits(0);
    assert_eq!(
        account.touched(),
        [network.node_security_group, trusted].into()
    );
}

#[tokio::test]
async fn a_plan_says_which_volumes_go_with_an_instance() {
    let account = Account::new(23).await;
    let (network, (instance, [tagged, untagged, staying])) = account.cluster("prod", |vpc| {
        let instance = vpc.instance(vpc.network.karpenter_tags());
        let ours = vpc.network.kubernetes_tags();
        let volumes = [(ours.clone(), false), (tags(""), false), (ours, true)];
        let volumes = volumes.map(|(tags, outlives_parent)| {
            vpc.add(Kind::Volume, tags, |it| {
                it.parent.clone_from(&instance);
                it.outlives_parent = outlives_parent;
            })
        });
        (instance, volumes)
    });
    let without_opt_in = account.plan(&network, "").await;
    assert_judged(&without_opt_in, &untagged, "KEPT", "is lost if Instance");

    let plan = account.plan(&network, "--terminate-instances").await;
    for volume in [&tagged, &untagged] {
        assert_judged(&plan, volume, "OWNED", "its data (20 GiB) is lost");
        assert!(
            entry(&plan, &instance)["lostWithIt"]
                .to_string()
                .contains(volume)
        );
    }
    assert_judged(&plan, &staying, "KEPT", "it holds data");

    account
        .delete(&network, "--terminate-instances")
        .await
        .exits(0);
    assert_eq!(account.live().into_keys().collect::<Vec<_>>(), [staying]);
}

#[tokio::test]
async fn an_instance_that_would_take_a_shared_volume_along_is_not_terminated() {
    let account = Account::new(24).await;
    let (network, volume) = account.cluster("prod", |vpc| {
        let instance = vpc.instance(vpc.network.karpenter_tags());
        let shared = tags("kubernetes.io/cluster/fleet_prod=shared");
        vpc.add(Kind::Volume, shared, |it| it.parent = instance)
    });
    let output = account
        .delete(&network, "--terminate-instances --trust-cluster-tags")
        .await;
    output
        .exits(3)
        .says(&format!("terminating it would destroy {volume}"));
    assert!(account.touched().is_empty());
}

#[tokio::test]
async fn a_leaked_cilium_interface_goes_and_a_stray_one_is_no_tenant() {
    let account = Account::new(25).await;
    let (network, (cilium, stray, guardduty)) = account.cluster("prod", |vpc| {
        (
            vpc.leaked_cilium_interface(),
            vpc.unattached_interface("spare", tags("")),
            vpc.guardduty(),
        )
    });
    let plan = account.plan(&network, "").await;
    assert_judged(&plan, &cilium, "OWNED", "made by Cilium");
    assert_judged(&plan, &stray, "FOREIGN", "no tag of this cluster");
    assert!(offramp_tests::api::items(&plan["tenants"]).is_empty());

    account.delete(&network, "").await.exits(3).says(&stray);
    assert!(account.has(&stray) && !account.has(&cilium) && !account.has(&guardduty));
}

#[tokio::test]
async fn in_a_users_vpc_a_cni_interface_goes_only_if_it_uses_the_clusters_groups_alone() {
    let account = Account::new(26).await;
    let (network, leaked) = account.users_vpc("", |vpc| {
        let nodes = vpc.network.node_security_group.clone();
        let theirs = vpc.add(Kind::Group, tags(""), |_| {});
        let neighbour = vpc.instance(tags("kubernetes.io/cluster/stage=owned"));
        let second = vpc.add(Kind::Group, vpc.network.provider_tags(), |_| {});
        let groups = [
            vec![nodes],
            vec![second.clone(), theirs],
            vec![],
            vec![second],
        ];
        let interfaces = groups.map(|groups| {
            let interface = vpc.leaked_interface();
            vpc.edit(&interface).groups = groups;
            interface
        });
        // The neighbour's CNI has just made this one, and is about to attach it.
        vpc.edit(&interfaces[3]).label = format!("aws-K8S-{neighbour}");
        interfaces[0].clone()
    });
    account.delete(&network, "").await.exits(3);
    assert_eq!(
        account.touched(),
        [leaked, network.node_security_group].into()
    );
}

#[tokio::test]
async fn only_the_controllers_own_rule_is_taken_out_of_a_users_group() {
    let account = Account::new(27).await;
    let (network, (marked, unmarked)) = account.users_vpc("", |vpc| {
        let marked = vpc.add(Kind::Group, tags(""), |it| {
            it.rule_description = "elbv2.k8s.aws/targetGroupBinding=shared".into()
        });
        let unmarked = vpc.add(Kind::Group, tags(""), |_| {});
        for group in [&marked, &unmarked] {
            vpc.load_balancer(
                Kind::Balancer,
                tags("elbv2.k8s.aws/cluster=prod"),
                Some(group),
            );
        }
        (marked, unmarked)
    });
    account
        .delete(&network, "")
        .await
        .exits(3)
        .says(&format!("--group-id {unmarked}"));
    let live = account.live();
    assert!(live[&marked].rules[0].is_empty());
    assert_eq!(live[&unmarked].rules[0].len(), 1);
}

#[tokio::test]
async fn a_fips_endpoint_and_a_balancer_named_after_the_cluster_go_and_dhcp_options_are_listed() {
    let account = Account::new(28).await;
    let (network, options) = account.cluster("prod", |vpc| {
        let endpoint = vpc.guardduty();
        vpc.edit(&endpoint).label += "-fips";
        vpc.load_balancer(Kind::Balancer, tags("elbv2.k8s.aws/cluster=prod"), None);
        let options = vpc.add(Kind::DhcpOptions, vpc.network.kubernetes_tags(), |_| {});
        vpc.edit(&vpc.network.vpc.clone())
            .parent
            .clone_from(&options);
        options
    });
    let output = account.delete(&network, "").await.exits(0);
    output.says(&format!("--dhcp-options-id {options}"));
    assert_eq!(account.live().into_keys().collect::<Vec<_>>(), [options]);
}
