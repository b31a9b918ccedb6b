//! What Kubernetes says about a Cluster's place in AWS, and about whether it is dead.
//!
//! The region, VPC and identity come from the provider's object, an AWSCluster or an AWSManagedControlPlane. Once that
//! is gone, they come from the Cluster's ClusterTeardown record. They never come from the request: otherwise a caller
//! with rights on one Cluster could name any VPC.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use offramp::infra_teardown::v1::{Link, Scope};
use offramp::{Blocker, BlockerReason, ClusterRef, ErrorReason, Failure, ObjectRef};
use offramp_clusters::{absent_is_none, request_management};
use offramp_kinds::capa::{self, AwsCluster, IdentityRef};
use offramp_kinds::capi::Cluster;
use offramp_kinds::records::{ClusterTeardown, NotedVolumes, TeardownStatus};
use offramp_kinds::{is_deleting, reference};

use super::{open, validate};
use crate::{Shared, aws::Cloud, identity, listing::list_kind, plan::Provider};

/// A Cluster's place in AWS, and the identity with which to reach it.
pub(crate) struct Placement {
    cluster: Cluster,
    pub scope: Scope,
    pub(super) identity: IdentityRef,
    pub(super) provider: Option<AwsCluster>,
    pub(super) provider_annotations: BTreeMap<String, String>,
    pub(super) links: Vec<Link>,
    pub(super) volumes: Option<NotedVolumes>,
    client: Client,
}

impl Placement {
    pub(crate) async fn find(shared: &Shared, name: &ClusterRef) -> Result<Self, Failure> {
        Self::find_even_if_gone(shared, name, "").await
    }

    /// With a `uid`, a Cluster that has gone is placed by its record.
    pub(super) async fn find_even_if_gone(
        shared: &Shared,
        name: &ClusterRef,
        uid: &str,
    ) -> Result<Self, Failure> {
        let management = shared
            .management
            .as_ref()
            .ok_or_else(|| Failure::invalid("naming a Cluster needs Kubernetes"))?;
        let cluster = match management.cluster(name).await {
            found if uid.is_empty() => found?,
            Ok(cluster) if cluster.uid().as_deref() == Some(uid) => cluster,
            Err(failure) if failure.reason != ErrorReason::ClusterNotFound => return Err(failure),
            _ => gone_cluster(name, uid)?,
        };
        let client = management.management().clone();
        let (provider, record) = tokio::try_join!(
            read_provider(&client, &cluster),
            read_record(&client, &cluster)
        )?;
        let recorded = record.scope.clone().map(Scope::from);
        let links = record.links();

        let live = provider
            .as_ref()
            .map(|provider| &provider.spec)
            .filter(|spec| !spec.network.vpc.id.is_empty())
            .map(|spec| Scope {
                account_id: String::new(),
                region: spec.region.clone(),
                vpc_id: spec.network.vpc.id.clone(),
                cluster_name: name.name.clone(),
                kubernetes_name: spec.eks_cluster_name.clone(),
            });
        let scope = match (live.map(validate).transpose()?, recorded) {
            (Some(live), Some(recorded))
                if (&live.region, &live.vpc_id) == (&recorded.region, &recorded.vpc_id) =>
            {
                Scope {
                    account_id: recorded.account_id,
                    ..live
                }
            }
            // The VPC id of an AWSManagedControlPlane can be edited. A deleting Cluster that names another VPC than its
            // record is refused, so that the edit cannot redirect the teardown.
            (Some(live), Some(recorded)) if is_deleting(&cluster) => {
                let message = format!(
                    "Cluster {name} now names {}, and was recorded in {}",
                    live.vpc_id, recorded.vpc_id
                );
                return Err(Failure::new(ErrorReason::TargetMismatch, message)
                    .with_remedy("Put spec.network.vpc.id back."));
            }
            (Some(scope), _) | (None, Some(scope)) => scope,
            (None, None) => {
                return Err(Failure::new(
                    ErrorReason::VpcUnknown,
                    format!("no AWSCluster, AWSManagedControlPlane or record names a VPC for Cluster {name}"),
                )
                .with_remedy("If it has one, use kubectl offramp teardown --vpc."));
            }
        };
        let (identity, provider_annotations) = match &provider {
            Some(provider) => (provider.spec.identity_ref.clone(), provider.limits()),
            None => (
                record.identity.map(|stored| IdentityRef {
                    kind: stored.kind,
                    name: stored.name,
                }),
                record.provider_annotations,
            ),
        };
        let identity = identity.unwrap_or_else(identity::default_identity);
        Ok(Self {
            cluster,
            scope,
            identity,
            provider,
            provider_annotations,
            links,
            volumes: record.volumes,
            client,
        })
    }

