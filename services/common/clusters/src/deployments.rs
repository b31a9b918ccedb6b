//! The part of a cluster's [`View`] that reads Deployments, their pods, and the selectors that a surge could upset.
//!
//! A Deployment is watched only while one of its pods is held or surges. Otherwise it is read once.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::Selector;
use kube::runtime::watcher::Config;
use kube::{Api, Client, api::ListParams};
use offramp::{Failure, ObjectRef};
use offramp_disruption::selector::{of_policy, of_service};
use offramp_kinds::marks::surge::HASH_LABEL;

use crate::lingering::Lingering;
use crate::mirror::{Mirror, Mirrored};
use crate::view::LINGER;
use crate::{RecentReads, View, request, trim};

/// How long a read is reused. It is long enough for a drain to use what its preview has just read. It is no longer,
/// because somebody who annotates a Deployment and then drains expects the drain to see the annotation.
const READ_LIFE: Duration = Duration::from_secs(2);

/// A Service or NetworkPolicy, with one of its selectors that mentions `pod-template-hash`. A surge changes that
/// label on the pod that it isolates, so such a selector may gain or lose the pod.
pub type HashSelector = (ObjectRef, Selector);
/// A namespace, and a name or a selector.
type Key = (String, String);

pub struct Deployments {
    client: Client,
    recent: RecentReads<Key, Option<Arc<Deployment>>>,
    watched: Lingering<Key, Mirror<Deployment>>,
    pods: Lingering<Key, Mirror<Pod>>,
    /// By namespace.
    hash_selectors: RecentReads<String, Vec<HashSelector>>,
}

impl Deployments {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            recent: RecentReads::new(READ_LIFE),
            watched: Lingering::new(LINGER),
            pods: Lingering::new(LINGER),
            hash_selectors: RecentReads::new(READ_LIFE),
        }
    }

    pub async fn read(
        &self,
        view: &View,
        (namespace, name): &Key,
    ) -> Result<Option<Arc<Deployment>>, Failure> {
        let read = async {
            let api = Api::namespaced(self.client.clone(), namespace);
            let mut deployment = view.look_up(&api, name).await?;
            deployment.iter_mut().for_each(trim::deployment);
            Ok(deployment.map(Arc::new))
        };
        self.recent
            .get((namespace.clone(), name.clone()), read)
            .await
    }

    /// Watches one Deployment. The name goes into a field selector unescaped, so pass only the name of a Deployment
    /// that has been read.
    pub fn watch(&self, key @ (namespace, name): &Key) -> Mirrored<Deployment> {
        let start = || {
            let only = Config::default().fields(&format!("metadata.name={name}"));
            let api = Api::namespaced(self.client.clone(), namespace);
            Mirror::start(api, only, trim::deployment, |_| String::new())
        };
        Mirrored::new(self.watched.get(key.clone(), start), "")
    }

    /// The pods that a Deployment's selector matches, on any Node or on none.
    pub fn watch_pods(&self, namespace: &str, selector: &Selector) -> Mirrored<Pod> {
        let start = || {
            let api = Api::namespaced(self.client.clone(), namespace);
            Mirror::start(
                api,
                Config::default().labels_from(selector),
                trim::pod,
                |_| String::new(),
            )
        };
        let key = (namespace.to_owned(), selector.to_string());
        Mirrored::new(self.pods.get(key, start), "")
    }

    pub async fn hash_selectors(&self, namespace: &str) -> Result<Vec<HashSelector>, Failure> {
        let read = async {
            let all = ListParams::default();
            let services = Api::<Service>::namespaced(self.client.clone(), namespace);
            let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            let (services, policies) = tokio::try_join!(
                request("listing Services", services.list(&all)),
                request("listing NetworkPolicies", policies.list(&all)),
            )?;
            let mut selectors: Vec<_> = services.iter().filter_map(of_service).collect();
            selectors.extend(policies.iter().flat_map(of_policy));
            selectors.retain(|(_, selector)| selector.to_string().contains(HASH_LABEL));
            Ok(selectors)
        };
        self.hash_selectors.get(namespace.to_owned(), read).await
    }
}
