//! The management API: the watch that feeds the orchestrator's cache, and its writes.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use offramp_decide::removal::{Event, OpenedRecord, PatchError};
use offramp_kinds::Decoded;
use offramp_kinds::capi::{Cluster, Machine};
use offramp_kinds::marks::{self, Annotations};
use offramp_kinds::records::{MachineRemovalSpec, RemovalStatus};
use serde_json::Value;

use crate::faults::{Fault, WriteFault};
use crate::simulation::{Happening, Simulation};
use crate::world::{Record, seconds, set_annotation};

pub const REFUSAL: &str = "a policy says no";
const TIME_LIMIT: Duration = seconds(15);

/// The objects as one watch event shows them.
#[derive(Clone, Default)]
pub struct Objects {
    pub cluster: Option<Arc<Decoded<Cluster>>>,
    pub machine: Option<Arc<Decoded<Machine>>>,
    pub in_other_shard: bool,
}

pub enum Write {
    OpenRecord {
        spec: Box<MachineRemovalSpec>,
        known_version: u64,
    },
    SaveRecord {
        status: Box<RemovalStatus>,
        known_version: u64,
    },
    PatchMachine {
        changes: Annotations,
        only_version: Option<String>,
    },
    Condition(Option<Value>),
}

impl Simulation {
    pub fn objects(&self) -> Objects {
        let error = self
            .is_active(Fault::Undecodable)
            .then(|| "bad status".to_owned());
        Objects {
            cluster: self
                .world
                .cluster
                .clone()
                .map(|cluster| Arc::new(cluster.into())),
            machine: self
                .world
                .machine
                .clone()
                .map(|object| Arc::new(Decoded { object, error })),
            in_other_shard: self.is_active(Fault::OtherShard),
        }
    }

    /// Sends the objects' new state to the cache, which gets every version, in order.
    pub fn publish(&mut self) {
        let version = self.new_id();
        if let Some(machine) = &mut self.world.machine {
            machine.metadata.resource_version = Some(version.to_string());
        }
        let Some(process) = self.orchestrator.process_id() else {
            return;
        };
        let lag = match self.is_active(Fault::StaleCache) {
            true => self.between(2000, 40_000),
            false => self.between(1, 30),
        };
        let arrival = self.orchestrator.cache_catches_up.max(self.time + lag);
        self.orchestrator.cache_catches_up = arrival;
        let objects = self.objects();
        self.after(
            arrival - self.time,
            Happening::CacheUpdates { process, objects },
        );
    }

    pub fn has_write_fault(&self, of: fn(WriteFault) -> Fault) -> Option<WriteFault> {
        let faults = [
            WriteFault::Lost,
            WriteFault::Refused,
            WriteFault::AppliedWithReplyLost,
        ];
        faults.into_iter().find(|fault| self.is_active(of(*fault)))
    }

    /// A write that is on its way arrives even if its sender has been killed.
    pub fn serve_write(&mut self, task: u64, write: Write) {
        let target = match write {
            Write::OpenRecord { .. } | Write::SaveRecord { .. } => Fault::RecordWrites,
            Write::PatchMachine { .. } | Write::Condition(_) => Fault::MachineWrites,
        };
        let is_read = matches!(write, Write::OpenRecord { .. }) && self.world.record.is_some();
        let fault = self.has_write_fault(target).filter(|fault| match fault {
            WriteFault::Refused => !is_read,
            WriteFault::Lost | WriteFault::AppliedWithReplyLost => !self.one_in(4),
        });
        let failure: fn(String) -> Event = match write {
            Write::OpenRecord { .. } => |error| Event::RecordOpened(Err(error)),
            Write::SaveRecord { .. } => |error| Event::RecordSaved(Err(error)),
            Write::Condition(_) => |error| Event::ConditionWritten(Err(error)),
            Write::PatchMachine { .. } => |message| {
                Event::MachinePatched(Err(PatchError {
                    is_refusal: message == REFUSAL,
                    message,
                }))
            },
        };

        let mut delay = self.between(1, 30);
        let event = match fault {
            None => {
                let event = self.apply(write, task);
                // A patch is answered once the cache shows it.
                if matches!(event, Event::MachinePatched(_)) {
                    let lag = self.orchestrator.cache_catches_up.saturating_sub(self.time);
                    delay += lag.min(TIME_LIMIT);
                }
                event
            }
            Some(WriteFault::Refused) => failure(REFUSAL.into()),
            Some(fault) => {
                if fault == WriteFault::AppliedWithReplyLost {
                    self.apply(write, 0);
                }
                if self.random.bool() {
                    delay = TIME_LIMIT;
                }
                failure("no answer".into())
            }
        };
        self.after(
            delay,
            Happening::WriteIsAnswered {
                task,
                event: Box::new(event),
            },
        );
    }

    /// Applies the write, and returns its answer. `task` learns the record's new version. No task has the ID 0, so that
    /// stands for a reply that is lost.
    fn apply(&mut self, write: Write, task: u64) -> Event {
        match write {
            Write::OpenRecord {
                spec,
                known_version,
            } => {
                let record = self.world.record.get_or_insert(Record {
                    spec: *spec,
                    status: None,
                    version: 1,
                });
                self.orchestrator.learn_record_version(task, record.version);
                Event::RecordOpened(Ok(Box::new(OpenedRecord {
                    spec: record.spec.clone(),
                    newer_status: record
                        .status
                        .clone()
                        .filter(|_| record.version != known_version),
                })))
            }
            Write::SaveRecord {
                status,
                known_version,
            } => {
                let record = self.world.record.as_mut().unwrap();
                if record.version != known_version {
                    return Event::RecordSaved(Err("conflict".into()));
                }
                record.status = Some(*status);
                record.version += 1;
                self.orchestrator.learn_record_version(task, record.version);
                self.check_saved_record();
                Event::RecordSaved(Ok(()))
            }
            Write::PatchMachine {
                changes,
                only_version,
            } => {
                self.patch_machine(&changes, only_version);
                Event::MachinePatched(Ok(()))
            }
            Write::Condition(condition) => {
                if let Some(machine) = &mut self.world.machine {
                    let conditions = &mut machine.status.conditions;
                    conditions.retain(|old| old.type_ != marks::CONDITION);
                    conditions.extend(
                        condition.map(|condition| serde_json::from_value(condition).unwrap()),
                    );
                    self.publish();
                }
                Event::ConditionWritten(Ok(()))
            }
        }
    }

    pub fn patch_machine(&mut self, changes: &Annotations, only_version: Option<String>) {
        let Some(machine) = &self.world.machine else {
            return;
        };
        if only_version.is_some() && only_version != machine.resource_version() {
            return;
        }
        self.note(|| format!("the Machine is patched: {changes:?}"));
        self.check_patch(changes);
        for (key, value) in changes {
            set_annotation(self.world.machine.as_mut().unwrap(), key, value.as_deref());
        }
        self.publish();
    }
}
