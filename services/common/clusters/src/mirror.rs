//! An in-memory copy of some objects, which a watch keeps current.
//!
//! After an error the objects are listed again. Until that succeeds, readers still get the old objects and
//! [`Mirrored::health`] returns the error, so check it before acting on them. An expired watch is not reported as an
//! error, and a user who may list but not watch is served by polling.
//!
//! The objects are kept in groups, such as the pods of one Node. A reader sees one group, and is not woken by changes
//! to the others. A mirror that needs no groups puts everything in the group `""`.

use std::any::Any;
use std::collections::{BTreeMap, HashMap, hash_map::Entry};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use offramp::{ErrorReason, Failure};
use offramp_kinds::api::{Readable, WATCH_SECONDS, has_code};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::errors::{explain, request};

/// How often somebody who may list but not watch lists again. `kubectl drain` polls as often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A namespace and a name.
type Key = (String, String);
pub(crate) type Grouping<K> = fn(&K) -> String;

pub(crate) fn ungrouped<K>(_: &K) -> String {
    String::new()
}

struct State<K> {
    groups: HashMap<String, Group<K>>,
    group_of: HashMap<Key, String>,
    /// Counts the inserts and removals, in all groups.
    changes: u64,
    /// None until the first list ends.
    health: Option<Result<(), Failure>>,
    lists: u64,
}

struct Group<K> {
    members: BTreeMap<Key, Arc<K>>,
    /// The value of `State::changes` when this group last changed.
    version: u64,
}

/// One group of a mirror. The watch runs until the last of these is dropped.
pub struct Mirrored<K> {
    state: watch::Receiver<State<K>>,
    group: String,
    /// The group's `State::version_of` when this reader was made, or when `changed` last returned.
    seen: (u64, u64),
    _keeps_running: Arc<dyn Any + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct Writer<K> {
    group: Grouping<K>,
    state: watch::Sender<State<K>>,
}

impl<K: Readable> Mirrored<K> {
    /// Calls `copy` again and again. It lists, follows the changes, and returns `Ok` if its watch has expired.
    pub(crate) fn start<Copying>(
        group: Grouping<K>,
        copy: impl Fn(Writer<K>) -> Copying + Send + 'static,
    ) -> Self
    where
        Copying: Future<Output = Result<(), Failure>> + Send,
    {
        let (sender, state) = watch::channel(State {
            groups: HashMap::new(),
            group_of: HashMap::new(),
            changes: 0,
            health: None,
            lists: 0,
        });
        let writer = Writer {
            group,
            state: sender,
        };
        let task = tokio::spawn(async move {
            loop {
                let lists_before = writer.state.borrow().lists;
                let outcome = copy(writer.clone()).await;
                sleep(writer.report(outcome, lists_before)).await;
            }
        });
        Self {
            state,
            group: String::new(),
            seen: (0, 0),
            _keeps_running: Arc::new(AbortOnDropHandle::new(task)),
        }
    }

    pub fn watch(api: Api<K>, config: watcher::Config) -> Self {
        let trim = |object: &mut K| object.meta_mut().managed_fields = None;
        Self::start(ungrouped, move |writer| {
            writer.follow(api.clone(), config.clone(), trim)
        })
    }

    /// A further reader of this mirror.
    pub(crate) fn group(self: Arc<Self>, group: &str) -> Self {
        let seen = self.state.borrow().version_of(group);
        Self {
            state: self.state.clone(),
            group: group.to_owned(),
            seen,
            _keeps_running: self,
        }
    }

    /// None until the first list ends. An error means that the copy cannot be trusted now.
    pub fn health(&self) -> Option<Result<(), Failure>> {
        self.state.borrow().health.clone()
    }

    /// Waits for the first list, and returns the copy's health.
    pub async fn synced(&self) -> Result<(), Failure> {
        if let Some(health) = self.health() {
            return health;
        }
        let mut state = self.state.clone();
        let health = async {
            let listed = state.wait_for(|state| state.health.is_some()).await;
            Ok(listed.ok().and_then(|state| state.health.clone()))
        };
        request(&watching::<K>(), health)
            .await?
            .unwrap_or_else(|| Err(Failure::new(ErrorReason::ApiError, "the watch ended")))
    }

    /// The group's objects, sorted by namespace and name.
    pub fn objects(&self) -> Vec<Arc<K>> {
        self.read(|members| members.values().cloned().collect())
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<K>> {
        self.read(|members| {
            let from_there = members.range((namespace.to_owned(), String::new())..);
            from_there
                .take_while(|(key, _)| key.0 == namespace)
                .map(|(_, object)| object.clone())
                .collect()
        })
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        let key = (namespace.to_owned(), name.to_owned());
        self.read(|members| members.get(&key).cloned())
    }

    /// Returns once the group, or the copy's health, has changed since it last returned.
    pub async fn changed(&mut self) {
        let has_news = |state: &State<K>| state.version_of(&self.group) != self.seen;
        let version = self
            .state
            .wait_for(has_news)
            .await
            .map(|state| state.version_of(&self.group));
        match version {
            Ok(version) => self.seen = version,
            Err(_) => std::future::pending().await,
        }
    }

    fn read<T: Default>(&self, read: impl FnOnce(&BTreeMap<Key, Arc<K>>) -> T) -> T {
        let state = self.state.borrow();
        let group = state.groups.get(&self.group);
        group.map(|group| read(&group.members)).unwrap_or_default()
    }
}

impl<K: Readable> State<K> {
    /// A value that changes when the group does, and when a list ends or fails.
    fn version_of(&self, group: &str) -> (u64, u64) {
        let version = self.groups.get(group).map_or(0, |group| group.version);
        (self.lists, version)
    }

