//! What a removal's next step depends on, apart from its own record.

use std::sync::Arc;
use std::time::Instant;

use offramp_kinds::capi::{Cluster, Machine, ProviderRef};
use offramp_kinds::records::{InfrastructureRef, MachineRemovalSpec};

use crate::fleet::{Fleet, Sighting};
use crate::providers::{LOOKUP_LIFE, Lookup};
use crate::shard::Shard;

#[derive(Clone, Debug, Default)]
pub(super) struct World {
    pub cluster: Option<Arc<Cluster>>,
    pub machine: Option<Arc<Machine>>,
    pub sighting: Sighting,
    pub has_live_control_plane_machine: bool,
    pub control_plane: Lookup,
    pub infrastructure: Lookup,
    infrastructure_read: Option<Instant>,
}

impl World {
    pub(super) async fn refresh(&mut self, shard: &Shard, spec: &MachineRemovalSpec) {
        let providers = &shard.context.providers;
        let infrastructure = async {
            if self
                .infrastructure_read
                .is_none_or(|read| read.elapsed() >= LOOKUP_LIFE)
            {
                let InfrastructureRef {
                    api_group,
                    kind,
                    name,
                } = spec.infrastructure.clone();
                self.infrastructure = providers
                    .get(
                        &spec.namespace,
                        &ProviderRef {
                            api_group,
                            kind,
                            name,
                        },
                    )
                    .await;
                self.infrastructure_read = Some(Instant::now());
            }
        };
        let control_plane = async {
            self.control_plane = match shard.fleet.cluster(&spec.cluster_ref()) {
                Some(cluster) => providers.control_plane(&cluster).await,
                None => Lookup::Missing,
            };
        };
        tokio::join!(infrastructure, control_plane);
        self.read_caches(&shard.fleet, spec);
    }

    pub(super) fn read_caches(&mut self, fleet: &Fleet, spec: &MachineRemovalSpec) {
        let cluster = spec.cluster_ref();
        self.cluster = fleet.cluster(&cluster);
        self.machine = fleet.machine(&spec.namespace, &spec.machine, &spec.machine_uid);
        self.sighting = fleet.sighting(&spec.machine_uid);
        self.has_live_control_plane_machine = fleet.has_live_control_plane_machine(&cluster);
    }
}
