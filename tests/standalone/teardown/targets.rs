//! Load balancers that have a cluster's marks, and may serve somebody else.

use offramp_tests::aws::{Aws, Builder, Kind, Network, tags};

use super::leaks::{assert_state, found};
use super::{Account, assert_judged};

const FUNCTION: &str = "arn:aws:lambda:eu-west-1:111111111111:function:shop";
const BEHIND_PEERING: &str = "172.31.0.7";
const NEIGHBOUR: &str = "kubernetes.io/cluster/stage=owned";

/// A load balancer of the cluster's. Returns its id, and the ids of all its parts.
fn balancer(vpc: &mut Builder, kind: Kind, referrer: Option<&str>) -> (String, Vec<String>) {
    let first = vpc.made.len();
    let marks = match kind {
        Kind::Classic => vpc.network.service_tags(),
        _ => tags(&format!(
            "elbv2.k8s.aws/cluster={}",
            vpc.network.kubernetes_name
        )),
    };
    let id = vpc.load_balancer(kind, marks, referrer);
    (id, vpc.made[first..].to_vec())
}

#[tokio::test]
async fn a_living_clusters_balancer_is_no_leak_though_its_controller_has_another_name() {
    let account = Account::new(40).await;
    let (network, (instance, serving)) = account.cluster("prod", |vpc| {
        let instance = vpc.instance(vpc.network.karpenter_tags());
        let users_group = vpc.add(Kind::Group, tags(""), |_| {});
        let [serving, _scaled_to_zero] = ["alias", "idle"].map(|name| {
            let marks = tags(&format!("elbv2.k8s.aws/cluster={name}"));
            let balancer = vpc.add(Kind::Balancer, marks.clone(), |it| {
                it.groups = vec![users_group.clone()]
            });
            vpc.add(Kind::TargetGroup, marks, |it| {
                it.parent.clone_from(&balancer)
            });
            balancer
        });
        vpc.register(&serving, &instance, "healthy");
        (instance, serving)
    });
    let audit = account.audit().await;
    assert_state(found(&audit, "alias", &network.vpc), "UNKNOWN", &instance);
    assert_state(
        found(&audit, "idle", &network.vpc),
        "UNKNOWN",
        "only an add-on",
    );

    let alias = Network {
        cluster: "alias".into(),
        kubernetes_name: "alias".into(),
        ..network
    };
    assert_judged(&account.plan(&alias, "").await, &serving, "KEPT", &instance);
    account
        .delete(&alias, "--trust-cluster-tags --delete-protected")
        .await
        .says(&format!("its target {instance} is not this cluster's"));
    assert!(account.touched().is_empty());
}