    fn insert(&mut self, group: String, object: Arc<K>) {
        // It may have been in another group.
        self.remove(&object);
        self.group_of.insert(key(&*object), group.clone());
        let group = self.groups.entry(group).or_insert_with(|| Group {
            members: BTreeMap::new(),
            version: 0,
        });
        group.version = self.changes;
        group.members.insert(key(&*object), object);
    }

    /// Returns whether the object was there.
    fn remove(&mut self, object: &K) -> bool {
        self.changes += 1;
        let key = key(object);
        let name = self.group_of.remove(&key);
        let Some(Entry::Occupied(mut group)) = name.map(|name| self.groups.entry(name)) else {
            return false;
        };
        group.get_mut().version = self.changes;
        group.get_mut().members.remove(&key);
        if group.get().members.is_empty() {
            group.remove();
        }
        true
    }
}

impl<K: Readable> Writer<K> {
    pub(crate) fn replace(&self, listed: Vec<K>) {
        self.state.send_modify(|state| {
            state.groups.clear();
            state.group_of.clear();
            for object in listed {
                state.insert((self.group)(&object), Arc::new(object));
            }
            state.health = Some(Ok(()));
            state.lists += 1;
        });
    }

    pub(crate) fn put(&self, object: Arc<K>) {
        self.state
            .send_modify(|state| state.insert((self.group)(&object), object));
    }

    pub(crate) fn remove(&self, object: &K) {
        self.state.send_if_modified(|state| state.remove(object));
    }

    /// Copies from a watch of its own, until that ends.
    pub(crate) async fn follow(
        self,
        api: Api<K>,
        config: watcher::Config,
        trim: fn(&mut K),
    ) -> Result<(), Failure> {
        use watcher::Error::{
            InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed,
        };
        let mut events = watcher::watcher(api, config.timeout(WATCH_SECONDS))
            .modify(trim)
            .boxed();
        let mut listed = Vec::new();
        let error = loop {
            match events.next().await.unwrap_or(Err(NoResourceVersion)) {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.push(object),
                Ok(Event::InitDone) => self.replace(std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => self.put(Arc::new(object)),
                Ok(Event::Delete(object)) => self.remove(&object),
                Err(InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error)) => {
                    break error;
                }
                Err(WatchError(status)) => break kube::Error::Api(status),
                Err(other) => break kube::Error::Service(other.into()),
            }
        };
        unless_expired::<K>(&error)
    }

    /// Shows the readers why the copying ended, unless that is routine. Returns the pause before the next list.
    fn report(&self, outcome: Result<(), Failure>, lists_before: u64) -> Duration {
        let Err(failure) = outcome else {
            return Duration::from_millis(100);
        };
        let is_forbidden = failure.reason == ErrorReason::MissingPermission;
        // The list was allowed and the watch was not, so poll with lists.
        if is_forbidden && self.state.borrow().lists > lists_before {
            return POLL_INTERVAL;
        }
        self.state.send_modify(|state| {
            state.health = Some(Err(failure));
            state.lists += 1;
        });
        let millis = if is_forbidden { 5000 } else { 1000 };
        Duration::from_millis(fastrand::u64(millis..2 * millis))
    }
}

/// An expired watch is routine, and only calls for a new list.
pub(crate) fn unless_expired<K: Readable>(error: &kube::Error) -> Result<(), Failure> {
    match has_code(error, 410) {
        true => Ok(()),
        false => Err(explain(&watching::<K>(), error)),
    }
}

/// An object's resourceVersion. Within one kind, a later change has a higher one.
pub fn version(object: &impl ResourceExt) -> Option<u64> {
    object.meta().resource_version.as_ref()?.parse().ok()
}

fn key<K: Readable>(object: &K) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub(crate) fn watching<K: Readable>() -> String {
    format!("watching {}", K::plural(&()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use k8s_openapi::api::core::v1::Pod;
    use kube::client::Body;

    use super::*;

    #[tokio::test]
    async fn an_expired_watch_is_replaced_by_a_new_list_without_an_error() {
        let lists = Arc::new(AtomicUsize::new(0));
        let api_server = tower::service_fn(move |request: http::Request<Body>| {
            let is_watch = request.uri().to_string().contains("watch=true");
            let count = lists.fetch_add(usize::from(!is_watch), Ordering::Relaxed);
            async move {
                let body = match (is_watch, count) {
                    (false, _) => format!(
                        r#"{{"metadata":{{"resourceVersion":"1"}},"items":[{{"metadata":{{"name":"pod-{count}"}}}}]}}"#
                    ),
                    (true, 1) => {
                        r#"{"type":"ERROR","object":{"status":"Failure","reason":"Expired","code":410}}"#.to_owned()
                    }
                    (true, _) => std::future::pending().await,
                };
                Ok::<_, std::convert::Infallible>(http::Response::new(Body::from(
                    body.into_bytes(),
                )))
            }
        });
        let api = Api::<Pod>::all(kube::Client::new(api_server, "default"));
        let mut mirror = Mirrored::watch(api, watcher::Config::default());
        while mirror.get("", "pod-1").is_none() {
            tokio::time::timeout(Duration::from_secs(30), mirror.changed())
                .await
                .unwrap();
            mirror.synced().await.unwrap();
        }
        assert!(mirror.get("", "pod-0").is_none());
    }
}
