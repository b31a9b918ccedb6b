//! Watches that outlive errors, silence and objects that cannot be decoded.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use offramp::text;
use offramp_kinds::api::{Namespaced, WATCH_SECONDS, has_code};
use offramp_kinds::capi::PoolKind;
use offramp_kinds::{Decoded, marks, reference};

/// kube's own back-off grows to a minute over a few API restarts, and no deletion or pause is seen meanwhile.
const REWATCH_AFTER: Duration = Duration::from_secs(1);
const PAGE_SIZE: u32 = 100;

/// Objects that have changed, each once its cache shows that. It must be polled for the cache to fill.
pub(crate) type Changes<K> = BoxStream<'static, Arc<Decoded<K>>>;

/// MachineSets or MachineDeployments.
pub(super) fn pools<K: PoolKind>(
    client: &Client,
    namespace: Option<&str>,
) -> (Store<Decoded<K>>, Changes<K>) {
    cached(client, namespace, |pool: &mut K| {
        pool.status.conditions = Vec::new()
    })
}

pub(crate) fn cached<K: Namespaced + Default>(
    client: &Client,
    namespace: Option<&str>,
    trim: fn(&mut K),
) -> (Store<Decoded<K>>, Changes<K>) {
    let (store, writer) = reflector::store();
    let changes = changes(
        events(client, namespace, trim).reflect(writer),
        store.clone(),
    );
    (store, changes)
}

/// Whether the kind's CRD is installed, in the version that offramp reads.
pub(crate) async fn is_served<K: Namespaced>(client: &Client) -> kube::Result<bool> {
    match client.list_api_group_resources(&K::api_version(&())).await {
        Ok(list) => Ok(list
            .resources
            .iter()
            .any(|served| served.name == K::plural(&()))),
        Err(error) if has_code(&error, 404) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Watches the objects of `namespace`, or with None of every namespace. `trim` drops what is not worth caching.
pub(super) fn events<K: Namespaced + Default>(
    client: &Client,
    namespace: Option<&str>,
    trim: fn(&mut K),
) -> BoxStream<'static, watcher::Result<Event<Decoded<K>>>> {
    let api = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let config = watcher::Config::default()
        .page_size(PAGE_SIZE)
        .timeout(WATCH_SECONDS);
    let pause_after = |error: watcher::Error| async move {
        tracing::warn!(%error, kind = %K::kind(&()), "a watch failed");
        tokio::time::sleep(REWATCH_AFTER.mul_f64(1.0 + fastrand::f64())).await;
        Err(error)
    };
    let prepare = move |decoded: &mut Decoded<K>| {
        if let Some(error) = &decoded.error {
            let error = text::printable(error);
            tracing::warn!(object = %reference(decoded), error, "an object cannot be decoded");
        }
        decoded
            .annotations_mut()
            .retain(|key, _| key.contains(".x-k8s.io") || marks::resembles_a_mark(key));
        trim(&mut decoded.object);
    };
    watcher::watcher(api, config)
        .or_else(pause_after)
        .modify(prepare)
        .boxed()
}

/// The objects that have changed. `events` must already have passed through `store`. The objects of a fresh list reach
/// the store only at the list's end, so they are all yielded then.
pub(super) fn changes<K: Resource<DynamicType = ()> + Clone + Send + Sync + 'static>(
    events: impl Stream<Item = watcher::Result<Event<Decoded<K>>>> + Send + 'static,
    store: Store<Decoded<K>>,
) -> Changes<K> {
    let objects = move |event| match event {
        Event::Apply(object) => vec![Arc::new(object)],
        Event::InitDone => store.state(),
        Event::Init | Event::InitApply(_) | Event::Delete(_) => Vec::new(),
    };
    events
        .filter_map(|event| ready(event.ok()))
        .map(objects)
        .flat_map(futures::stream::iter)
        .boxed()
}
