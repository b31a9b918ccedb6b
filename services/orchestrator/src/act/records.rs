//! Keeping offramp's records, in the orchestrator's own namespace.
//!
//! A record is replaced only if nobody else has written it since it was read, so a leader that has
//! been replaced cannot undo its successor's work.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::core::object::HasStatus;
use kube::{Api, Client, ResourceExt};
use offramp::text;
use offramp_decide::Backoff;
use offramp_kinds::api::{Namespaced, has_code, ignore_stale, list_in_pages};
use offramp_kinds::records::{ClusterTeardown, MachineRemoval, RETENTION};
use offramp_kinds::{Decoded, marks, reference, time};
use parking_lot::Mutex;
use serde::Serialize;

use super::Shard;
use super::tasks::back_off;

const LISTING_INTERVAL: Duration = Duration::from_secs(3600);
/// After this many failed listings in a row, what waits for the records goes on without them.
const LISTINGS_WORTH_WAITING_FOR: u32 = 12;

pub(crate) trait Record: Namespaced + Default + Serialize + HasStatus {
    fn completion_time(&self) -> Option<Timestamp>;
    /// The namespace of the Cluster that it is about.
    fn cluster_namespace(&self) -> &str;
}

impl Record for MachineRemoval {
    fn completion_time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.completion_time.as_ref()?.0)
    }

    fn cluster_namespace(&self) -> &str {
        &self.spec.namespace
    }
}

impl Record for ClusterTeardown {
    fn completion_time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.completion_time.as_ref()?.0)
    }

    fn cluster_namespace(&self) -> &str {
        &self.spec.namespace
    }
}

/// One record, as its task last read or wrote it.
pub(super) struct StoredRecord<K> {
    api: Api<K>,
    name: String,
    last: Mutex<K>,
}

impl<K: Record> StoredRecord<K> {
    pub(super) fn new(client: &Client, name: &str) -> Self {
        Self {
            api: Api::default_namespaced(client.clone()),
            name: name.to_owned(),
            last: Mutex::default(),
        }
    }

    /// Reads the record, or creates it from `new`. With `is_likely_new`, creating is tried first, which saves a request.
    /// Also returns whether it differs from the version that this task last read or wrote.
    pub(super) async fn open(
        &self,
        new: impl FnOnce(&str) -> K,
        is_likely_new: bool,
    ) -> kube::Result<(K, bool)> {
        let known_version = self.last.lock().resource_version();
        let found = match known_version {
            None if is_likely_new => None,
            _ => self.api.get_opt(&self.name).await?,
        };
        let record = match found {
            Some(record) => record,
            None => match self.api.create(&write_params(), &new(&self.name)).await {
                Err(error) if has_code(&error, 409) => self.api.get(&self.name).await?,
                created => created?,
            },
        };
        *self.last.lock() = record.clone();
        let has_changed = record.resource_version() != known_version;
        Ok((record, has_changed))
    }

    /// After a failure, open the record again before the next try.
    pub(super) async fn save(&self, status: K::Status) -> kube::Result<()> {
        let mut record = self.last.lock().clone();
        *record.status_mut() = Some(status);
        let Self { api, name, .. } = self;
        let saved = api.replace_status(name, &write_params(), &record).await?;
        *self.last.lock() = saved;
        Ok(())
    }
}

fn write_params() -> PostParams {
    PostParams {
        field_manager: Some(marks::FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    }
}

/// Lists the records every hour, and deletes those that have expired. Each unfinished record of the shard is offered to
/// `start`: its object may be gone, so no watch would, or its task may have given up on writing it.
/// `when_offered` is called after each listing, and also once listings have failed for some minutes.
pub(crate) async fn resume_and_expire<K: Record>(
    shard: &Arc<Shard>,
    start: fn(&Arc<Shard>, K),
    when_offered: impl Fn(),
) {
    let api = &Api::<Decoded<K>>::default_namespaced(shard.context.client.clone());
    let keep = |record: Decoded<K>| {
        if let Some(error) = &record.error {
            let error = text::printable(error);
            tracing::warn!(record = %reference(&record), error, "a record cannot be decoded, and is skipped");
            return None;
        }
        let needs_work = match record.completion_time() {
            Some(end) => time::elapsed(end, Timestamp::now()) > RETENTION,
            None => shard.covers(record.cluster_namespace()),
        };
        needs_work.then_some(record)
    };
    let mut backoff = Backoff::default();
    loop {
        // A week of finished records can be large.
        match list_in_pages(|page| async move { api.list(&page).await }, keep).await {
            Ok(mut records) => {
                for unfinished in records.extract_if(.., |it| it.completion_time().is_none()) {
                    start(shard, unfinished.object);
                }
                when_offered();
                for expired in records {
                    delete(api, &expired).await;
                }
                backoff.reset();
                tokio::time::sleep(LISTING_INTERVAL).await;
            }
            Err(error) => {
                tracing::warn!(%error, kind = %K::kind(&()), "cannot list the records");
                if backoff.failures() >= LISTINGS_WORTH_WAITING_FOR {
                    when_offered();
                }
                back_off(&mut backoff).await;
            }
        }
    }
}

async fn delete<K: Namespaced>(api: &Api<K>, record: &K) {
    let only_this_uid = DeleteParams::default().preconditions(Preconditions {
        uid: record.uid(),
        resource_version: None,
    });
    if let Err(error) = ignore_stale(api.delete(&record.name_any(), &only_this_uid).await) {
        tracing::warn!(%error, record = %reference(record), "cannot delete an expired record");
    }
}