    pub(crate) async fn open(&self, shared: &Shared) -> Result<(Scope, Cloud), Failure> {
        let config = identity::credentials(
            shared,
            &self.client,
            &self.identity,
            &self.cluster.to_ref().namespace,
            &self.scope.region,
        )
        .await?;
        open(shared, &config, self.scope.clone()).await
    }

    /// How far the provider has come with its deletion. None once the provider's object is gone.
    pub(super) fn progress(&self) -> Option<Provider> {
        let provider = self.provider.as_ref()?;
        let owner = capa::network_owner(&self.cluster)?;
        Some(Provider {
            object: ObjectRef::new(&owner.kind, self.cluster.to_ref().namespace, &owner.name),
            is_deleting: provider.metadata.deletion_timestamp.is_some(),
            has_signalled: provider.gives_sweep_signal(),
        })
    }

    /// Why nothing may be deleted, as far as Kubernetes tells.
    pub(super) async fn hold(&self, shared: &Shared) -> Result<Option<Blocker>, Failure> {
        let hold = |reason, message: &str, remedy: &str| {
            Some(Blocker::lasting(reason, reference(&self.cluster), message).with_remedy(remedy))
        };
        if !is_deleting(&self.cluster) {
            return Ok(hold(
                BlockerReason::ClusterAlive,
                "the Cluster is not being deleted",
                "Delete the Cluster first.",
            ));
        }
        if self.cluster.is_paused()
            || self.cluster.is_moving()
            || self.provider.as_ref().is_some_and(AwsCluster::is_paused)
        {
            return Ok(hold(
                BlockerReason::Paused,
                "the Cluster or its provider's object is paused or being moved",
                "Unpause it.",
            ));
        }
        if self.provider_annotations.contains_key(capa::MANAGED_BY) {
            let message = format!(
                "the annotation {} says that something else manages this infrastructure",
                capa::MANAGED_BY
            );
            return Ok(hold(
                BlockerReason::KeptResource,
                &message,
                "Remove it with that tool.",
            ));
        }
        // Until the provider's object is deleting, the plan holds everything anyway.
        if self
            .progress()
            .is_some_and(|provider| !provider.is_deleting)
        {
            return Ok(None);
        }
        let rival = self.find_rival(&shared.settings.namespaces).await?;
        Ok(rival.and_then(|rival| {
            hold(
                BlockerReason::ClusterAlive,
                &format!("{rival} uses the same name and VPC, so tags cannot tell the two apart"),
                "Delete it too, or clean up by hand.",
            )
        }))
    }

    /// Finds a rival: the provider's object of another cluster that has the same VPC and one of the same names, and is
    /// not on its way out. Tags cannot tell its resources from this Cluster's.
    async fn find_rival(&self, namespaces: &[String]) -> Result<Option<ObjectRef>, Failure> {
        let own_uid = self
            .provider
            .as_ref()
            .and_then(|provider| provider.metadata.uid.as_ref());
        let ours = [&self.scope.cluster_name, &self.scope.kubernetes_name];
        let is_rival = |other: &AwsCluster| {
            let mut names = [
                other.cluster_name().or(other.metadata.name.as_deref()),
                Some(&other.spec.eks_cluster_name),
            ]
            .into_iter()
            .flatten();
            // A cluster that is past its machines is no rival, or two that are deleted together would block each other.
            // The provider may never signal that for an EKS cluster, so for one of those it is enough to be deleting.
            // That is safe because its instances and interfaces carry its own EKS name, and cannot be taken for this
            // one's.
            let is_deleting_eks = !other.spec.eks_cluster_name.is_empty()
                && other.spec.eks_cluster_name != self.scope.kubernetes_name
                && other.metadata.deletion_timestamp.is_some();
            let is_leaving = (other.gives_sweep_signal() || is_deleting_eks) && !other.is_paused();
            !is_leaving
                && other.metadata.uid.as_ref() != own_uid
                && other.spec.network.vpc.id == self.scope.vpc_id
                && names.any(|name| ours.iter().any(|it| *it == name))
        };
        for (group, kind) in capa::KINDS {
            let resource = capa::api_resource(group, kind);
            let others = list_kind(&self.client, namespaces, &resource).await?;
            let rival = others
                .into_iter()
                .flatten()
                .find(|other| AwsCluster::from_dynamic(other).is_some_and(|it| is_rival(&it)));
            if let Some(rival) = rival {
                let namespace = rival.namespace().unwrap_or_default();
                return Ok(Some(ObjectRef::new(kind, namespace, rival.name_any())));
            }
        }
        Ok(None)
    }
}

