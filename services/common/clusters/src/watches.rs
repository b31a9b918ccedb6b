//! The mirrors of one kind in one cluster. Calls share them, and each lingers after its last use.

use std::sync::Arc;
use std::time::Duration;

use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use offramp::Failure;
use offramp_kinds::api::Readable;
use tokio::sync::Semaphore;

use crate::changes::{Change, Changes};
use crate::lingering::Lingering;
use crate::mirror::{Grouping, Mirrored, Writer, watching};
use crate::{request, version};

pub(crate) const LINGER: Duration = Duration::from_secs(15);

/// The objects of one part of a kind that have some labels.
#[derive(Clone)]
pub(crate) struct Selection<K> {
    pub part: String,
    /// `api` and the field selector `fields` together give exactly that part.
    pub api: Api<K>,
    pub fields: Option<String>,
    pub labels: Selector,
}

pub(crate) struct Watches<K> {
    /// By part, labels and group. None is the whole kind.
    mirrors: Lingering<Option<(String, String, &'static str)>, Mirrored<K>>,
    source: Arc<Source<K>>,
}

struct Source<K> {
    client: Client,
    trim: fn(&mut K),
    part_of: Grouping<K>,
    lookups: Arc<Semaphore>,
    own_watches: Semaphore,
    changes: Changes<K>,
}

impl<K: Readable + Default> Watches<K> {
    /// `part_of` divides the kind, and an object must never move from one part that is selected to another. The first
    /// `own_watches` selections get a watch of their own, so that a small drain hears of nothing else in its cluster.
    pub(crate) fn new(
        (client, lookups): (&Client, &Arc<Semaphore>),
        trim: fn(&mut K),
        part_of: Grouping<K>,
        own_watches: usize,
    ) -> Self {
        let source = Source {
            client: client.clone(),
            trim,
            part_of,
            lookups: lookups.clone(),
            own_watches: Semaphore::new(own_watches),
            changes: Changes::new(client.clone(), trim, part_of),
        };
        Self {
            mirrors: Lingering::new(LINGER),
            source: Arc::new(source),
        }
    }

    /// One part, from a copy of the whole kind.
    pub(crate) fn part_of_whole(&self, part: &str) -> Mirrored<K> {
        let (client, trim) = (self.source.client.clone(), self.source.trim);
        let copy = move |writer: Writer<K>| {
            writer.follow(Api::all(client.clone()), Config::default(), trim)
        };
        let start = || Mirrored::start(self.source.part_of, copy);
        self.mirrors.get(None, start).group(part)
    }

    pub(crate) fn has_whole(&self) -> bool {
        self.mirrors.contains(&None)
    }

    /// However many selections there are, they take at most `own_watches` watches and one more.
    pub(crate) fn select(
        &self,
        selection: Selection<K>,
        by: Grouping<K>,
        group: &'static str,
    ) -> Mirrored<K> {
        let key = (selection.part.clone(), selection.labels.to_string(), group);
        let source = self.source.clone();
        let copy = move |writer| source.clone().copy(selection.clone(), writer);
        let start = || Mirrored::start(by, copy);
        self.mirrors.get(Some(key), start).group(group)
    }
}

impl<K: Readable + Default> Source<K> {
    async fn copy(
        self: Arc<Self>,
        selection: Selection<K>,
        writer: Writer<K>,
    ) -> Result<(), Failure> {
        let config = Config {
            label_selector: Some(selection.labels.to_string()).filter(|labels| !labels.is_empty()),
            field_selector: selection.fields,
            ..Config::default()
        };
        if let Ok(_own) = self.own_watches.try_acquire() {
            return writer.follow(selection.api, config, self.trim).await;
        }
        let mut changes = self.changes.listen(&selection.part);
        // The list is made even if the watch has failed, for a user who may only list.
        let mut next = changes.recv().await;
        let params = ListParams {
            label_selector: config.label_selector,
            field_selector: config.field_selector,
            ..ListParams::default()
        };
        let mut list = {
            let _turn = self.lookups.acquire().await;
            request(&watching::<K>(), selection.api.list(&params)).await?
        };
        let listed_at = list
            .metadata
            .resource_version
            .and_then(|it| it.parse().ok());
        list.items.iter_mut().for_each(self.trim);
        writer.replace(list.items);

        while let Some(change) = next {
            match change {
                Change::Listening => {}
                Change::Failed(failure) => return Err(failure),
                // The list has this change already, and perhaps a later one.
                Change::Put(it) | Change::Gone(it)
                    if version(&*it).is_some_and(|it| Some(it) <= listed_at) => {}
                Change::Put(it) if selection.labels.matches(it.labels()) => writer.put(it),
                Change::Put(it) | Change::Gone(it) => writer.remove(&it),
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
        let namespace = |pod: &Pod| pod.namespace().unwrap();
        let pods = Watches::new(
            (&client, &Arc::new(Semaphore::new(1))),
            |_| {},
            namespace,
            0,
        );
        let selection = Selection {
            part: "shop".into(),
            api: Api::namespaced(client, "shop"),
            fields: None,
            labels: Selector::from_iter([("app", "web")]),
        };
        let mut web = pods.select(selection, |_| String::new(), "");
        while web.get("shop", "new").is_none() {
            tokio::time::timeout(Duration::from_secs(30), web.changed())
                .await
                .unwrap();
        }
        let names: Vec<_> = web.objects().iter().map(|pod| pod.name_any()).collect();
        assert_eq!(names, ["new", "recreated"]);
    }
}
