//! Finding out what holds a Machine, from the best source that the user may read:
//! offramp's record, else offramp's condition, else the Machine itself and a look at its Node.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt, api::ListParams};
use offramp::drain::v1::{DrainOptions, DrainTarget, PreviewDrainRequest};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, MachineRef};
use offramp_clusters::{SnapshotMemory, ask, explain, with_timeout};
use offramp_drain::Drainer;
use offramp_kinds::api::{has_code, list_in_pages};
use offramp_kinds::capi::{self, DeletionStage, Machine};
use offramp_kinds::marks::{self, Mode};
use offramp_kinds::records::{MachineRemoval, RemovalStatus, condition};
use offramp_kinds::{Decoded, creation_time, deletion_time, is_deleting, reference, time};
use serde::Serialize;

use super::whole_or_named;
use crate::session::Session;

const LOOK_AT_NODE: Duration = Duration::from_secs(4);
/// By then an orchestrator that keeps up has either let a Machine go or put its condition on it.
const CONDITION_DUE: Duration = Duration::from_secs(30);
const MACHINES_AT_ONCE: usize = 16;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Removal {
    pub namespace: String,
    pub cluster: String,
    pub machine: String,
    pub node: String,
    pub managed: bool,
    pub step: String,
    /// None for a Machine that is not being deleted.
    pub since: Option<Timestamp>,
    pub blockers: Vec<Blocker>,
    pub blocker_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<RemovalStatus>,
}

pub(super) async fn in_progress(
    session: &Session,
    namespace: Option<&str>,
    cluster: Option<&str>,
) -> anyhow::Result<Vec<Removal>> {
    let client = session.client().await?;
    let mut machines = list_machines(&client, namespace).await?;
    machines.retain(|machine| {
        is_deleting(machine) && cluster.is_none_or(|name| machine.spec.cluster_name == name)
    });
    let is_wanted = |record: &MachineRemoval| {
        namespace.is_none_or(|it| record.spec.namespace == it)
            && cluster.is_none_or(|it| record.spec.cluster == it)
            && !record
                .status
                .as_ref()
                .is_some_and(RemovalStatus::is_finished)
    };
    let mut records = records(&client, is_wanted).await;

    let pairs: Vec<_> = machines
        .into_iter()
        .map(|machine| (records.remove(&machine.uid().unwrap_or_default()), machine))
        .collect();
    let described =
        stream::iter(pairs).map(|(record, machine)| describe(session, &client, machine, record));
    let mut removals: Vec<_> = described.buffer_unordered(MACHINES_AT_ONCE).collect().await;
    removals.extend(records.into_values().map(from_record));
    removals.sort_by(|a, b| {
        (a.since, &a.namespace, &a.machine).cmp(&(b.since, &b.namespace, &b.machine))
    });
    Ok(removals)
}

pub(super) async fn one(session: &Session, namespace: &str, name: &str) -> anyhow::Result<Removal> {
    let client = session.client().await?;
    let machine = ask(
        "reading the Machine",
        Api::<Decoded<Machine>>::namespaced(client.clone(), namespace).get_opt(name),
    )
    .await?;
    let mut records = records(&client, |record| {
        record.spec.namespace == namespace && record.spec.machine == name
    })
    .await;
    if let Some(Decoded {
        object: machine,
        error,
    }) = machine
    {
        if let Some(error) = error {
            anyhow::bail!("{} cannot be decoded: {error}", reference(&machine));
        }
        let record = records.remove(&machine.uid().unwrap_or_default());
        return Ok(describe(session, &client, machine, record).await);
    }

    let missing = || {
        Failure::new(
            ErrorReason::MachineNotFound,
            format!("Machine {namespace}/{name} does not exist, and no record names it"),
        )
    };
    Ok(records
        .into_values()
        .max_by_key(creation_time)
        .map(from_record)
        .ok_or_else(missing)?)
}

async fn list_machines(client: &Client, namespace: Option<&str>) -> Result<Vec<Machine>, Failure> {
    let list = async |api: Api<Decoded<Machine>>| {
        let machines = with_timeout(api.list(&ListParams::default())).await?;
        Ok(machines.into_iter().filter_map(whole_or_named).collect())
    };
    let found = match namespace {
        Some(namespace) => list(Api::namespaced(client.clone(), namespace)).await,
        None => match list(Api::all(client.clone())).await {
            Err(error) if has_code(&error, 403) => {
                crate::page::warn(&format!(
                    "You may not list Machines everywhere, so this is namespace {:?} only.",
                    client.default_namespace()
                ));
                list(Api::default_namespaced(client.clone())).await
            }
            found => found,
        },
    };
    found.map_err(|error| match has_code(&error, 404) {
        true => Failure::new(
            ErrorReason::MachineNotFound,
            format!(
                "this cluster does not serve Machines as {}",
                capi::API_VERSION
            ),
        )
        .with_remedy(
            "Use the management cluster's context. offramp needs Cluster API v1.11 or later.",
        ),
        false => explain("listing Machines", &error),
    })
}

/// By the Machine's UID. Empty where offramp is not installed, or its records may not be read.
async fn records(
    client: &Client,
    wanted: impl Fn(&MachineRemoval) -> bool,
) -> BTreeMap<String, MachineRemoval> {
    let api = &Api::<Decoded<MachineRemoval>>::all(client.clone());
    let read_page = |page| async move { with_timeout(api.list(&page)).await };
    let keep = |record: Decoded<MachineRemoval>| wanted(&record).then_some(record);
    let listed = list_in_pages(read_page, keep).await;
    listed
        .into_iter()
        .flatten()
        .filter_map(whole_or_named)
        .map(|record| (record.spec.machine_uid.clone(), record))
        .collect()
}

