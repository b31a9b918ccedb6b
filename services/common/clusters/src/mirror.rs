//! A watched copy of some objects, which says when it is out of date.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use offramp::{ErrorReason, Failure};
use offramp_kinds::api::{Readable, WATCH_SECONDS, has_code};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::errors::{ask, explain};

type Objects<K> = BTreeMap<(String, String), Arc<K>>;

struct State<K> {
    objects: Objects<K>,
    /// None until the first list ends.
    health: Option<Result<(), Failure>>,
}

/// The watch runs until the last clone is dropped.
pub struct Mirror<K> {
    state: watch::Receiver<State<K>>,
    task: Arc<AbortOnDropHandle<()>>,
}

impl<K> Clone for Mirror<K> {
    fn clone(&self) -> Self {
        Self {
            state: self.state.clone(),
            task: self.task.clone(),
        }
    }
}

impl<K: Readable> Mirror<K> {
    pub fn start(api: Api<K>, field_selector: Option<String>) -> Self {
        let config = watcher::Config {
            field_selector,
            ..watcher::Config::default()
        }
        .timeout(WATCH_SECONDS);
        let (sender, state) = watch::channel(State {
            objects: Objects::new(),
            health: None,
        });
        Self {
            state,
            task: Arc::new(AbortOnDropHandle::new(tokio::spawn(follow(
                api, config, sender,
            )))),
        }
    }

    /// Waits for the first list. An error means that the copy cannot be trusted now.
    pub async fn synced(&self) -> Result<(), Failure> {
        let mut state = self.state.clone();
        let health = async {
            Ok(state
                .wait_for(|state| state.health.is_some())
                .await
                .ok()
                .and_then(|state| state.health.clone()))
        };
        ask(&watching::<K>(), health)
            .await?
            .unwrap_or_else(|| Err(Failure::new(ErrorReason::ApiError, "the watch ended")))
    }

    /// By namespace and name.
    pub fn select(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.state
            .borrow()
            .objects
            .values()
            .filter(|object| wanted(object))
            .cloned()
            .collect()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.state
            .borrow()
            .objects
            .get(&(namespace.to_owned(), name.to_owned()))
            .cloned()
    }

    /// Returns once anything has changed since it last returned.
    pub async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

async fn follow<K: Readable>(api: Api<K>, config: watcher::Config, state: watch::Sender<State<K>>) {
    loop {
        let error = copy_until_error(&api, &config, &state).await;
        // An expired watch is routine: list again.
        if has_code(&error, 410) {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        }
        let failure = explain(&watching::<K>(), &error);
        let pause = if failure.reason == ErrorReason::MissingPermission {
            5000
        } else {
            1000
        };
        state.send_modify(|state| state.health = Some(Err(failure)));
        tokio::time::sleep(Duration::from_millis(fastrand::u64(pause..2 * pause))).await;
    }
}

async fn copy_until_error<K: Readable>(
    api: &Api<K>,
    config: &watcher::Config,
    state: &watch::Sender<State<K>>,
) -> kube::Error {
    let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
    let trim = |mut object: K| {
        object.meta_mut().managed_fields = None;
        Arc::new(object)
    };
    let mut events = watcher::watcher(api.clone(), config.clone()).boxed();
    let mut listed = Objects::new();
    loop {
        match events
            .next()
            .await
            .unwrap_or(Err(watcher::Error::NoResourceVersion))
        {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => drop(listed.insert(key(&object), trim(object))),
            Ok(Event::InitDone) => drop(state.send_replace(State {
                objects: std::mem::take(&mut listed),
                health: Some(Ok(())),
            })),
            Ok(Event::Apply(object)) => {
                state.send_modify(|state| drop(state.objects.insert(key(&object), trim(object))))
            }
            Ok(Event::Delete(object)) => {
                state.send_modify(|state| drop(state.objects.remove(&key(&object))))
            }
            Err(watcher::Error::InitialListFailed(error))
            | Err(watcher::Error::WatchStartFailed(error))
            | Err(watcher::Error::WatchFailed(error)) => return error,
            Err(watcher::Error::WatchError(status)) => return kube::Error::Api(status),
            Err(other) => return kube::Error::Service(other.into()),
        }
    }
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
        let mut mirror =
            Mirror::<Pod>::start(Api::all(kube::Client::new(api_server, "default")), None);
        while mirror.get("", "pod-1").is_none() {
            tokio::time::timeout(Duration::from_secs(30), mirror.changed())
                .await
                .unwrap();
            mirror.synced().await.unwrap();
        }
        assert!(mirror.get("", "pod-0").is_none());
    }
}
