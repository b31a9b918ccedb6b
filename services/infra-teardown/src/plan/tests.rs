use offramp::{ErrorReason, Failure};

use super::*;
use crate::inventory::Target;

/// The provider's tag, which is a maker's mark.
const MADE: &str = "sigs.k8s.io/cluster-api-provider-aws/cluster/a=owned";
/// The cluster's tag, which proves nothing by itself.
const USED: &str = "kubernetes.io/cluster/a=owned";

fn resource(kind: Kind, id: &str, tags: &[&str]) -> Resource {
    let tags = tags
        .iter()
        .filter_map(|tag| tag.split_once('='))
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect();
    Resource {
        kind,
        id: id.to_owned(),
        vpc: "vpc".to_owned(),
        tags,
        ..Resource::default()
    }
}

fn interface(description: &str) -> Resource {
    Resource {
        description: description.to_owned(),
        is_managed: true,
        ..resource(Kind::NetworkInterface, "eni", &[])
    }
}

fn terms(network: Network) -> Terms {
    let scope = Scope {
        vpc_id: "vpc".into(),
        cluster_name: "a".into(),
        kubernetes_name: "a".into(),
        ..Scope::default()
    };
    Terms {
        scope,
        network,
        ..Terms::default()
    }
}

fn inventory(resources: Vec<Resource>) -> Inventory {
    Inventory {
        resources,
        ..Inventory::default()
    }
}

fn plan_for(resources: Vec<Resource>, network: Network, unlisted: &[Kind]) -> Plan {
    let mut inventory = inventory(resources);
    for kind in unlisted {
        let failure = Failure::new(ErrorReason::CloudError, "failed");
        inventory.unlisted.insert(*kind, failure);
    }
    plan(&inventory, &terms(network))
}

fn ready(plan: &Plan) -> Vec<&str> {
    plan.nodes
        .iter()
        .filter(|node| node.is_ready)
        .map(|node| node.resource.id.as_str())
        .collect()
}

#[test]
fn a_tenant_is_shielded_from_the_provider_even_if_it_has_tagged_the_vpc() {
    let vpc = resource(Kind::Vpc, "vpc", &[MADE, "kubernetes.io/cluster/b=shared"]);
    let group = resource(Kind::SecurityGroup, "sg", &["elbv2.k8s.aws/cluster=a"]);
    assert_eq!(
        ready(&plan_for(
            vec![vpc.clone(), group.clone()],
            Network::LeaveToProvider,
            &[]
        )),
        ["sg"]
    );
    let plan = plan_for(
        vec![vpc, group, interface("RDSNetworkInterface")],
        Network::LeaveToProvider,
        &[],
    );
    assert_eq!((ready(&plan).len(), plan.tenants.len()), (0, 1));
}

#[test]
fn a_balancer_that_serves_others_is_shielded_from_the_provider_and_not_promised_to_stay() {
    let serving = Resource {
        targets: vec![Target {
            id: "172.31.0.7".to_owned(),
            may_answer: true,
        }],
        ..resource(
            Kind::LoadBalancer,
            "lb",
            &[USED, "kubernetes.io/service-name=shop/web"],
        )
    };
    let group = resource(Kind::SecurityGroup, "sg", &["elbv2.k8s.aws/cluster=a"]);
    let resources = vec![resource(Kind::Vpc, "vpc", &[MADE]), serving, group];
    let plan = plan_for(resources, Network::LeaveToProvider, &[]);
    assert!(ready(&plan).is_empty());
    let verdict = &plan.nodes[1].verdict;
    assert!(
        verdict.is_kept() && verdict.evidence.contains("the provider may delete it"),
        "{verdict:?}"
    );
}

#[test]
fn a_route_table_stays_while_subnets_cannot_be_listed() {
    let table = Resource {
        subnets: vec!["unseen".to_owned()],
        ..resource(Kind::RouteTable, "rtb", &[MADE])
    };
    assert!(
        ready(&plan_for(
            vec![resource(Kind::Vpc, "vpc", &[MADE]), table],
            Network::Delete,
            &[Kind::Subnet]
        ))
        .is_empty()
    );
}

#[test]
fn a_target_group_in_use_stays_while_load_balancers_cannot_be_listed() {
    let group = Resource {
        load_balancers: vec!["unseen".to_owned()],
        ..resource(Kind::TargetGroup, "tg", &[MADE])
    };
    assert!(
        ready(&plan_for(
            vec![group],
            Network::Delete,
            &[Kind::LoadBalancer]
        ))
        .is_empty()
    );
}

#[test]
fn an_eks_cluster_whose_name_was_left_out_still_counts_as_alive() {
    let resources = vec![
        resource(Kind::Vpc, "vpc", &[MADE]),
        resource(Kind::SecurityGroup, "sg", &[MADE]),
        interface("Amazon EKS ns_a"),
    ];
    assert!(ready(&plan_for(resources, Network::Delete, &[])).is_empty());
}

