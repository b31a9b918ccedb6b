//! What a drain knows that the cluster does not show.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use offramp::drain::v1::{Checkpoint, RemovalMethod};
use offramp::{Blocker, Failure};
use offramp_kinds::time;

#[derive(Clone, Debug, Default)]
pub(crate) struct Memory {
    pub start: Timestamp,
    pub pods_gone: Option<Timestamp>,
    /// For each workload, how many pods that arrived after the start were evicted.
    pub returns: BTreeMap<String, u32>,
    /// Pod UIDs with a request under way, and the budget that it draws on.
    pub in_flight: BTreeMap<String, Option<String>>,
    /// Since when the drain has had writes to make, and none has come to anything.
    pub awaiting_writes_since: Option<Timestamp>,
    /// Requests that were accepted. The watch may not show them yet.
    pub accepted: BTreeSet<(String, RemovalMethod, Option<u32>)>,
    /// By pod UID.
    pub refusals: BTreeMap<String, Refusal>,
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// None for a lost race, which is not worth a word.
    pub blocker: Option<Blocker>,
    pub retry_at: Timestamp,
}

impl Memory {
    pub(crate) fn resume(checkpoint: Option<Checkpoint>, now: Timestamp) -> Result<Self, Failure> {
        let checkpoint = checkpoint.unwrap_or_default();
        // A zeroed time would put every deadline in the past, and so override budgets at once.
        let read = |time: Option<offramp::Timestamp>| {
            let valid =
                |time: offramp::Timestamp| time::from_proto(time).filter(|_| time.seconds > 0);
            time.map(|time| {
                valid(time)
                    .ok_or_else(|| Failure::invalid("a time in the checkpoint is out of range"))
            })
            .transpose()
        };
        Ok(Self {
            start: read(checkpoint.start_time)?.unwrap_or(now),
            pods_gone: read(checkpoint.pods_gone_time)?,
            returns: checkpoint.returns,
            ..Self::default()
        })
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            start_time: Some(time::to_proto(self.start)),
            pods_gone_time: self.pods_gone.map(time::to_proto),
            returns: self.returns.clone(),
        }
    }
}
