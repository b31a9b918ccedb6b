//! A Machine's removal. Each has a task of its own, so a stalled cluster holds up no other.
//!
//! `plan` decides the next step and `answers` reads a service's answer; both are pure. `task` runs them, and
//! saves the record before each action, so the orchestrator may be killed at any point.

mod answers;
mod calls;
mod handover;
mod notice;
mod plan;
mod record;
mod report;
mod task;
mod world;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{InfrastructureRef, MachineRemoval, MachineRemovalSpec};
use offramp_kinds::{creation_time, deletion_time, time};
pub(crate) use plan::{FALL_BACKS, Timeouts};
use tokio_util::sync::CancellationToken;

use crate::records::{self, Record};
use crate::shard::{RETRY_AFTER_ERROR, Shard};
use crate::tasks::Tasks;

pub(crate) struct Removals {
    shard: Arc<Shard>,
    tasks: Arc<Tasks>,
}

impl Removals {
    pub(crate) fn new(shard: Arc<Shard>, stop: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            shard,
            tasks: Tasks::new(stop),
        })
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    /// Starts on a deleting Machine, if its Cluster has opted in and nobody is on it yet.
    pub(crate) fn follow(&self, machine: &Machine) {
        let Some(cluster) = self.shard.fleet.cluster(&machine.cluster()) else {
            return;
        };
        let Some(mode) = marks::machine_mode(&cluster, machine) else {
            return;
        };
        if machine.is_paused(&cluster) || machine.is_moving() || cluster.is_moving() {
            return;
        }
        let infrastructure = machine.spec.infrastructure_ref.clone();
        let spec = MachineRemovalSpec {
            namespace: machine.cluster().namespace,
            cluster: machine.spec.cluster_name.clone(),
            machine: machine.name_any(),
            machine_uid: machine.uid().unwrap_or_default(),
            // Whoever holds a hook must see to it.
            mode: if marks::has_hook(machine) {
                Mode::Manage
            } else {
                mode
            },
            infrastructure: InfrastructureRef {
                api_group: infrastructure.api_group,
                kind: infrastructure.kind,
                name: infrastructure.name,
            },
            traceparent: String::new(),
        };
        self.start(spec, deletion_time(machine), Some(machine));
    }

    /// Takes up the unfinished records, whose Machines may be gone, then keeps the age metric current.
    pub(crate) async fn resume(&self) {
        self.shard.fleet.synced().await;
        let unfinished = |record: &MachineRemoval| {
            record.completion_time().is_none() && self.shard.covers(&record.spec.namespace)
        };
        loop {
            match records::select(&self.shard.context.client, unfinished).await {
                Ok(records) => {
                    break records.into_iter().for_each(|record| {
                        self.start(record.spec.clone(), creation_time(&record), None)
                    });
                }
                Err(error) => tracing::warn!(%error, "cannot list the removals in progress"),
            }
            tokio::time::sleep(RETRY_AFTER_ERROR).await;
        }
        let labels = vec![("watched", self.shard.namespace.clone().unwrap_or_default())];
        loop {
            let age = self
                .tasks
                .oldest()
                .map(|oldest| time::elapsed(oldest, Timestamp::now()))
                .unwrap_or_default();
            self.shard
                .context
                .metrics
                .oldest_removal
                .get_or_create(&labels)
                .set(age.as_secs().try_into().unwrap_or(i64::MAX));
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }

    fn start(&self, spec: MachineRemovalSpec, since: Option<Timestamp>, machine: Option<&Machine>) {
        let (shard, first_sight) = (self.shard.clone(), machine.cloned());
        self.tasks.ensure(
            spec.machine_uid.clone(),
            since.unwrap_or_default(),
            async move { task::run(&shard, spec, first_sight).await },
        );
    }
}
