//! Reading the objects of one kind from the management cluster.
//!
//! A `Search` says where to look, and opening it gives a `Source`. That holds the result of one list or, under
//! `--watch`, a cache that a watch keeps current. Commands read both in the same way.
//!
//! Users often have limited rights. The `open_*` methods differ in what they do when a list is refused: try the user's
//! own namespace, get the object by its name, or go on without the kind.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt, api::ListParams};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{Mirrored, explain, not_a_management_cluster, with_timeout};
use offramp_kinds::api::{Namespaced, has_code, list_in_pages};
use offramp_kinds::{Decoded, creation_time, reference};

use crate::page;

pub(crate) struct Source<K> {
    origin: Origin<K>,
    is_wanted: Box<dyn Fn(&K) -> bool>,
    /// The objects that cannot be decoded, and that the user has been told of.
    warned_of: RefCell<BTreeSet<String>>,
}

enum Origin<K> {
    Listed(Vec<Arc<Decoded<K>>>),
    Watched(Mirrored<Decoded<K>>),
}

#[derive(Clone)]
pub(crate) struct Search {
    pub client: kube::Client,
    /// None is every namespace.
    pub namespace: Option<String>,
    pub selectors: Config,
    pub is_watching: bool,
}

impl Search {
    pub(crate) fn named(&self, name: &str) -> Self {
        self.having("metadata.name", name)
    }

    /// The value must have been checked, because it goes into a selector.
    fn having(&self, field: &str, value: &str) -> Self {
        let selectors = Config::default().fields(&format!("{field}={value}"));
        Self {
            selectors,
            ..self.clone()
        }
    }

    pub(crate) fn labelled(&self, label: &str, value: &str) -> Self {
        let selectors = Config::default().labels(&format!("{label}={value}"));
        Self {
            selectors,
            ..self.clone()
        }
    }

    /// The same search in every namespace. offramp's own objects are in offramp's namespace, which `-n` does not name.
    pub(crate) fn everywhere(&self) -> Self {
        Self {
            namespace: None,
            ..self.clone()
        }
    }

    pub(crate) fn within(&self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..self.clone()
        }
    }

    /// For one of Cluster API's kinds, without which the command has no answer. It warns if only the user's own
    /// namespace could be listed, and fails if nothing could.
    pub(crate) async fn open_required<K: Namespaced + Default>(
        &self,
        is_wanted: impl Fn(&K) -> bool + Clone + 'static,
    ) -> Result<Source<K>, Failure> {
        let kinds = format!("{}s", K::kind(&()));
        let (opened, is_narrowed) = self.open_or_fall_back(is_wanted).await;
        if is_narrowed && opened.is_ok() {
            page::warn(&format!(
                "You may not list {kinds} everywhere, so this is namespace {:?} only.",
                self.client.default_namespace()
            ));
        }
        opened.map_err(|error| match has_code(&error, 404) {
            true => not_a_management_cluster(&kinds),
            false => explain(&format!("listing {kinds}"), &error),
        })
    }

    /// The objects called `name`. Without `--watch`, one in the namespace `current` is returned alone. Otherwise
    /// the whole search is listed for that name, so the result can have objects from several namespaces.
    pub(crate) async fn open_named<K: Namespaced + Default>(
        &self,
        name: &str,
        current: &str,
    ) -> anyhow::Result<Source<K>> {
        // Some users may get objects but not list them, so a get comes first.
        let api = Api::<Decoded<K>>::namespaced(self.client.clone(), current);
        let is_absent_here = match with_timeout(api.get_opt(name)).await {
            Ok(Some(Decoded {
                object,
                error: Some(error),
            })) => {
                anyhow::bail!("{} cannot be decoded: {error}", reference(&object))
            }
            Ok(Some(object)) if !self.is_watching => return Ok(Source::of(vec![Arc::new(object)])),
            here => matches!(here, Ok(None)),
        };
        match self.named(name).open_required(|_| true).await {
            Err(failure) if is_absent_here && failure.reason == ErrorReason::MissingPermission => {
                Ok(Source::default())
            }
            opened => Ok(opened?),
        }
    }

    /// Gets each (namespace, name), for a user who may not list the kind. An object that cannot be read is left out.
    /// They are read only once, even under `--watch`.
    pub(crate) async fn get_each<K: Namespaced + Default>(
        &self,
        names: BTreeSet<(String, String)>,
    ) -> Source<K> {
        let get = async |(namespace, name): (String, String)| {
            let api = Api::<Decoded<K>>::namespaced(self.client.clone(), &namespace);
            with_timeout(api.get(&name)).await.ok().map(Arc::new)
        };
        let objects = join_all(names.into_iter().map(get)).await;
        Source::of(objects.into_iter().flatten().collect())
    }

    /// offramp's records whose `field` has `value`, which `is_wanted` must test too. The server selects them if it can:
    /// that takes Kubernetes 1.31, and a CRD that names the field.
    ///
    /// The answer can do without records, so any error gives an empty source. It is normal that the user may not read
    /// them (403) or that offramp is not installed (404), so only other errors get a warning.
    pub(crate) async fn open_records<K: Namespaced + Default>(
        &self,
        field: Option<(&str, &str)>,
        is_wanted: impl Fn(&K) -> bool + Clone + 'static,
    ) -> Source<K> {
        let all = self.everywhere();
        let selected = field.map_or(all.clone(), |(field, value)| all.having(field, value));
        let opened = match selected.open(is_wanted.clone()).await {
            Err(error) if has_code(&error, 400) => all.open(is_wanted).await,
            opened => opened,
        };
        opened.unwrap_or_else(|error| {
            if !has_code(&error, 403) && !has_code(&error, 404) {
                let failure = explain(&format!("listing {}s", K::kind(&())), &error);
                page::warn(&text::printable(&format!(
                    "This answer lacks offramp's records: {failure}"
                )));
            }
            Source::default()
        })
    }

    /// If the user may not list the kind in every namespace, this tries the kubeconfig's namespace instead.
    /// The `bool` says whether it did.
    pub(crate) async fn open_or_fall_back<K: Namespaced + Default>(
        &self,
        is_wanted: impl Fn(&K) -> bool + Clone + 'static,
    ) -> (kube::Result<Source<K>>, bool) {
        match self.open(is_wanted.clone()).await {
            Err(error) if self.namespace.is_none() && has_code(&error, 403) => {
                let own = self.within(self.client.default_namespace());
                (own.open(is_wanted).await, true)
            }
            opened => (opened, false),
        }
    }

    pub(crate) async fn open<K: Namespaced + Default>(
        &self,
        is_wanted: impl Fn(&K) -> bool + 'static,
    ) -> kube::Result<Source<K>> {
        let api: &Api<Decoded<K>> = &match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let read_page = |page: ListParams| async move {
            let page = ListParams {
                label_selector: self.selectors.label_selector.clone(),
                field_selector: self.selectors.field_selector.clone(),
                ..page
            };
            with_timeout(api.list(&page)).await
        };
        let origin = if self.is_watching {
            // A watch retries its errors for ever. List one object first, so that a refusal is reported at once.
            read_page(ListParams::default().limit(1)).await?;
            let mirror = Mirrored::watch(api.clone(), self.selectors.clone());
            // If this fails, `check_watch` reports it.
            let _ = mirror.synced().await;
            Origin::Watched(mirror)
        } else {
            let keep = |object: Decoded<K>| is_wanted(&object).then_some(object);
            let listed = list_in_pages(read_page, keep).await?;
            Origin::Listed(listed.into_iter().map(Arc::new).collect())
        };
        Ok(Source {
            origin,
            is_wanted: Box::new(is_wanted),
            warned_of: RefCell::default(),
        })
    }
}

