//! Keeping offramp's records, in the orchestrator's own namespace.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use offramp_kinds::api::{Namespaced, ignore_stale, list_in_pages};
use offramp_kinds::records::{ClusterTeardown, MachineRemoval, RETENTION, StoredBlocker};
use offramp_kinds::time;

use crate::bounded;

const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

pub(crate) trait Record: Namespaced {
    fn completion_time(&self) -> Option<Timestamp>;
}

impl Record for MachineRemoval {
    fn completion_time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.completion_time.as_ref()?.0)
    }
}

impl Record for ClusterTeardown {
    fn completion_time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.completion_time.as_ref()?.0)
    }
}

/// Adds what is new, up to a size that keeps a record small.
pub(crate) fn extend_capped<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    const MAX_LISTED: usize = 250;
    for item in items {
        if list.len() < MAX_LISTED && !list.contains(&item) {
            list.push(item);
        }
    }
}

/// The condition Blocked: true while a blocker needs a person.
pub(crate) fn set_blocked(
    conditions: &mut Vec<Condition>,
    blockers: &[StoredBlocker],
    now: Timestamp,
) {
    let (reason, message) = blockers
        .first()
        .map_or(("NoBlocker", ""), |top| (&top.reason, &top.message));
    set_condition(
        conditions,
        "Blocked",
        blockers.iter().any(|blocker| !blocker.waiting_can_help),
        reason,
        message,
        now,
    );
}

pub(crate) fn write_params() -> PostParams {
    PostParams {
        field_manager: Some(offramp_kinds::marks::FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    }
}

/// Reads in pages, because a week of finished records can be large.
pub(crate) async fn select<K: Record>(
    client: &Client,
    wanted: impl Fn(&K) -> bool,
) -> kube::Result<Vec<K>> {
    let api = &Api::<K>::default_namespaced(client.clone());
    list_in_pages(
        |page| async move { bounded(api.list(&page)).await },
        |record| Some(record).filter(&wanted),
    )
    .await
}

pub(crate) async fn expire(client: &Client) {
    loop {
        if let Err(error) = sweep::<MachineRemoval>(client)
            .await
            .and(sweep::<ClusterTeardown>(client).await)
        {
            tracing::warn!(%error, "cannot expire old records");
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep<K: Record>(client: &Client) -> kube::Result<()> {
    let expired = |record: &K| {
        record
            .completion_time()
            .is_some_and(|end| time::elapsed(end, Timestamp::now()) > RETENTION)
    };
    for record in select(client, expired).await? {
        let that_one = DeleteParams::default().preconditions(Preconditions {
            uid: record.uid(),
            resource_version: None,
        });
        ignore_stale(
            bounded(
                Api::<K>::default_namespaced(client.clone()).delete(&record.name_any(), &that_one),
            )
            .await,
        )?;
    }
    Ok(())
}

/// Sets a standard condition. Its time moves only when its status does.
pub(crate) fn set_condition(
    conditions: &mut Vec<Condition>,
    type_: &str,
    holds: bool,
    reason: &str,
    message: &str,
    now: Timestamp,
) {
    let status = if holds { "True" } else { "False" }.to_owned();
    let same = conditions
        .iter()
        .find(|old| old.type_ == type_ && old.status == status);
    let condition = Condition {
        type_: type_.to_owned(),
        last_transition_time: same.map_or(Time(now), |old| old.last_transition_time.clone()),
        status,
        reason: reason.to_owned(),
        message: message.to_owned(),
        observed_generation: None,
    };
    conditions.retain(|old| old.type_ != type_);
    conditions.push(condition);
    conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
}
