//! An in-memory copy of some objects, which a watch keeps current.
//!
//! After an error the objects are listed again. Until that succeeds, readers still get the old objects and
//! [`Mirrored::health`] returns the error, so check it before acting on them. An expired watch is not reported as an
//! error, and a user who may list but not watch is served by polling.
//!
//! The objects are kept in groups, such as the pods of one Node. A reader sees one group, and is not woken by changes
//! to the others. A mirror that needs no groups puts everything in the group `""`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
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

/// The watch runs until this is dropped.
pub(crate) struct Mirror<K> {
    state: watch::Receiver<State<K>>,
    _task: AbortOnDropHandle<()>,
}

struct State<K> {
    objects: Objects<K>,
    /// None until the first list ends.
    health: Option<Result<(), Failure>>,
    /// Counts the lists that ended or failed.
    lists: u64,
}

struct Objects<K> {
    groups: HashMap<String, Group<K>>,
    group_of: HashMap<Key, String>,
    /// Counts the inserts and removals since the last list began, in all groups.
    changes: u64,
}

struct Group<K> {
    members: BTreeMap<Key, Arc<K>>,
    /// The value of `Objects::changes` when this group last changed.
    version: u64,
}

/// One group of a mirror. It keeps the watch running.
pub struct Mirrored<K> {
    state: watch::Receiver<State<K>>,
    group: String,
    /// The group's `State::version_of` when this reader was made, or when `changed` last returned.
    seen: (u64, u64),
    _mirror: Arc<Mirror<K>>,
}

/// The task that lists and watches, and writes what it sees into the mirror's state.
struct Reflector<K> {
    api: Api<K>,
    config: watcher::Config,
    trim: fn(&mut K),
    group: fn(&K) -> String,
    state: watch::Sender<State<K>>,
}

impl<K: Readable> Mirror<K> {
    pub(crate) fn start(
        api: Api<K>,
        config: watcher::Config,
        trim: fn(&mut K),
        group: fn(&K) -> String,
    ) -> Self {
        let (sender, state) = watch::channel(State {
            objects: Objects::new(),
            health: None,
            lists: 0,
        });
        let reflector = Reflector {
            api,
            config: config.timeout(WATCH_SECONDS),
            trim,
            group,
            state: sender,
        };
        Self {
            state,
            _task: AbortOnDropHandle::new(tokio::spawn(reflector.follow())),
        }
    }
}

impl<K: Readable> Mirrored<K> {
    pub(crate) fn new(mirror: Arc<Mirror<K>>, group: &str) -> Self {
        let seen = mirror.state.borrow().version_of(group);
        Self {
            state: mirror.state.clone(),
            group: group.to_owned(),
            seen,
            _mirror: mirror,
        }
    }

    /// Everything that `config` selects, on a watch of its own.
    pub fn watch(api: Api<K>, config: watcher::Config) -> Self {
        let trim = |object: &mut K| object.meta_mut().managed_fields = None;
        let mirror = Mirror::start(api, config, trim, |_| String::new());
        Self::new(Arc::new(mirror), "")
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
        self.read(|members| {
            members
                .get(&(namespace.to_owned(), name.to_owned()))
                .cloned()
        })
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
        let group = state.objects.groups.get(&self.group);
        group.map(|group| read(&group.members)).unwrap_or_default()
    }
}

impl<K> State<K> {
    /// A value that changes when the group does, and when a list ends or fails.
    fn version_of(&self, group: &str) -> (u64, u64) {
        (
            self.lists,
            self.objects
                .groups
                .get(group)
                .map_or(0, |group| group.version),
        )
    }
}

impl<K: Readable> Objects<K> {
    fn new() -> Self {
        Self {
            groups: HashMap::new(),
            group_of: HashMap::new(),
            changes: 0,
        }
    }

    fn insert(&mut self, group: String, object: K) {
        // It may have been in another group.
        self.remove(&object);
        self.group_of.insert(key(&object), group.clone());
        let group = self.groups.entry(group).or_insert_with(|| Group {
            members: BTreeMap::new(),
            version: 0,
        });
        group.version = self.changes;
        group.members.insert(key(&object), Arc::new(object));
    }

    fn remove(&mut self, object: &K) {
        self.changes += 1;
        let key = key(object);
        let Some(name) = self.group_of.remove(&key) else {
            return;
        };
        let Some(group) = self.groups.get_mut(&name) else {
            return;
        };
        group.version = self.changes;
        group.members.remove(&key);
        if group.members.is_empty() {
            self.groups.remove(&name);
        }
    }
}

impl<K: Readable> Reflector<K> {
    async fn follow(self) {
        loop {
            let lists_before = self.state.borrow().lists;
            let error = self.copy_until_error().await;
            let has_listed = self.state.borrow().lists > lists_before;
            if has_code(&error, 410) {
                // An expired watch is routine: list again.
                sleep(Duration::from_millis(100)).await;
            } else if has_listed && has_code(&error, 403) {
                // The list was allowed and the watch was not, so poll with lists.
                sleep(POLL_INTERVAL).await;
            } else {
                self.report_and_pause(explain(&watching::<K>(), &error))
                    .await;
            }
        }
    }

    async fn report_and_pause(&self, failure: Failure) {
        let pause_millis = if failure.reason == ErrorReason::MissingPermission {
            5000
        } else {
            1000
        };
        self.state.send_modify(|state| {
            state.health = Some(Err(failure));
            state.lists += 1;
        });
        sleep(Duration::from_millis(fastrand::u64(
            pause_millis..2 * pause_millis,
        )))
        .await;
    }

    async fn copy_until_error(&self) -> kube::Error {
        let insert = |objects: &mut Objects<K>, mut object: K| {
            (self.trim)(&mut object);
            objects.insert((self.group)(&object), object);
        };
        let mut events = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
        let mut listed = Objects::new();
        loop {
            match events
                .next()
                .await
                .unwrap_or(Err(watcher::Error::NoResourceVersion))
            {
                Ok(Event::Init) => listed = Objects::new(),
                Ok(Event::InitApply(object)) => insert(&mut listed, object),
                Ok(Event::InitDone) => self.state.send_modify(|state| {
                    state.objects = std::mem::replace(&mut listed, Objects::new());
                    state.health = Some(Ok(()));
                    state.lists += 1;
                }),
                Ok(Event::Apply(object)) => self
                    .state
                    .send_modify(|state| insert(&mut state.objects, object)),
                Ok(Event::Delete(object)) => self
                    .state
                    .send_modify(|state| state.objects.remove(&object)),
                Err(watcher::Error::InitialListFailed(error))
                | Err(watcher::Error::WatchStartFailed(error))
                | Err(watcher::Error::WatchFailed(error)) => return error,
                Err(watcher::Error::WatchError(status)) => return kube::Error::Api(status),
                Err(other) => return kube::Error::Service(other.into()),
            }
        }
    }
}

fn key<K: Readable>(object: &K) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

fn watching<K: Readable>() -> String {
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
        let mirror = Mirror::start(api, watcher::Config::default(), |_| {}, |_| String::new());
        let mut mirror = Mirrored::new(Arc::new(mirror), "");
        while mirror.get("", "pod-1").is_none() {
            tokio::time::timeout(Duration::from_secs(30), mirror.changed())
                .await
                .unwrap();
            mirror.synced().await.unwrap();
        }
        assert!(mirror.get("", "pod-0").is_none());
    }
}