/// Where offramp is installed with no Cluster API, Machines and Clusters are not served. That is then no error.
pub(crate) fn absent_if<K: Namespaced + Default>(
    is_installed: bool,
    opened: Result<Source<K>, Failure>,
) -> Result<Source<K>, Failure> {
    match opened {
        Err(failure) if is_installed && failure.reason == ErrorReason::MachineNotFound => {
            Ok(Source::default())
        }
        opened => opened,
    }
}

impl<K: Namespaced + Default> Default for Source<K> {
    fn default() -> Self {
        Self::of(Vec::new())
    }
}

impl<K: Namespaced + Default> Source<K> {
    fn of(objects: Vec<Arc<Decoded<K>>>) -> Self {
        Self {
            origin: Origin::Listed(objects),
            is_wanted: Box::new(|_| true),
            warned_of: RefCell::default(),
        }
    }

    /// The wanted objects. One that cannot be decoded must not hide the others, so it is left out with a warning.
    pub(crate) fn objects(&self) -> Vec<Arc<Decoded<K>>> {
        let mut objects = match &self.origin {
            Origin::Listed(objects) => objects.clone(),
            Origin::Watched(mirror) => mirror.objects(),
        };
        objects.retain(|object| (self.is_wanted)(object));
        for object in &objects {
            let Some(error) = &object.error else { continue };
            let name = reference(&**object).to_string();
            let warning = format!("{name} cannot be decoded, and is left out: {error}");
            if self.warned_of.borrow_mut().insert(name) {
                page::warn(&text::printable(&warning));
            }
        }
        objects.retain(|object| object.error.is_none());
        objects
    }

    pub(crate) fn matching(&self, is_wanted: impl Fn(&K) -> bool) -> Vec<Arc<Decoded<K>>> {
        let objects = self.objects().into_iter();
        objects.filter(|it| is_wanted(it)).collect()
    }

    /// The matching object that was created last.
    pub(crate) fn latest(&self, is_wanted: impl Fn(&K) -> bool) -> Option<Arc<Decoded<K>>> {
        let objects = self.matching(is_wanted).into_iter();
        objects.max_by_key(|it| creation_time(&**it))
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = String> {
        self.objects().into_iter().filter_map(|it| it.namespace())
    }

    /// An error if the watch has failed, so that the objects may be out of date.
    pub(crate) fn check_watch(&self) -> Result<(), Failure> {
        match &self.origin {
            Origin::Listed(_) => Ok(()),
            Origin::Watched(mirror) => mirror
                .health()
                .unwrap_or_else(|| Err(offramp_clusters::api_timed_out())),
        }
    }
}
