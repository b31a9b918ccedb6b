//! Reads a whole workload cluster into a snapshot for a forecast, a page at a time and never from a cache.
//!
//! The kinds are listed side by side, so the snapshot is not of one instant. The memory reservation grows with each
//! page, and the read fails if the snapshot no longer fits.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Client;
use kube::api::{ListParams, ObjectList};
use kube::core::{ListMeta, Request};
use offramp::{ErrorReason, Failure};
use offramp_forecast::{ListedNode, Snapshot};
use offramp_kinds::api::{Readable, list_in_pages};
use offramp_kinds::{Decoded, reference};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{
    Reservation, SnapshotMemory, absent_is_none, not_a_management_cluster, request,
    request_management,
};

const PAGE_SIZE: u32 = 500;
/// A page that keeps failing is given up after this long. A large cluster may take any time as a whole.
const RETRY_PAGE_FOR: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_UNREAD: usize = 10;

/// A snapshot, and the memory that is reserved for it.
pub struct Survey {
    pub snapshot: Snapshot,
    reservation: Reservation,
}

#[derive(Deserialize)]
struct Page<Item> {
    metadata: ListMeta,
    items: Option<Vec<Item>>,
}

impl Survey {
    pub fn empty(memory: &SnapshotMemory) -> Result<Self, Failure> {
        Ok(Self {
            reservation: memory.reserve()?,
            snapshot: Snapshot::new(Timestamp::now()),
        })
    }

    /// Grows the reservation to the snapshot's present size. Call it as objects are added, and stop adding them if it
    /// fails.
    pub fn grow_reservation(&mut self) -> Result<(), Failure> {
        self.reservation.grow_to(self.snapshot.bytes())
    }

    /// Nodes, pods and budgets are required. A missing right to anything else is noted in the snapshot's `unread`.
    pub async fn read(client: &Client, memory: &SnapshotMemory) -> Result<Self, Failure> {
        let reader = Reader {
            client,
            survey: Arc::new(Mutex::new(Self::empty(memory)?)),
        };
        // `add_service` looks for the webhooks that a Service backs, so the webhooks must be added first.
        let webhooks_then_services = async {
            tokio::try_join!(
                reader.optional(Snapshot::add_validating_webhooks),
                reader.optional(Snapshot::add_mutating_webhooks),
            )?;
            reader.optional(Snapshot::add_service).await
        };
        // `add_pod` lays its controller's template over each pod.
        let workloads_then_pods = async {
            tokio::try_join!(
                reader.if_allowed(reader.list::<ReplicaSet, _>(Snapshot::add_workload)),
                reader.if_allowed(reader.list::<StatefulSet, _>(Snapshot::add_workload)),
                reader.optional(Snapshot::add_job),
            )?;
            reader.list::<Pod, _>(Snapshot::add_pod).await
        };
        let add_node = |snapshot: &mut Snapshot, listed: ListedNode| {
            note_if_undecoded(snapshot, &listed.node);
            snapshot.add_listed_node(listed);
        };
        tokio::try_join!(
            Box::pin(reader.list::<Node, _>(add_node)),
            Box::pin(workloads_then_pods),
            Box::pin(reader.required(Snapshot::add_budget)),
            Box::pin(reader.optional(Snapshot::add_volume)),
            Box::pin(reader.optional(Snapshot::add_namespace)),
            Box::pin(reader.optional(Snapshot::add_deployment)),
            Box::pin(reader.optional(Snapshot::add_pod_autoscaler)),
            Box::pin(reader.optional(Snapshot::add_network_policy)),
            Box::pin(webhooks_then_services),
        )?;
        let survey = Arc::into_inner(reader.survey)
            .ok_or_else(|| unfinished("a page is still being added"))?;
        let mut survey = survey.into_inner();
        survey.snapshot.unread.sort();
        Ok(survey)
    }
}

struct Reader<'a> {
    client: &'a Client,
    survey: Arc<Mutex<Survey>>,
}