fn from_record(record: MachineRemoval) -> Removal {
    let since = creation_time(&record);
    let (spec, status) = (record.spec, record.status.unwrap_or_default());
    Removal {
        namespace: spec.namespace,
        cluster: spec.cluster,
        machine: spec.machine,
        node: status.node.clone(),
        managed: spec.mode == Mode::Manage,
        step: status.step.to_string(),
        since,
        blockers: status.blockers.iter().map(Blocker::from).collect(),
        blocker_count: status.blocker_count as usize,
        record: Some(status),
    }
}

async fn describe(
    session: &Session,
    client: &Client,
    machine: Machine,
    record: Option<MachineRemoval>,
) -> Removal {
    let record = record.filter(|record| {
        !record
            .status
            .as_ref()
            .is_some_and(RemovalStatus::is_finished)
    });
    if let Some(record) = record {
        let absent = marks::has_hook(&machine)
            && is_leaderless(client, &record.namespace().unwrap_or_default()).await;
        let mut removal = Removal {
            since: deletion_time(&machine),
            ..from_record(record)
        };
        removal.blockers.splice(
            0..0,
            absent.then(|| held_by_offramp(&machine, "no orchestrator is working on it")),
        );
        removal.blocker_count += usize::from(absent);
        return removal;
    }

    let (step, (blockers, blocker_count)) = match machine.condition(marks::CONDITION) {
        _ if !is_deleting(&machine) => ("NotDeleting".to_owned(), Default::default()),
        Some(shown) => (shown.reason.clone(), condition::read(&shown.message)),
        None => {
            let step = machine
                .condition("Deleting")
                .filter(|it| it.status == "True")
                .map_or("Pending", |it| &it.reason);
            (step.to_owned(), unaided(session, &machine).await)
        }
    };
    Removal {
        namespace: machine.cluster().namespace,
        cluster: machine.spec.cluster_name.clone(),
        machine: machine.name_any(),
        node: machine.node_name().unwrap_or_default().to_owned(),
        managed: marks::has_hook(&machine)
            || marks::own_exclusions(&machine).next().is_some()
            || machine.condition(marks::CONDITION).is_some(),
        since: deletion_time(&machine),
        record: None,
        step,
        blockers,
        blocker_count,
    }
}

/// For a Machine about which offramp has written nothing.
async fn unaided(session: &Session, machine: &Machine) -> (Vec<Blocker>, usize) {
    let Ok(workloads) = session.workloads().await else {
        return Default::default();
    };
    let cluster = workloads.cluster(&machine.cluster()).await.ok();
    let mut blockers = capi::machine_blockers(machine, cluster.as_ref());
    let paused = blockers
        .iter()
        .any(|blocker| blocker.reason() == BlockerReason::Paused);
    if marks::has_hook(machine) && !paused {
        blockers.retain(|blocker| blocker.reason() == BlockerReason::Hook);
        let is_overdue = deletion_time(machine)
            .is_some_and(|since| time::elapsed(since, Timestamp::now()) > CONDITION_DUE);
        blockers.splice(
            0..0,
            is_overdue.then(|| {
                held_by_offramp(
                    machine,
                    "the orchestrator, which is down or overloaded, has not said why",
                )
            }),
        );
    }
    if machine.deletion_stage() == DeletionStage::Draining && !paused {
        let target = DrainTarget {
            cluster: Some(machine.cluster()),
            machine: Some(MachineRef {
                name: machine.name_any(),
                uid: String::new(),
            }),
            node: machine.node_name().unwrap_or_default().to_owned(),
            provider_id: machine.spec.provider_id.clone(),
        };
        let options = DrainOptions {
            allow_pods_without_controller: true,
            allow_local_data_loss: true,
            ..DrainOptions::default()
        };
        let request = PreviewDrainRequest {
            server_dry_run: false,
            target_from_machine: false,
            without_surge: true,
            skip_forecast: true,
            target: Some(target),
            options: Some(options),
        };
        // Without the right to read the kubeconfig Secret, Cluster API's own words have to do.
        let preview = Drainer::new(workloads.clone(), SnapshotMemory::unlimited())
            .preview(request, session.stop_after(LOOK_AT_NODE))
            .await
            .unwrap_or_default();
        if !preview.blockers.is_empty() {
            let since = deletion_time(machine).map(time::to_proto);
            return (
                preview
                    .blockers
                    .into_iter()
                    .map(|blocker| blocker.with_since(since))
                    .collect(),
                preview.blocker_count as usize,
            );
        }
    }
    let count = blockers.len();
    (blockers, count)
}

/// False where the Lease cannot be read.
async fn is_leaderless(client: &Client, namespace: &str) -> bool {
    let lease =
        with_timeout(Api::<Lease>::namespaced(client.clone(), namespace).get(marks::LEASE)).await;
    lease
        .ok()
        .and_then(|lease| lease.spec)
        .is_some_and(|lease| {
            let life = Duration::from_secs(
                lease
                    .lease_duration_seconds
                    .unwrap_or(0)
                    .unsigned_abs()
                    .into(),
            );
            lease
                .renew_time
                .is_none_or(|renewed| time::elapsed(renewed.0, Timestamp::now()) > life * 2)
        })
}

fn held_by_offramp(machine: &Machine, finding: &str) -> Blocker {
    let remedy = format!(
        "Check offramp-orchestrator. To go on without it: kubectl offramp release --cluster {}",
        machine.cluster()
    );
    Blocker::lasting(
        BlockerReason::ServiceFailing,
        reference(machine),
        format!("offramp's hook holds the Machine, and {finding}"),
    )
    .with_remedy(remedy)
}