#[test]
fn an_address_stays_owned_while_its_load_balancers_interface_lingers() {
    let address = Resource {
        vpc: String::new(),
        interfaces: vec!["eni".to_owned()],
        ..resource(Kind::ElasticIp, "eip", &[MADE])
    };
    let plan = plan_for(
        vec![
            resource(Kind::Vpc, "vpc", &[]),
            address,
            interface("ELB net/gone/1"),
        ],
        Network::Keep,
        &[],
    );
    assert!(
        plan.nodes[1].verdict.is_owned()
            && !plan.nodes[1].is_ready
            && plan.blockers[0].waiting_can_help
    );
}

#[test]
fn what_the_provider_passes_over_goes_only_from_a_vpc_that_it_deletes() {
    let network = |vpc_tags| {
        vec![
            resource(Kind::Vpc, "vpc", vpc_tags),
            resource(Kind::RouteTable, "rtb", &[USED]),
            resource(Kind::Endpoint, "its-own", &[MADE]),
            resource(Kind::Endpoint, "vpce", &[USED]),
        ]
    };
    let trusting = |resources| {
        let mut terms = terms(Network::LeaveToProvider);
        terms.options.trust_cluster_tags = true;
        plan(&inventory(resources), &terms)
    };
    assert_eq!(ready(&trusting(network(&[MADE]))), ["rtb", "vpce"]);
    assert!(ready(&trusting(network(&[]))).is_empty());
}

#[test]
fn a_rejected_endpoint_is_still_there_and_a_rejected_peering_is_not() {
    let rejected = |kind, id| Resource {
        state: "rejected".to_owned(),
        ..resource(kind, id, &[MADE])
    };
    let resources = vec![
        rejected(Kind::Endpoint, "vpce"),
        rejected(Kind::PeeringConnection, "pcx"),
    ];
    let plan = plan_for(resources, Network::Delete, &[]);
    assert_eq!((ready(&plan), plan.nodes.len()), (vec!["vpce"], 1));
}

#[test]
fn each_makers_marks_count_only_on_the_kinds_that_it_makes() {
    use Kind::*;
    const SERVICE: &str = "kubernetes.io/service-name=shop/web";
    const CNI: &str = "node.k8s.amazonaws.com/instance_id=i-1";
    const NLB_GROUP: &str = "[k8s] Managed SecurityGroup for LoadBalancer";
    const AUTO_MODE: &str = "eks:eks-cluster-name=a";
    // The kind, its name, its description, its tags, and its maker.
    let cases: [(_, _, _, &[&str], _); 20] = [
        (NatGateway, "", "", &[MADE], Some("AWS provider")),
        (NetworkInterface, "", "", &[MADE, USED], None),
        (NetworkAcl, "", "", &[MADE], None),
        (
            LoadBalancer,
            "",
            "",
            &[USED, SERVICE],
            Some("cloud provider"),
        ),
        (LoadBalancer, "", "", &[USED], None),
        (NatGateway, "", "", &[USED, SERVICE], None),
        (
            SecurityGroup,
            "k8s-elb-1",
            "",
            &[USED],
            Some("cloud provider"),
        ),
        (
            SecurityGroup,
            "k8s-shop-web-1",
            NLB_GROUP,
            &[USED],
            Some("cloud provider"),
        ),
        (SecurityGroup, "k8s-nodes", "", &[USED], None),
        (
            TargetGroup,
            "",
            "",
            &["elbv2.k8s.aws/cluster=a"],
            Some("load balancer controller"),
        ),
        (ElasticIp, "", "", &["elbv2.k8s.aws/cluster=a"], None),
        (
            NetworkInterface,
            "",
            "aws-K8S-i-1",
            &[USED, CNI],
            Some("VPC CNI"),
        ),
        (
            NetworkInterface,
            "",
            "mine",
            &["cluster.k8s.amazonaws.com/name=a", CNI],
            None,
        ),
        (
            NetworkInterface,
            "",
            "",
            &[USED, "eks:eni:owner=eks-vpc-resource-controller"],
            Some("VPC resource controller"),
        ),
        (
            SecurityGroup,
            "",
            "",
            &["aws:eks:cluster-name=a"],
            Some("EKS"),
        ),
        (Instance, "", "", &["aws:eks:cluster-name=a"], None),
        (
            Instance,
            "",
            "",
            &[USED, "karpenter.sh/nodepool=default"],
            Some("Karpenter"),
        ),
        (
            LoadBalancer,
            "",
            "",
            &[AUTO_MODE, "service.eks.amazonaws.com/stack=shop/web"],
            Some("EKS Auto Mode"),
        ),
        (TargetGroup, "", "", &[AUTO_MODE], None),
        (
            Volume,
            "",
            "",
            &[USED, "ebs.csi.aws.com/cluster=true"],
            Some("EBS CSI driver"),
        ),
    ];
    for (kind, name, description, tags, maker) in cases {
        let case = Resource {
            label: name.to_owned(),
            description: description.to_owned(),
            ..resource(kind, "it", tags)
        };
        let plan = plan_for(
            vec![resource(Vpc, "vpc", &[MADE]), case.clone()],
            Network::Delete,
            &[],
        );
        let verdict = &plan.nodes[1].verdict;
        assert_eq!(verdict.maker.map(|it| it.name), maker, "{case:?}");
        assert!(
            maker.is_some() || verdict.is_kept(),
            "{case:?}: {verdict:?}"
        );
    }
}