impl Reader<'_> {
    async fn optional<K: Readable + Default>(
        &self,
        add: fn(&mut Snapshot, K),
    ) -> Result<(), Failure> {
        self.if_allowed(self.required(add)).await
    }

    async fn if_allowed(
        &self,
        read: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        match read.await {
            Err(failure) if failure.reason == ErrorReason::MissingPermission => {
                self.survey.lock().snapshot.unread.push(failure.message);
                Ok(())
            }
            result => result,
        }
    }

    async fn required<K: Readable + Default>(
        &self,
        add: fn(&mut Snapshot, K),
    ) -> Result<(), Failure> {
        let add_decoded = move |snapshot: &mut Snapshot, decoded: Decoded<K>| {
            note_if_undecoded(snapshot, &decoded);
            add(snapshot, decoded.object);
        };
        self.list::<K, _>(add_decoded).await
    }

    /// Lists the kind `K`, and decodes each object as an `Item`.
    async fn list<K: Readable, Item: DeserializeOwned + Send + 'static>(
        &self,
        add: impl Fn(&mut Snapshot, Item) + Copy + Send + 'static,
    ) -> Result<(), Failure> {
        let doing = &format!("listing {}", K::plural(&()));
        let read = |continue_token| async move {
            let params = ListParams {
                continue_token,
                ..ListParams::default().limit(PAGE_SIZE)
            };
            with_retries(|| request(doing, self.page::<K, Item>(&params))).await
        };
        let mut page = read(None).await?;
        loop {
            // Another thread adds this page while the next one is read.
            let survey = self.survey.clone();
            let items = page.items;
            let adding = tokio::task::spawn_blocking(move || {
                let mut survey = survey.lock();
                for item in items.into_iter().flatten() {
                    add(&mut survey.snapshot, item);
                }
                survey.grow_reservation()
            });
            let next = match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => Some(read(Some(token)).await),
                None => None,
            };
            adding.await.map_err(unfinished)??;
            match next {
                Some(next) => page = next?,
                None => return Ok(()),
            }
        }
    }

    async fn page<K: Readable, Item: DeserializeOwned>(
        &self,
        params: &ListParams,
    ) -> kube::Result<Page<Item>> {
        let request = Request::new(K::url_path(&(), None)).list(params);
        let text = self
            .client
            .request_text(request.map_err(kube::Error::BuildRequest)?)
            .await?;
        serde_json::from_str(&text).map_err(kube::Error::SerdeError)
    }
}

fn note_if_undecoded<K: Readable>(snapshot: &mut Snapshot, decoded: &Decoded<K>) {
    if decoded.error.is_some() && snapshot.unread.len() < MAX_UNREAD {
        snapshot
            .unread
            .push(format!("{} cannot be decoded", reference(decoded)));
    }
}

fn unfinished(why: impl ToString) -> Failure {
    Failure::new(ErrorReason::ApiError, why.to_string())
}

/// Lists objects of the management cluster in pages and with retries, and drops their managed fields.
pub async fn list_management<K: Readable>(
    api: &kube::Api<K>,
    labels: &str,
) -> Result<Vec<K>, Failure> {
    let kinds = &format!("{}s", K::kind(&()));
    let doing = &format!("listing {kinds}");
    let read_page = |mut params: ListParams| async move {
        params.label_selector = Some(labels.to_owned()).filter(|labels| !labels.is_empty());
        let read = || request_management(doing, absent_is_none(api.list(&params)));
        let page: Option<ObjectList<K>> = with_retries(read).await?;
        page.ok_or_else(|| not_a_management_cluster(kinds))
    };
    let trim = |mut object: K| {
        object.meta_mut().managed_fields = None;
        Some(object)
    };
    list_in_pages(read_page, trim).await
}

/// Retries a read after a transient failure, with growing pauses. The client's own retries cover only some status
/// codes, for a few seconds. This also covers a broken connection, and an API server that restarts.
async fn with_retries<T, Read>(read: impl Fn() -> Read) -> Result<T, Failure>
where
    Read: Future<Output = Result<T, Failure>>,
{
    let deadline = Instant::now() + RETRY_PAGE_FOR;
    let mut pause = FIRST_PAUSE;
    loop {
        match read().await {
            Err(failure) if failure.is_transient() && Instant::now() + pause < deadline => {
                tokio::time::sleep(pause).await;
                pause *= 2;
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_failure_that_may_pass_is_repeated_and_not_for_ever() {
        let cases = [
            (ErrorReason::ApiUnreachable, 3, true, 4),
            (ErrorReason::ApiError, 100, false, 7),
            (ErrorReason::MissingPermission, 1, false, 1),
        ];
        for (reason, failures, succeeds, expected_tries) in cases {
            let tries = Cell::new(0);
            let read = || async {
                tries.set(tries.get() + 1);
                if tries.get() > failures {
                    Ok(())
                } else {
                    Err(Failure::new(reason, "no"))
                }
            };
            assert_eq!(with_retries(read).await.is_ok(), succeeds);
            assert_eq!(tries.get(), expected_tries, "{reason:?}");
        }
    }
}