#[tokio::test]
async fn a_balancer_with_anothers_target_of_any_type_stays_with_its_groups_and_rules() {
    let account = Account::new(41).await;
    let (network, (staying, going)) = account.users_vpc("", |vpc| {
        let their_group = vpc.add(Kind::Group, tags(""), |it| {
            it.rule_description = "elbv2.k8s.aws/targetGroupBinding=shared".into()
        });
        let instance = vpc.instance(tags(NEIGHBOUR));
        let stopped = vpc.instance(tags(NEIGHBOUR));
        vpc.edit(&stopped).state = "stopped".into();
        let their_balancer = vpc.load_balancer(Kind::Balancer, tags(""), None);
        let cases = [
            (Kind::Classic, instance.clone(), "healthy"),
            (Kind::Classic, stopped.clone(), "unused"),
            (Kind::Balancer, instance.clone(), "healthy"),
            (Kind::Balancer, stopped, "unused"),
            (Kind::Balancer, vpc.pod_on(&instance), "healthy"),
            (Kind::Balancer, vpc.pod_in_prefix_on(&instance), "initial"),
            (
                Kind::Balancer,
                vpc.pod_on(&instance),
                "unhealthy Target.ResponseCodeMismatch",
            ),
            (Kind::Balancer, BEHIND_PEERING.to_owned(), "healthy"),
            (Kind::Balancer, FUNCTION.to_owned(), "unavailable"),
            (Kind::Balancer, their_balancer, "healthy"),
        ];
        let mut staying = Vec::new();
        for (kind, target, health) in cases {
            let (id, parts) = balancer(vpc, kind, Some(&their_group));
            vpc.register(&id, &target, health);
            staying.push((id, parts, target));
        }
        // The cluster's own network load balancer is in front of one that stays.
        let behind = staying[2].0.clone();
        let (in_front, parts) = balancer(vpc, Kind::Balancer, None);
        vpc.register(&in_front, &behind, "healthy");
        staying.push((in_front, parts, behind));

        // A dead pod's address has gone to the neighbour, and a target has been deregistered.
        let (idle, mut going) = balancer(vpc, Kind::Balancer, None);
        let used_again = vpc.pod_on(&instance);
        vpc.register(&idle, &used_again, "unhealthy Target.Timeout");
        vpc.register(&idle, &instance, "draining");
        going.push(vpc.network.node_security_group.clone());
        (staying, going)
    });
    let plan = account.plan(&network, "").await;
    for (balancer, parts, target) in &staying {
        assert_judged(&plan, balancer, "KEPT", target);
        for part in parts.iter().filter(|id| !id.starts_with("eni-")) {
            assert_judged(&plan, part, "KEPT", target);
        }
    }

    let mut expected = account.live();
    expected.retain(|id, _| !going.contains(id));
    account.delete(&network, "").await.exits(0);
    assert_eq!(account.live(), expected);
}

#[tokio::test]
async fn a_balancer_that_serves_a_peered_vpc_is_no_leak_and_keeps_its_network() {
    let account = Account::new(42).await;
    let (network, serving) = account.cluster("old", |vpc| {
        let (serving, _) = balancer(vpc, Kind::Balancer, None);
        vpc.register(&serving, BEHIND_PEERING, "healthy");
        serving
    });
    let audit = account.audit().await;
    assert_state(
        found(&audit, "old", &network.vpc),
        "UNKNOWN",
        BEHIND_PEERING,
    );

    let plan = account.plan(&network, "").await;
    assert!(serving.ends_with(plan["tenants"][0]["name"].as_str().unwrap()));
    let output = account.delete(&network, "").await.exits(3);
    output.says("deregister that target");
    assert_eq!(account.touched(), [network.node_security_group].into());
}

#[tokio::test]
async fn a_dying_clusters_own_balancers_go_although_health_checks_lag() {
    let account = Account::new(43).await;
    let (network, balancers) = account.users_vpc("", |vpc| {
        let node = vpc.instance(vpc.network.karpenter_tags());
        let (behind, _) = balancer(vpc, Kind::Balancer, None);
        let cases = [
            (Kind::Classic, node.clone()),
            (Kind::Balancer, node.clone()),
            (Kind::Balancer, vpc.pod_on(&node)),
            (Kind::Balancer, vpc.pod_in_prefix_on(&node)),
            (Kind::Balancer, behind),
        ];
        cases.map(|(kind, target)| {
            let (id, _) = balancer(vpc, kind, None);
            vpc.register(&id, &target, "healthy");
            id
        })
    });
    let plan = account.plan(&network, "--terminate-instances").await;
    for balancer in &balancers {
        assert_judged(&plan, balancer, "OWNED", "made by");
    }
    account
        .delete(&network, "--terminate-instances")
        .await
        .exits(0);
    assert!(account.live().values().all(|it| it.tags.is_empty()));
}

#[tokio::test]
async fn a_healthy_target_that_no_listing_shows_holds_its_balancer() {
    let account = Account::new(44).await;
    let (network, serving) = account.users_vpc("", |vpc| {
        let (serving, _) = balancer(vpc, Kind::Balancer, None);
        vpc.register(&serving, "10.0.200.1", "healthy");
        serving
    });
    let audit = account.audit().await;
    assert_state(found(&audit, "prod", &network.vpc), "UNKNOWN", "10.0.200.1");
    let output = account.delete(&network, "").await.exits(3);
    output.says("its target 10.0.200.1 is not reported as failing");
    assert!(account.has(&serving));
}

