//! A removal's reads, writes and calls. Each has a time limit, and ends in the event that answers it.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use offramp::client::DrainStream;
use offramp::drain::v1::{InstanceProof, InstanceState};
use offramp::infra_teardown::v1::GetInstanceStateRequest;
use offramp::{ClusterRef, trace};
use offramp_decide::removal::{Call, Event, OpenedRecord, PatchError};
use offramp_kinds::Decoded;
use offramp_kinds::api::{ignore_stale, is_refusal};
use offramp_kinds::capi::Machine;
use offramp_kinds::marks::{self, Annotations, Pin};
use offramp_kinds::records::{MachineRemoval, MachineRemovalSpec, RemovalStatus};
use offramp_runtime::RecordedSpan;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::Shard;
use super::machine_patch::patch_with_permit;
use super::records::StoredRecord;
use crate::watch::ProviderObjects;

const PROOF_DEADLINE: Duration = Duration::from_secs(8);

pub(super) async fn read_providers(shard: &Shard, spec: &MachineRemovalSpec) -> ProviderObjects {
    let cluster = shard.fleet.cluster(&spec.cluster_ref());
    shard
        .context
        .providers
        .of_removal(spec, cluster.as_ref().map(|cluster| &cluster.object))
        .await
}

pub(super) async fn open_record(
    record: Arc<StoredRecord<MachineRemoval>>,
    spec: MachineRemovalSpec,
    is_likely_new: bool,
) -> Event {
    let new = |name: &str| {
        let traceparent = RecordedSpan::new_root();
        // The root is exported only at the end. Until then, this span lets a search by tag find the trace.
        let begin = tracing::info_span!(
            parent: None, "removal", otel.name = "begin removal",
            offramp.cluster = %spec.cluster_ref(), offramp.machine = spec.machine,
        );
        trace::adopt(&begin, &traceparent);
        let mut record = MachineRemoval::new(
            name,
            MachineRemovalSpec {
                traceparent,
                ..spec.clone()
            },
        );
        // Only the leader writes a record, and tracking who owns each field makes every write dearer.
        // One empty entry is how the API server is told not to.
        record.metadata.managed_fields = Some(vec![Default::default()]);
        record
    };
    let opened = if is_likely_new {
        record.create_or_open(new).await
    } else {
        record.open(new).await
    };
    Event::RecordOpened(match opened {
        Ok(opened) => Ok(Box::new(OpenedRecord {
            spec: opened.record.spec,
            newer_status: opened.record.status.filter(|_| opened.has_changed),
        })),
        Err(error) => Err(logged("cannot open a removal's record", &error)),
    })
}

pub(super) async fn save_record(
    record: Arc<StoredRecord<MachineRemoval>>,
    status: RemovalStatus,
) -> Event {
    let result = record.save(status).await;
    Event::RecordSaved(result.map_err(|error| logged("cannot save a removal's record", &error)))
}

pub(super) async fn write_condition(
    shard: Arc<Shard>,
    machine: Option<Arc<Decoded<Machine>>>,
    condition: Option<Value>,
) -> Event {
    let client = &shard.context.client;
    let result = match (machine, condition) {
        (None, _) => Ok(()),
        (Some(machine), Some(condition)) => marks::set_condition(client, &machine, condition).await,
        (Some(machine), None) => marks::remove_condition(client, &machine).await,
    };
    Event::ConditionWritten(
        ignore_stale(result).map_err(|error| logged("cannot update a Machine's condition", &error)),
    )
}

pub(super) async fn patch_machine(
    shard: Arc<Shard>,
    machine: Arc<Decoded<Machine>>,
    changes: Annotations,
    pin: Pin,
    permit: OwnedSemaphorePermit,
) -> Event {
    let result = patch_with_permit(&shard, &machine, changes, pin, permit).await;
    Event::MachinePatched(result.map_err(|error| PatchError {
        message: logged("cannot patch a Machine", &error),
        is_refusal: is_refusal(&error),
    }))
}

/// The call's events. The last one ends it.
pub(super) async fn start_call(shard: Arc<Shard>, call: Call) -> BoxStream<'static, Event> {
    let context = &shard.context;
    let answer = match call {
        Call::Preview { request, deadline } => {
            Event::PreviewAnswered(context.drain.preview_drain(*request, deadline).await)
        }
        Call::Drain {
            mut request,
            deadline,
            seek_fencing_proof,
        } => {
            if seek_fencing_proof && let Some(target) = &request.target {
                // Without a proof, the drain goes on as for any unreachable Node.
                let proof = instance_proof(&shard, &target.cluster, &target.provider_id).await;
                request.fence = proof.filter(|proof| {
                    matches!(
                        proof.state(),
                        InstanceState::Stopped | InstanceState::Terminated
                    )
                });
            }
            match context.drain.stream_drain(*request, deadline).await {
                Ok(messages) => return drain_events(messages),
                Err(failure) => Event::DrainEnded(Err(failure)),
            }
        }
        Call::EndSurges { request, deadline } => {
            Event::EndSurgesAnswered(context.drain.end_surges(*request, deadline).await)
        }
        Call::CheckMovedPods { request, deadline } => {
            Event::MovedPodsChecked(context.drain.check_moved_pods(*request, deadline).await)
        }
        Call::DeleteNode {
            mut request,
            deadline,
            ask_cloud,
        } => {
            if ask_cloud {
                let proof = instance_proof(&shard, &request.cluster, &request.provider_id).await;
                request.confirmed |=
                    proof.is_some_and(|proof| proof.state() == InstanceState::Terminated);
            }
            Event::DeleteNodeAnswered(context.node_deletion.delete_node(*request, deadline).await)
        }
    };
    stream::iter([answer]).boxed()
}

fn drain_events(messages: DrainStream) -> BoxStream<'static, Event> {
    let next = async |messages: Option<DrainStream>| {
        let mut messages = messages?;
        Some(match messages.next().await {
            Ok(Some(progress)) => (Event::DrainProgressed(Box::new(progress)), Some(messages)),
            Ok(None) => (Event::DrainEnded(Ok(())), None),
            Err(failure) => (Event::DrainEnded(Err(failure)), None),
        })
    };
    stream::unfold(Some(messages), next).boxed()
}

/// What the cloud says about the instance, asked afresh for each call. None if it cannot say.
async fn instance_proof(
    shard: &Shard,
    cluster: &Option<ClusterRef>,
    provider_id: &str,
) -> Option<InstanceProof> {
    let service = shard.context.infra_teardown.as_ref()?;
    let request = GetInstanceStateRequest {
        cluster: cluster.clone(),
        provider_id: provider_id.to_owned(),
    };
    match service.get_instance_state(request, PROOF_DEADLINE).await {
        Ok(answer) => answer.proof,
        Err(failure) => {
            tracing::warn!(%failure, "the cloud has not said whether the instance is off");
            None
        }
    }
}

/// Logs an error, and returns the server's own words if it said any.
fn logged(what: &str, error: &kube::Error) -> String {
    tracing::warn!(%error, "{what}");
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
