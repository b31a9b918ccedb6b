//! Loading, creating and saving a `MachineRemoval`.

use jiff::Timestamp;
use kube::{Api, Client};
use offramp::trace;
use offramp_kinds::records::{MachineRemoval, MachineRemovalSpec, RemovalStatus};

use crate::bounded;
use crate::records::{set_blocked, set_condition, write_params};

pub(super) struct StoredRemoval {
    api: Api<MachineRemoval>,
    object: MachineRemoval,
    /// As it was sent. The API server rounds times, so its copy would never compare equal.
    saved: RemovalStatus,
}

impl StoredRemoval {
    pub(super) async fn open(client: &Client, spec: &MachineRemovalSpec) -> kube::Result<Self> {
        let api = Api::<MachineRemoval>::default_namespaced(client.clone());
        let object = match bounded(api.get_opt(&spec.machine_uid)).await? {
            Some(object) => object,
            None => {
                let root = tracing::info_span!(
                    parent: None, "removal", otel.name = "remove Machine",
                    offramp.cluster = %spec.cluster_ref(), offramp.machine = spec.machine,
                );
                let spec = MachineRemovalSpec {
                    traceparent: trace::traceparent(&root).unwrap_or_default(),
                    ..spec.clone()
                };
                bounded(api.create(
                    &write_params(),
                    &MachineRemoval::new(&spec.machine_uid.clone(), spec),
                ))
                .await?
            }
        };
        Ok(Self {
            api,
            saved: object.status.clone().unwrap_or_default(),
            object,
        })
    }

    pub(super) fn spec(&self) -> &MachineRemovalSpec {
        &self.object.spec
    }

    pub(super) fn status(&self) -> &RemovalStatus {
        &self.saved
    }

    /// Fails if anybody else wrote meanwhile, such as a leader that replaced this one.
    pub(super) async fn save(
        &mut self,
        status: &mut RemovalStatus,
        now: Timestamp,
    ) -> kube::Result<()> {
        status.trace_id = trace::trace_id(&self.object.spec.traceparent).unwrap_or_default();
        let (step, finished) = (format!("{:?}", status.step), status.is_finished());
        set_condition(&mut status.conditions, "Finished", finished, &step, "", now);
        set_blocked(&mut status.conditions, &status.blockers, now);
        if *status != self.saved {
            self.object.status = Some(status.clone());
            self.object = bounded(self.api.replace_status(
                &self.object.spec.machine_uid,
                &write_params(),
                &self.object,
            ))
            .await?;
            self.saved = status.clone();
        }
        Ok(())
    }
}