/// Stands in for a Cluster that has gone: it is deleting, and has no provider's object.
fn gone_cluster(name: &ClusterRef, uid: &str) -> Result<Cluster, Failure> {
    // The UID goes into a field selector.
    offramp::text::check_name("a Cluster's UID", uid)?;
    let mut cluster = Cluster::default();
    cluster.metadata.namespace = Some(name.namespace.clone());
    cluster.metadata.name = Some(name.name.clone());
    cluster.metadata.uid = Some(uid.to_owned());
    cluster.metadata.deletion_timestamp = Some(Time(Timestamp::now()));
    Ok(cluster)
}

async fn read_provider(client: &Client, cluster: &Cluster) -> Result<Option<AwsCluster>, Failure> {
    let Some(owner) = capa::network_owner(cluster) else {
        return Ok(None);
    };
    let resource = capa::api_resource(&owner.api_group, &owner.kind);
    let api = Api::<DynamicObject>::namespaced_with(
        client.clone(),
        &cluster.to_ref().namespace,
        &resource,
    );
    let Some(object) = request_management(
        &format!("reading the {}", owner.kind),
        absent_is_none(api.get(&owner.name)),
    )
    .await?
    else {
        return Ok(None);
    };
    let provider = AwsCluster::from_dynamic(&object);
    // Cluster API adopts the object a moment after the Cluster is created.
    let has_no_owner = provider
        .as_ref()
        .is_some_and(|it| it.cluster_name().is_none());
    if has_no_owner && !is_deleting(cluster) {
        return Err(Failure::new(
            ErrorReason::VpcUnknown,
            format!(
                "Cluster API has not adopted {} {} yet",
                owner.kind, owner.name
            ),
        )
        .with_remedy("Try again in a moment."));
    }
    // Anybody can point a Cluster at another Cluster's object, so the object must name this Cluster as its owner.
    let provider = provider.filter(|provider| provider.cluster_name() == Some(&cluster.name_any()));
    let unowned = || {
        Failure::new(
            ErrorReason::TargetMismatch,
            format!(
                "{} {} is not owned by Cluster {}",
                owner.kind,
                owner.name,
                cluster.to_ref()
            ),
        )
    };
    provider.map(Some).ok_or_else(unowned)
}

/// The status of the Cluster's ClusterTeardown, or an empty one. The service finds the record in its own namespace. The
/// CLI does not know where offramp is installed, so all namespaces are tried next. A list that is forbidden counts as
/// empty.
async fn read_record(client: &Client, cluster: &Cluster) -> Result<TeardownStatus, Failure> {
    let named = ListParams::default().fields(&format!(
        "metadata.name={}",
        cluster.uid().unwrap_or_default()
    ));
    let mut found = Vec::new();
    for api in [
        Api::<ClusterTeardown>::default_namespaced(client.clone()),
        Api::all(client.clone()),
    ] {
        match request_management(
            "reading the ClusterTeardown",
            absent_is_none(api.list(&named)),
        )
        .await
        {
            Err(failure) if failure.reason == ErrorReason::MissingPermission => {}
            listed => found.extend(listed?.into_iter().flatten()),
        }
        if !found.is_empty() {
            break;
        }
    }
    Ok(found
        .pop()
        // The caller's rights were checked for the name, and it may have chosen the UID.
        .filter(|record| record.spec.cluster_ref() == cluster.to_ref())
        .and_then(|record| record.status)
        .unwrap_or_default())
}
