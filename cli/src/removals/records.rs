//! Reading only the records that an answer needs. A week of finished ones can be tens of megabytes.

use offramp_kinds::records::{MachineRemoval, RemovalStatus};

use crate::source::{Search, Source};

#[derive(Clone)]
pub(crate) enum Records {
    Unfinished,
    UnfinishedOfCluster(String),
    OfMachine(String),
    OfNode(String),
    OfMachineDeployment(String),
}

impl Records {
    /// Those that are about Machines in the namespace of `search`.
    pub(crate) async fn open(&self, search: &Search) -> Source<MachineRemoval> {
        let field = match self {
            Self::Unfinished | Self::UnfinishedOfCluster(_) => ("status.completionTime", ""),
            Self::OfMachine(name) => ("spec.machine", name.as_str()),
            Self::OfNode(name) => ("status.node", name.as_str()),
            Self::OfMachineDeployment(name) => ("spec.machineDeployment", name.as_str()),
        };
        let (wanted, namespace) = (self.clone(), search.namespace.clone());
        let is_wanted = move |record: &MachineRemoval| {
            namespace
                .as_ref()
                .is_none_or(|it| record.spec.namespace == *it)
                && wanted.includes(record)
        };
        search.open_records(Some(field), is_wanted).await
    }

    fn includes(&self, record: &MachineRemoval) -> bool {
        match self {
            Self::Unfinished => !is_finished(record),
            Self::UnfinishedOfCluster(name) => !is_finished(record) && record.spec.cluster == *name,
            Self::OfMachine(name) => record.spec.machine == *name,
            Self::OfNode(name) => record.status.as_ref().is_some_and(|it| it.node == *name),
            Self::OfMachineDeployment(name) => record.spec.machine_deployment == *name,
        }
    }
}

pub(crate) fn is_finished(record: &MachineRemoval) -> bool {
    record
        .status
        .as_ref()
        .is_some_and(RemovalStatus::is_finished)
}
