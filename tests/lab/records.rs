//! Reading the records that an offramp keeps in its own namespace.

use offramp_kinds::records::{MachineRemoval, RemovalStatus};

use crate::api::Kube;
use crate::eventually;

impl Kube {
    pub async fn records(&self) -> Vec<MachineRemoval> {
        self.list("MachineRemoval", "")
            .await
            .into_iter()
            .map(|record| serde_json::from_value(record).unwrap())
            .collect()
    }

    /// Waits until the status of the Machine's record passes `check`, and returns it.
    pub async fn record(
        &self,
        machine: &str,
        what: &str,
        check: impl Fn(&RemovalStatus) -> bool,
    ) -> RemovalStatus {
        eventually(&format!("the record of {machine} {what}"), async || {
            self.records()
                .await
                .into_iter()
                .find(|record| record.spec.machine == machine)?
                .status
                .filter(&check)
        })
        .await
    }
}
