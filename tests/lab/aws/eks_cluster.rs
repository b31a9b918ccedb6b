//! The AWS provider's objects for an EKS cluster in the simulator. No provider acts on them, so scenarios can put
//! them into states that a working provider never shows. `crate::capa` runs the real one.

use serde_json::{Value, json};

use super::Network;
use super::state::REGION;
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
    let open_to_all = json!({
        "apiVersion": "infrastructure.cluster.x-k8s.io/v1beta2",
        "kind": "AWSClusterControllerIdentity",
        "metadata": {"name": "default"},
        "spec": {"allowedNamespaces": {}},
    });
    kube.apply(&open_to_all).await;
    let object = json!({
        "metadata": {"finalizers": ["awsmanagedcontrolplane.controlplane.cluster.x-k8s.io"]},
        "spec": {
            "region": REGION,
            "eksClusterName": network.kubernetes_name,
            "network": {"vpc": {"id": network.vpc}},
            "identityRef": identity,
        },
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
