//! The memory that one program may fill with snapshots of clusters, shared among its calls.
//!
//! This is bookkeeping, and allocates nothing. A call takes a [`Reservation`] before it reads a cluster, and grows it
//! as the snapshot grows. It fails with `TooLarge` if its snapshot alone exceeds the limit, and with `Overloaded` if
//! other calls hold the memory that it needs.

use std::sync::Arc;

use offramp::{ErrorReason, Failure};
use parking_lot::Mutex;

const MIB: usize = 1 << 20;
/// Added to every reservation, for the list pages that are being read and are not yet in the snapshot.
const FOR_PAGES: usize = 24 * MIB;

#[derive(Clone)]
pub struct SnapshotMemory {
    limit: usize,
    used: Arc<Mutex<usize>>,
}

/// One call's part of the memory, until it is dropped.
pub struct Reservation {
    memory: SnapshotMemory,
    bytes: usize,
}

impl SnapshotMemory {
    pub fn of_mib(limit: usize) -> Self {
        Self {
            limit: limit.saturating_mul(MIB),
            used: Arc::default(),
        }
    }

    pub fn unlimited() -> Self {
        Self::of_mib(usize::MAX)
    }

    /// Starts a reservation. A cluster's size is not known until it has been read, so the snapshots that have begun
    /// need room to grow: no new one starts while more than half of the memory is in use. The call is refused rather
    /// than queued, and its caller is expected to back off and retry.
    pub fn reserve(&self) -> Result<Reservation, Failure> {
        if *self.used.lock() > self.limit / 2 {
            return Err(self.in_use());
        }
        let mut reservation = Reservation {
            memory: self.clone(),
            bytes: 0,
        };
        reservation.grow_to(0)?;
        Ok(reservation)
    }

    fn in_use(&self) -> Failure {
        let message = format!(
            "other calls are using the {} MiB that there are for snapshots",
            self.limit / MIB
        );
        Failure::new(ErrorReason::Overloaded, message)
            .with_remedy("Call again later, add replicas, or raise --snapshot-memory.")
    }
}

impl Reservation {
    pub fn grow_to(&mut self, snapshot_bytes: usize) -> Result<(), Failure> {
        let bytes = (FOR_PAGES + snapshot_bytes).max(self.bytes);
        let limit = self.memory.limit;
        if bytes > limit {
            let message = format!("the cluster's snapshot needs more than {} MiB", limit / MIB);
            return Err(Failure::new(ErrorReason::TooLarge, message)
                .with_remedy("Raise --snapshot-memory, and the Pod's memory limit with it."));
        }
        let mut used = self.memory.used.lock();
        let with_growth = *used + bytes - self.bytes;
        if with_growth > limit {
            return Err(self.memory.in_use());
        }
        *used = with_growth;
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.memory.used.lock() -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_share_the_memory_and_give_it_back() {
        let memory = SnapshotMemory::of_mib(100);
        let mut first = memory.reserve().unwrap();
        let mut second = memory.reserve().unwrap();
        first.grow_to(40 * MIB).unwrap();
        assert_eq!(
            memory.reserve().err().unwrap().reason,
            ErrorReason::Overloaded
        );
        assert_eq!(
            second.grow_to(40 * MIB).unwrap_err().reason,
            ErrorReason::Overloaded
        );
        drop(first);
        second.grow_to(70 * MIB).unwrap();
        assert_eq!(
            second.grow_to(90 * MIB).unwrap_err().reason,
            ErrorReason::TooLarge
        );
        drop(second);
        assert_eq!(*memory.used.lock(), 0);
    }
}
