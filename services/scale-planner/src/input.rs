//! Everything that a plan depends on, and decoding it from a request.

use std::sync::Arc;

use offramp::Failure;
use offramp::scale_planner::v1::{self as api, ScaleDown, Strategy};
use offramp_clusters::{SnapshotMemory, Survey};
use offramp_forecast::Snapshot;
use offramp_kinds::capi::Machine;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;

use crate::candidate::Candidate;
use crate::machines::DrainStyles;

/// Kubernetes itself is built for 150,000 pods, and stores no object above 1.5 MiB.
const MAX_OBJECTS: usize = 250_000;
const MAX_OBJECT_BYTES: usize = 1536 << 10;

pub struct PlanInput {
    /// The set's Machines, deleting ones included.
    pub(crate) candidates: Vec<Candidate>,
    /// The set's own deletion order.
    pub(crate) own_strategy: Strategy,
    /// The Nodes of other sets' Machines that are marked or deleting.
    pub(crate) leaving_elsewhere: Vec<String>,
    /// The workload cluster, or why it could not be read.
    pub(crate) workload: Result<Arc<Workload>, String>,
}

pub(crate) struct Workload {
    pub survey: Survey,
    pub styles: DrainStyles,
}

impl PlanInput {
    pub fn decode(sent: &api::Snapshot, memory: &SnapshotMemory) -> Result<Self, Failure> {
        let mut decoder = Decoder {
            survey: Survey::empty(memory)?,
            objects: 0,
        };
        let mut candidates = Vec::new();
        decoder.each("machines", &sent.machines, |_, machine: Machine| {
            candidates.push(Candidate::new(&machine, None))
        })?;
        decoder.each("nodes", &sent.nodes, Snapshot::add_node)?;
        decoder.each("pods", &sent.pods, Snapshot::add_pod)?;
        let (budgets, volumes) = (&sent.pod_disruption_budgets, &sent.persistent_volumes);
        decoder.each("pod_disruption_budgets", budgets, Snapshot::add_budget)?;
        decoder.each("persistent_volumes", volumes, Snapshot::add_volume)?;
        let workload = match sent.nodes.is_empty() {
            true => Err("the snapshot has no Nodes".to_owned()),
            false => Ok(Arc::new(Workload {
                survey: decoder.survey,
                styles: DrainStyles::default(),
            })),
        };
        Ok(Self {
            candidates,
            own_strategy: Strategy::Random,
            leaving_elsewhere: Vec::new(),
            workload,
        })
    }
}

pub(crate) fn replicas_and_strategy(request: &ScaleDown) -> Result<(usize, Strategy), Failure> {
    let ScaleDown {
        replicas, strategy, ..
    } = *request;
    let replicas = replicas.ok_or_else(|| Failure::invalid("the replica count is missing"))?;
    let negative = |_| Failure::invalid(format!("the replica count {replicas} is negative"));
    let unknown = |_| Failure::invalid(format!("the strategy {strategy} is unknown"));
    let replicas = replicas.try_into().map_err(negative)?;
    Ok((replicas, strategy.try_into().map_err(unknown)?))
}

struct Decoder {
    survey: Survey,
    objects: usize,
}

impl Decoder {
    /// Decodes a JSON list, and passes each of its objects to `add`.
    ///
    /// Two bytes of JSON can decode to a kilobyte. So the objects are counted first, and then decoded one at a time.
    fn each<K: DeserializeOwned>(
        &mut self,
        field: &str,
        json: &[u8],
        mut add: impl FnMut(&mut Snapshot, K),
    ) -> Result<(), Failure> {
        if json.is_empty() {
            return Ok(());
        }
        self.objects += items::<IgnoredAny>(field, json)?.len();
        if self.objects > MAX_OBJECTS {
            return Err(Failure::invalid(format!(
                "the snapshot has more than {MAX_OBJECTS} objects"
            )));
        }
        for (index, item) in items::<&RawValue>(field, json)?.into_iter().enumerate() {
            let invalid = |problem| {
                Failure::invalid(format!("item {index} of the snapshot's {field} {problem}"))
            };
            if item.get().len() > MAX_OBJECT_BYTES {
                return Err(invalid("is larger than 1.5 MiB"));
            }
            let object = serde_json::from_str(item.get())
                .map_err(|_| invalid("is not an object of that kind"))?;
            add(&mut self.survey.snapshot, object);
            self.survey.grow_reservation()?;
        }
        Ok(())
    }
}

/// The items of a JSON list. As `IgnoredAny` they take no memory, however many there are.
fn items<'a, Item: Deserialize<'a>>(field: &str, json: &'a [u8]) -> Result<Vec<Item>, Failure> {
    #[derive(Deserialize)]
    struct List<Item> {
        items: Vec<Item>,
    }
    // The parser's own message may quote a pod's environment, so only the position is reported.
    let list: List<Item> = serde_json::from_slice(json).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        Failure::invalid(format!("the snapshot's {field} is not a JSON list of that kind: see line {line}, column {column}"))
    })?;
    Ok(list.items)
}