#[tokio::test]
async fn a_balancer_whose_targets_cannot_be_read_stays_and_the_right_is_named() {
    for (kind, action) in [
        (Kind::Balancer, "DescribeTargetHealth"),
        (Kind::Balancer, "DescribeTargetGroups"),
        (Kind::Classic, "DescribeInstanceHealth"),
    ] {
        let account = Account::new(45).await;
        let (network, (id, _)) = account.users_vpc("", |vpc| balancer(vpc, kind, None));
        let action = format!("elasticloadbalancing:{action}");
        account.aws.state().denied = [action.clone()].into();
        let audit = account.audit().await;
        assert_state(
            found(&audit, "prod", &network.vpc),
            "UNKNOWN",
            "targets were not read",
        );
        assert_judged(
            &account.plan(&network, "").await,
            &id,
            "KEPT",
            "targets were not read",
        );
        let output = account.delete(&network, "").await.exits(3);
        output.says(&format!("Allow {action}"));
        assert_eq!(account.touched(), [network.node_security_group].into());
    }
}

#[tokio::test]
async fn more_targets_than_a_call_can_read_do_not_stop_a_teardown() {
    // At its real speed, load balancing answers 10 reads a second.
    let account = Account {
        aws: Aws::start(1.0, 48).await,
        folder: tempfile::tempdir().unwrap(),
    };
    let (network, ()) = account.users_vpc("", |vpc| {
        for _ in 0..300 {
            vpc.add(Kind::TargetGroup, vpc.network.service_tags(), |_| {});
        }
    });
    let arguments = format!("{} --yes --timeout 20s", network.flags());
    let output = account.teardown(&arguments).await.exits(3);
    output.says("no time to read the targets");
    let touched = account.touched();
    assert!(touched.iter().any(|id| id.contains("targetgroup")));
}

#[tokio::test]
async fn a_target_that_is_registered_after_the_plan_still_saves_its_balancer() {
    for (kind, action) in [
        (Kind::Balancer, "elasticloadbalancing:DescribeTargetHealth"),
        (Kind::Classic, "elasticloadbalancing:DescribeInstanceHealth"),
    ] {
        let account = Account::new(46).await;
        let (network, (id, _)) = account.users_vpc("", |vpc| balancer(vpc, kind, None));
        let (borrowed, late) = (network.clone(), id.clone());
        account.aws.state().after_next(action, move |state| {
            let instance = state.within(&borrowed).instance(tags(NEIGHBOUR));
            state.register(&late, &instance, "healthy");
        });
        account.delete(&network, "").await.exits(0);
        assert_eq!(account.touched(), [network.node_security_group].into());
    }
}

#[tokio::test]
async fn a_group_that_comes_into_use_after_the_plan_keeps_the_rules_that_admit_it() {
    let account = Account::new(47).await;
    let (network, (group, their_group)) = account.users_vpc("", |vpc| {
        let group = vpc.add(Kind::Group, tags("elbv2.k8s.aws/cluster=prod"), |_| {});
        let their_group = vpc.add(Kind::Group, tags(""), |it| {
            it.rule_description = "elbv2.k8s.aws/targetGroupBinding=shared".into();
            it.rules[0].push(group.clone());
        });
        (group, their_group)
    });
    let borrowed = network.clone();
    account
        .aws
        .state()
        .after_next("ec2:DescribeNetworkInterfaces", move |state| {
            let interface = state
                .within(&borrowed)
                .service_interface("RDSNetworkInterface");
            state.edit(&interface).groups.push(group);
        });
    account.delete(&network, "").await.exits(3);
    assert_eq!(account.live()[&their_group].rules[0].len(), 1);
}