#[test]
fn an_add_on_may_use_the_clusters_name_unless_a_namesake_shares_the_vpc() {
    let mut terms = terms(Network::Delete);
    terms.scope.kubernetes_name = "fleet_a".into();
    let balancer = resource(Kind::LoadBalancer, "lb", &["elbv2.k8s.aws/cluster=a"]);
    assert_eq!(
        ready(&plan(&inventory(vec![balancer.clone()]), &terms)),
        ["lb"]
    );

    for namesake in [
        resource(Kind::Instance, "i", &[USED]),
        interface("Amazon EKS other_a"),
    ] {
        let plan = plan(&inventory(vec![balancer.clone(), namesake]), &terms);
        assert!(plan.nodes[0].verdict.is_foreign());
    }
}

#[test]
fn a_provider_that_sets_no_condition_is_past_its_machines_once_aws_shows_none() {
    let object = ObjectRef::new("AWSManagedControlPlane", "ns", "a");
    let group = resource(Kind::SecurityGroup, "sg", &["elbv2.k8s.aws/cluster=a"]);
    let machine = resource(Kind::Instance, "i", &[MADE]);
    // Whether its object is deleting, what else is in the VPC, and whether offramp may start.
    let cases = [
        (false, None, false),
        (true, Some(machine), false),
        (true, Some(interface("Amazon EKS a")), false),
        (true, None, true),
    ];
    for (is_deleting, other, may_start) in cases {
        let mut terms = terms(Network::LeaveToProvider);
        terms.provider = Some(Provider {
            object: object.clone(),
            is_deleting,
            has_signalled: false,
        });
        let resources = [group.clone()].into_iter().chain(other).collect();
        let plan = plan(&inventory(resources), &terms);
        assert_eq!(plan.provider_is_past_machines, may_start);
        assert_eq!(ready(&plan) == ["sg"], may_start);
        assert!(
            plan.blockers.iter().all(|it| it.waiting_can_help),
            "{:?}",
            plan.blockers
        );
    }
}

#[test]
fn a_named_vpc_is_left_alone_while_the_cluster_may_be_running_under_other_marks() {
    let balancer = resource(Kind::LoadBalancer, "lb", &["elbv2.k8s.aws/cluster=a"]);
    let shared_node = resource(Kind::Instance, "i", &["kubernetes.io/cluster/a=shared"]);
    let cases = [
        (shared_node, false),
        (interface("Amazon EKS fleet_a-control-plane"), false),
        (interface("Amazon EKS fleet_b"), true),
    ];
    for (other, may_delete) in cases {
        let resources = vec![resource(Kind::Vpc, "vpc", &[]), balancer.clone(), other];
        let plan = plan_for(resources, Network::Delete, &[]);
        assert_eq!(ready(&plan) == ["lb"], may_delete, "{:?}", plan.nodes[2]);
    }
}

#[test]
fn an_interface_that_eks_left_behind_needs_a_person() {
    let mut terms = terms(Network::LeaveToProvider);
    terms.provider = Some(Provider {
        object: ObjectRef::new("AWSManagedControlPlane", "ns", "a"),
        is_deleting: true,
        has_signalled: true,
    });
    let left = Resource {
        state: "available".to_owned(),
        ..interface("Amazon EKS a")
    };
    let plan = plan(
        &inventory(vec![resource(Kind::Vpc, "vpc", &[MADE]), left]),
        &terms,
    );
    let is_it =
        |it: &Blocker| !it.waiting_can_help && it.remedy.contains("delete-network-interface");
    assert!(plan.blockers.iter().any(is_it), "{:?}", plan.blockers);
}

#[test]
fn a_plan_does_not_promise_to_keep_what_the_provider_deletes() {
    let unattached_address = Resource {
        vpc: String::new(),
        ..resource(Kind::ElasticIp, "eip", &[MADE])
    };
    let resources = vec![
        resource(Kind::Vpc, "vpc", &[MADE]),
        resource(Kind::Subnet, "subnet", &[]),
        resource(Kind::SecurityGroup, "sg", &[USED]),
        unattached_address,
    ];
    for node in &plan_for(resources, Network::LeaveToProvider, &[]).nodes[1..] {
        let verdict = &node.verdict;
        assert!(
            !verdict.is_owned() && verdict.evidence.contains("the provider may delete it"),
            "{node:?}"
        );
    }
}
