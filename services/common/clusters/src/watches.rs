//! The mirrors of one kind in one cluster. Calls share them, and each lingers after its last use.

use std::sync::Arc;
use std::time::Duration;

use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use offramp::Failure;
use offramp_kinds::api::{Namespaced, Readable};
use tokio::sync::Semaphore;

use crate::changes::{Change, Changes};
use crate::lingering::Lingering;
use crate::mirror::{Grouping, Mirrored, Writer, watching};
use crate::{request, version};

pub(crate) const LINGER: Duration = Duration::from_secs(15);
/// This many selections of a kind get a watch of their own, so a small drain hears of nothing else in its cluster.
const OWN_WATCHES: usize = 4;

/// Some objects of one namespace, or of the whole cluster if `namespace` is empty.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    pub namespace: String,
    pub labels: Selector,
    /// A field and its value, which is not escaped. Within a namespace, the field must be `metadata.name`.
    pub field: Option<(&'static str, String)>,
}

impl Selection {
    fn config(&self) -> Config {
        Config {
            label_selector: Some(self.labels.to_string()).filter(|labels| !labels.is_empty()),
            field_selector: self
                .field
                .as_ref()
                .map(|(field, value)| format!("{field}={value}")),
            ..Config::default()
        }
    }

    fn key(&self, grouping: &'static str) -> Key {
        let Config {
            label_selector,
            field_selector,
            ..
        } = self.config();
        (
            self.namespace.clone(),
            label_selector,
            field_selector,
            grouping,
        )
    }
}

