use offramp::{ErrorReason, Failure};

use super::*;

const MADE: &str = "sigs.k8s.io/cluster-api-provider-aws/cluster/a=owned";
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
        label: description.to_owned(),
        is_managed: true,
        ..resource(Kind::NetworkInterface, "eni", &[])
    }
}

fn plan_for(resources: Vec<Resource>, network: Network, unlisted: &[Kind]) -> Plan {
    let scope = Scope {
        vpc_id: "vpc".into(),
        cluster_name: "a".into(),
        kubernetes_name: "a".into(),
        ..Scope::default()
    };
    let unlisted = unlisted
        .iter()
        .map(|kind| (*kind, Failure::new(ErrorReason::CloudError, "failed")))
        .collect();
    plan(
        &Inventory {
            resources,
            unlisted,
        },
        &Terms {
            scope,
            network,
            ..Terms::default()
        },
    )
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
    let group = resource(Kind::SecurityGroup, "sg", &[USED]);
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
        ..resource(Kind::ElasticIp, "eip", &[USED])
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
        plan.nodes[1].is_owned() && !plan.nodes[1].is_ready && plan.blockers[0].waiting_can_help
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
    assert_eq!(
        ready(&plan_for(network(&[MADE]), Network::LeaveToProvider, &[])),
        ["rtb", "vpce"]
    );
    assert!(ready(&plan_for(network(&[]), Network::LeaveToProvider, &[])).is_empty());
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
