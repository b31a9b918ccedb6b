//! Keeping offramp's records, in the orchestrator's own namespace.
//!
//! A record is replaced only if nobody else has written it since it was read, so a leader that has
//! been replaced cannot undo its successor's work.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use offramp::text;
use offramp_decide::Backoff;
use offramp_kinds::api::{Namespaced, has_code, ignore_stale, list_in_pages};
use offramp_kinds::records::{
    ClusterTeardown, MachineRemoval, RETENTION, RemovalStatus, TeardownStatus,
};
use offramp_kinds::{Decoded, marks, reference, time};
use parking_lot::Mutex;
use serde::Serialize;

use super::Shard;
use super::tasks::back_off;

const LISTING_INTERVAL: Duration = Duration::from_secs(3600);
/// After this many failed listings in a row, what waits for the records goes on without them.
const LISTINGS_WORTH_WAITING_FOR: u32 = 12;

pub(crate) trait Record: Namespaced + Default + Serialize {
    type Status;
    fn set_status(&mut self, status: Self::Status);
    fn completion_time(&self) -> Option<Timestamp>;
    /// The namespace of the Cluster that it is about.
    fn cluster_namespace(&self) -> &str;
}

impl Record for MachineRemoval {
    type Status = RemovalStatus;

    fn set_status(&mut self, status: RemovalStatus) {
        self.status = Some(status);
    }

    fn completion_time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.completion_time.as_ref()?.0)
    }

    fn cluster_namespace(&self) -> &str {
        &self.spec.namespace
    }
}

impl Record for ClusterTeardown {
    type Status = TeardownStatus;

    fn set_status(&mut self, status: TeardownStatus) {
        self.status = Some(status);
    }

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
        record.set_status(status);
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

/// Offers each unfinished record of the shard to `start`: their objects may be gone, so no watch would.
/// It does so again every hour, for a task that gave up on a record that it could not write.
/// `when_offered` is called after each listing, and also once listings have failed for some minutes.
pub(crate) async fn resume<K: Record>(
    shard: &Arc<Shard>,
    start: fn(&Arc<Shard>, K),
    when_offered: impl Fn(),
) {
    let is_unfinished =
        |record: &K| record.completion_time().is_none() && shard.covers(record.cluster_namespace());
    let mut backoff = Backoff::default();
    loop {
        match list_matching(&shard.context.client, is_unfinished).await {
            Ok(records) => {
                for record in records {
                    start(shard, record);
                }
                when_offered();
                backoff.reset();
                tokio::time::sleep(LISTING_INTERVAL).await;
            }
            Err(error) => {
                tracing::warn!(%error, kind = %K::kind(&()), "cannot list the unfinished records");
                if backoff.failures() >= LISTINGS_WORTH_WAITING_FOR {
                    when_offered();
                }
                back_off(&mut backoff).await;
            }
        }
    }
}

pub(crate) async fn expire(client: &Client) {
    loop {
        delete_expired::<MachineRemoval>(client).await;
        delete_expired::<ClusterTeardown>(client).await;
        tokio::time::sleep(LISTING_INTERVAL).await;
    }
}

async fn delete_expired<K: Record>(client: &Client) {
    let is_expired = |record: &K| {
        record
            .completion_time()
            .is_some_and(|end| time::elapsed(end, Timestamp::now()) > RETENTION)
    };
    let expired = match list_matching(client, is_expired).await {
        Ok(expired) => expired,
        Err(error) => {
            return tracing::warn!(%error, kind = %K::kind(&()), "cannot list the expired records");
        }
    };
    let api = Api::<K>::default_namespaced(client.clone());
    for record in expired {
        let only_this_uid = DeleteParams::default().preconditions(Preconditions {
            uid: record.uid(),
            resource_version: None,
        });
        if let Err(error) = ignore_stale(api.delete(&record.name_any(), &only_this_uid).await) {
            tracing::warn!(%error, record = %reference(&record), "cannot delete an expired record");
        }
    }
}

/// Reads in pages, because a week of finished records can be large.
async fn list_matching<K: Record>(
    client: &Client,
    wanted: impl Fn(&K) -> bool,
) -> kube::Result<Vec<K>> {
    let api = &Api::<Decoded<K>>::default_namespaced(client.clone());
    let keep = |record: Decoded<K>| {
        if let Some(error) = &record.error {
            let error = text::printable(error);
            tracing::warn!(record = %reference(&record), error, "a record cannot be decoded, and is skipped");
            return None;
        }
        wanted(&record).then_some(record)
    };
    let records = list_in_pages(|page| async move { api.list(&page).await }, keep).await?;
    Ok(records.into_iter().map(|record| record.object).collect())
}
