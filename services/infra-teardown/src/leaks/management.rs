//! The Clusters that the management cluster knows. Such a cluster is alive, even with no instance.

use std::collections::BTreeMap;

use kube::api::ApiResource;
use kube::{Client, ResourceExt};
use offramp::infra_teardown::v1::Scope;
use offramp::{ClusterRef, Failure};
use offramp_kinds::capa::{self, AwsCluster, AwsClusterSpec};
use offramp_kinds::capi::Cluster;

use crate::listing::list_kind;

pub(super) enum Management {
    /// There was none to ask, the request said not to, or the cluster that answered has no Cluster API.
    NotAsked,
    Failed(Failure),
    Knows(Vec<KnownCluster>),
}

pub(super) struct KnownCluster {
    pub name: ClusterRef,
    /// All fields are empty if it has no AWS provider's object.
    pub aws: AwsClusterSpec,
}

impl Management {
    pub(super) async fn read(client: &Client, namespaces: &[String]) -> Self {
        match known_clusters(client, namespaces).await {
            Ok(Some(known)) => Self::Knows(known),
            Ok(None) => Self::NotAsked,
            Err(failure) => Self::Failed(failure),
        }
    }

    pub(super) fn find(&self, scope: &Scope) -> Option<&KnownCluster> {
        let Self::Knows(known) = self else {
            return None;
        };
        known.iter().find(|cluster| cluster.may_be(scope))
    }
}

impl KnownCluster {
    /// A Cluster of the same name counts unless it is known to be in another region or VPC.
    fn may_be(&self, scope: &Scope) -> bool {
        let has_name = [&self.name.name, &self.aws.eks_cluster_name]
            .into_iter()
            .any(|name| *name == scope.cluster_name || *name == scope.kubernetes_name);
        let differ = |a: &str, b: &str| !a.is_empty() && !b.is_empty() && a != b;
        has_name
            && !differ(&self.aws.region, &scope.region)
            && !differ(&self.aws.network.vpc.id, &scope.vpc_id)
    }
}

/// None if Cluster API is not installed.
async fn known_clusters(
    client: &Client,
    namespaces: &[String],
) -> Result<Option<Vec<KnownCluster>>, Failure> {
    let mut known = BTreeMap::new();
    let Some(clusters) = list_kind(client, namespaces, &ApiResource::erase::<Cluster>(&())).await?
    else {
        return Ok(None);
    };
    for cluster in clusters {
        let namespace = cluster.namespace().unwrap_or_default();
        known.insert((namespace, cluster.name_any()), AwsClusterSpec::default());
    }
    // The provider's object can outlive its Cluster, and the provider goes on working for it.
    for (group, kind) in capa::KINDS {
        let objects = list_kind(client, namespaces, &capa::api_resource(group, kind)).await?;
        for object in objects.unwrap_or_default() {
            let provider = AwsCluster::from_dynamic(&object).unwrap_or_default();
            let name = provider
                .cluster_name()
                .map_or(object.name_any(), str::to_owned);
            known.insert(
                (object.namespace().unwrap_or_default(), name),
                provider.spec,
            );
        }
    }
    let known = known
        .into_iter()
        .map(|((namespace, name), aws)| KnownCluster {
            name: ClusterRef::new(namespace, name),
            aws,
        });
    Ok(Some(known.collect()))
}
