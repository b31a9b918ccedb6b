//! A stand-in for the AWS provider deleting an EKS cluster: its order, its conditions, and its stop at the first error.

use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::state::{Kind, REGION, Resource, State};
use super::{Aws, Network};
use crate::api::is_deleting;
use crate::{CLUSTER, Scene, install_crd, provider_crd, provider_ref};

pub const KIND: &str = "AWSManagedControlPlane";

/// Installs the provider's kinds, and makes the scene's Cluster an EKS cluster in `network`.
pub async fn add_cluster(scene: &Scene, network: &Network, identity: Value, cluster: Value) {
    let kube = &scene.management;
    for kind in [
        KIND,
        "AWSCluster",
        "AWSClusterControllerIdentity",
        "AWSClusterStaticIdentity",
        "AWSClusterRoleIdentity",
    ] {
        install_crd(
            kube,
            &provider_crd(
                kind,
                if kind.ends_with("Identity") {
                    "Cluster"
                } else {
                    "Namespaced"
                },
            ),
        )
        .await;
    }
    let open_to_all = json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1beta2", "kind": "AWSClusterControllerIdentity", "metadata": {"name": "default"}, "spec": {"allowedNamespaces": {}}});
    kube.apply(&open_to_all).await;
    let object = json!({
        "metadata": {"finalizers": ["awsmanagedcontrolplane.controlplane.cluster.x-k8s.io"]},
        "spec": {"region": REGION, "eksClusterName": network.kubernetes_name, "network": {"vpc": {"id": network.vpc}}, "identityRef": identity},
        "status": {"initialization": {"controlPlaneInitialized": true}, "externalManagedControlPlane": true},
    });
    kube.create(KIND, CLUSTER, object).await;
    scene
        .add_cluster(
            CLUSTER,
            scene.link.port,
            crate::api::merged(
                json!({"spec": {"controlPlaneRef": provider_ref(KIND, CLUSTER)}}),
                &cluster,
            ),
        )
        .await;
    kube.until(KIND, CLUSTER, "has its owner", |object| {
        object["metadata"]["ownerReferences"].is_array()
    })
    .await;
}

/// Runs until the value is dropped.
pub fn run(scene: &Scene, aws: &Aws, network: &Network) -> AbortOnDropHandle<()> {
    let (kube, state, network) = (scene.management.clone(), aws.state.clone(), network.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        for _ in 0..2000 {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            if is_deleting(&kube.get(KIND, CLUSTER).await) {
                let patch = match delete_pass(&mut state.lock(), &network) {
                    Ok(()) => json!({"metadata": {"finalizers": null}}),
                    Err((type_, message)) => {
                        json!({"status": {"conditions": [{"type": type_, "status": "False", "reason": "DeletingFailed", "message": message}]}})
                    }
                };
                let _ = kube.try_patch(KIND, CLUSTER, patch).await;
            }
        }
    }))
}

fn delete_pass(state: &mut State, network: &Network) -> Result<(), (&'static str, String)> {
    state.advance();
    let (tag, vpc) = (
        network.provider_tags().into_keys().next().unwrap(),
        &network.vpc,
    );
    let is_its =
        |it: &Resource| it.tags.contains_key(&tag) && (it.vpc == *vpc || it.vpc.is_empty());
    let steps = [
        (
            "ClusterSecurityGroupsReady",
            Kind::Group,
            &["DeleteSecurityGroup"][..],
        ),
        (
            "VpcEndpointsReadyCondition",
            Kind::Endpoint,
            &["DeleteVpcEndpoints"],
        ),
        (
            "RouteTablesReady",
            Kind::RouteTable,
            &["DisassociateRouteTable", "DeleteRouteTable"],
        ),
        ("NatGatewaysReady", Kind::Nat, &["DeleteNatGateway"]),
        ("NatGatewaysReady", Kind::Address, &["ReleaseAddress"]),
        (
            "InternetGatewayReady",
            Kind::Gateway,
            &["DetachInternetGateway", "DeleteInternetGateway"],
        ),
        ("SubnetsReady", Kind::Subnet, &["DeleteSubnet"]),
        ("VpcReady", Kind::Vpc, &["DeleteVpc"]),
    ];
    for (condition, kind, actions) in steps {
        // It skips the rest once the VPC is gone, which leaks the addresses; and it deletes every subnet, tagged or not.
        let chosen = state.live().filter(|it| {
            state.has(vpc)
                && it.kind == kind
                && (is_its(it) || (kind == Kind::Subnet && it.vpc == *vpc))
        });
        for id in chosen.map(|it| it.id.clone()).collect::<Vec<_>>() {
            state.edit(&id).rules[0].clear();
            actions.iter().try_for_each(|action| {
                state
                    .apply(action, &id, "")
                    .map_err(|code| (condition, format!("{action}: {code}")))
            })?;
        }
    }
    Ok(())
}
