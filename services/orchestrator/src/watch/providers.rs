//! Reading providers' objects, whose kinds are known only at run time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client, ResourceExt};
use moka::future::Cache;
use offramp_decide::Lookup;
use offramp_kinds::capi::{Cluster, ProviderRef};
use offramp_kinds::records::MachineRemovalSpec;
use parking_lot::Mutex;

/// How long a read counts as current. Providers' objects are not watched: they matter only while a Machine or a Cluster
/// is being deleted.
pub(crate) const LOOKUP_LIFE: Duration = Duration::from_secs(5);

/// The providers' objects that a removal depends on.
pub(crate) struct ProviderObjects {
    pub control_plane: Lookup,
    pub infrastructure: Lookup,
}

pub(crate) struct Providers {
    client: Client,
    kinds: Mutex<HashMap<(String, String), ApiResource>>,
    /// By the Cluster's UID.
    control_planes: Cache<String, Lookup>,
}

impl Providers {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            kinds: Mutex::default(),
            control_planes: Cache::builder().time_to_live(LOOKUP_LIFE).build(),
        }
    }

    pub(crate) async fn of_removal(
        &self,
        spec: &MachineRemovalSpec,
        cluster: Option<&Cluster>,
    ) -> ProviderObjects {
        let (control_plane, infrastructure) = tokio::join!(
            self.control_plane(cluster),
            self.get(&spec.namespace, &spec.infrastructure)
        );
        ProviderObjects {
            control_plane,
            infrastructure,
        }
    }

    /// All of a Cluster's removals share one read.
    async fn control_plane(&self, cluster: Option<&Cluster>) -> Lookup {
        let Some(cluster) = cluster else {
            return Lookup::Unknown;
        };
        let Some(object) = &cluster.spec.control_plane_ref else {
            return Lookup::Missing;
        };
        let namespace = cluster.namespace().unwrap_or_default();
        let uid = cluster.uid().unwrap_or_default();
        let read = self.get(&namespace, object);
        self.control_planes.get_with(uid, read).await
    }

    pub(crate) async fn get(&self, namespace: &str, object: &ProviderRef) -> Lookup {
        let Some(resource) = self.resource(object).await else {
            return Lookup::Unknown;
        };
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), namespace, &resource);
        match api.get(&object.name).await {
            Ok(found) => Lookup::Present(Arc::new(found)),
            // A version that is no longer served also answers 404, but names no object.
            Err(kube::Error::Api(status))
                if status.code == 404
                    && status
                        .details
                        .as_ref()
                        .is_some_and(|it| it.name == object.name) =>
            {
                Lookup::Missing
            }
            Err(error) => {
                tracing::debug!(%error, kind = object.kind, name = object.name, "cannot read a provider's object");
                self.kinds
                    .lock()
                    .remove(&(object.api_group.clone(), object.kind.clone()));
                Lookup::Unknown
            }
        }
    }

    async fn resource(&self, object: &ProviderRef) -> Option<ApiResource> {
        // A provider's kind always has an API group. Refusing the core group means that no reference can make the
        // orchestrator read a Secret.
        if object.api_group.is_empty() {
            return None;
        }
        let key = (object.api_group.clone(), object.kind.clone());
        if let Some(known) = self.kinds.lock().get(&key) {
            return Some(known.clone());
        }
        let group = kube::discovery::group(&self.client, &object.api_group)
            .await
            .ok()?;
        let mut served = group
            .recommended_resources()
            .into_iter()
            .chain(group.resources_by_stability());
        let (resource, _) = served.find(|(resource, _)| resource.kind == object.kind)?;
        self.kinds.lock().insert(key, resource.clone());
        Some(resource)
    }
}