type Key = (String, Option<String>, Option<String>, &'static str);

pub(crate) struct Watches<K> {
    mirrors: Lingering<Key, Mirrored<K>>,
    source: Arc<Source<K>>,
}

struct Source<K> {
    client: Client,
    trim: fn(&mut K),
    lookups: Arc<Semaphore>,
    own_watches: Semaphore,
    changes: Changes<K>,
}

impl<K: Readable + Default> Watches<K> {
    pub(crate) fn new(client: &Client, lookups: &Arc<Semaphore>, trim: fn(&mut K)) -> Self {
        let source = Source {
            client: client.clone(),
            trim,
            lookups: lookups.clone(),
            own_watches: Semaphore::new(OWN_WATCHES),
            changes: Changes::new(client.clone(), trim),
        };
        Self {
            mirrors: Lingering::new(LINGER),
            source: Arc::new(source),
        }
    }

    /// The whole kind, or the objects with one value of a field, on a watch of its own.
    pub(crate) fn in_cluster(
        &self,
        field: Option<(&'static str, String)>,
        by: Grouping<K>,
        group: &str,
    ) -> Mirrored<K> {
        let selection = Selection {
            field,
            ..Selection::default()
        };
        let Source { client, trim, .. } = &*self.source;
        let start = || Mirrored::on_watch(Api::all(client.clone()), selection.config(), *trim, by);
        self.mirrors.get(selection.key(""), start).group(group)
    }

    pub(crate) fn has_whole_cluster(&self) -> bool {
        self.mirrors.contains(&Selection::default().key(""))
    }
}

impl<K: Namespaced + Default> Watches<K> {
    /// However many of these there are, they take at most `OWN_WATCHES` watches and one more.
    pub(crate) fn in_namespace(
        &self,
        selection: Selection,
        by: Grouping<K>,
        group: &'static str,
    ) -> Mirrored<K> {
        let (key, source) = (selection.key(group), self.source.clone());
        let copy = move |writer| source.clone().copy(selection.clone(), writer);
        self.mirrors
            .get(key, || Mirrored::start(by, copy))
            .group(group)
    }
}

impl<K: Namespaced + Default> Source<K> {
    async fn copy(self: Arc<Self>, selection: Selection, writer: Writer<K>) -> Result<(), Failure> {
        let api = Api::<K>::namespaced(self.client.clone(), &selection.namespace);
        let config = selection.config();
        if let Ok(_own) = self.own_watches.try_acquire() {
            return writer.follow(api, config, self.trim).await;
        }
        let mut changes = self.changes.listen(&selection.namespace);
        // The list is made even if the watch has failed, for a user who may only list.
        let mut next = changes.recv().await;
        let params = ListParams {
            label_selector: config.label_selector,
            field_selector: config.field_selector,
            ..ListParams::default()
        };
        let mut list = {
            let _turn = self.lookups.acquire().await;
            request(&watching::<K>(), api.list(&params)).await?
        };
        let listed_at = list
            .metadata
            .resource_version
            .and_then(|it| it.parse().ok());
        list.items.iter_mut().for_each(self.trim);
        writer.replace(list.items);

        let is_selected = |object: &K| {
            selection.labels.matches(object.labels())
                && selection
                    .field
                    .as_ref()
                    .is_none_or(|(_, name)| *name == object.name_any())
        };
        while let Some(change) = next {
            match change {
                Change::Listening => {}
                Change::Failed(failure) => return Err(failure),
                // The list has this change already, and perhaps a later one.
                Change::Put(it) | Change::Gone(it)
                    if version(&*it).is_some_and(|it| Some(it) <= listed_at) => {}
                Change::Put(object) if is_selected(&object) => writer.put(object),
                Change::Put(object) | Change::Gone(object) => writer.remove(&object),
            }
            next = changes.recv().await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use k8s_openapi::api::core::v1::Pod;
    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;

    fn pod(namespace: &str, name: &str, app: &str, version: &str) -> Value {
        json!({"metadata": {"namespace": namespace, "name": name, "labels": {"app": app}, "resourceVersion": version}})
    }

    #[tokio::test(start_paused = true)]
    async fn a_selection_on_the_shared_watch_takes_only_its_own_changes_since_its_list() {
        let events = [
            ("DELETED", pod("shop", "recreated", "web", "2")),
            ("MODIFIED", pod("shop", "relabelled", "db", "6")),
            ("DELETED", pod("shop", "deleted", "web", "7")),
            ("ADDED", pod("other", "foreign", "web", "8")),
            ("ADDED", pod("shop", "unrelated", "db", "9")),
            ("ADDED", pod("shop", "new", "web", "10")),
        ];
        let events = events
            .map(|(type_, object)| json!({"type": type_, "object": object}).to_string())
            .join("\n");
        let listed =
            ["recreated", "relabelled", "deleted"].map(|name| pod("shop", name, "web", "3"));
        let watches = Arc::new(AtomicUsize::new(0));
        let api_server = tower::service_fn(move |request: http::Request<Body>| {
            let uri = request.uri().to_string();
            let body = if uri.contains("watch=true") {
                (watches.fetch_add(1, Ordering::Relaxed) == 0).then(|| events.clone())
            } else {
                let version = if uri.contains("/shop/") { "5" } else { "1" };
                Some(json!({"metadata": {"resourceVersion": version}, "items": listed}).to_string())
            };
            async move {
                let Some(body) = body else {
                    return std::future::pending().await;
                };
                Ok::<_, Infallible>(http::Response::new(Body::from(body.into_bytes())))
            }
        });
        let client = Client::new(api_server, "default");
        let pods = Watches::<Pod>::new(&client, &Arc::new(Semaphore::new(1)), |_| {});
        pods.source.own_watches.forget_permits(OWN_WATCHES);

        let labels = Selector::from_iter([("app", "web")]);
        let selection = Selection {
            namespace: "shop".into(),
            labels,
            field: None,
        };
        let mut web = pods.in_namespace(selection, |_| String::new(), "");
        while web.get("shop", "new").is_none() {
            tokio::time::timeout(Duration::from_secs(30), web.changed())
                .await
                .unwrap();
        }
        let names: Vec<_> = web.objects().iter().map(|pod| pod.name_any()).collect();
        assert_eq!(names, ["new", "recreated"]);
    }
}
