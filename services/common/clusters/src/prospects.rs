//! What would become of a new pod: whether the API server refuses it, and whether a Node has room. Only a budget that
//! holds a drain needs these, and each answer serves all the cluster's drains for a while.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::{Event, PodTemplateSpec};
use kube::{Api, api::ListParams};
use offramp::{ErrorReason, Failure, ObjectRef};
use offramp_disruption::{Labels, deployment::RefusedCreation};
use offramp_forecast::{DrainStyle, Forecaster, Model};
use offramp_kinds::time;

use crate::{RecentReads, SnapshotMemory, Survey, WorkloadCluster, request};

/// A refusal follows an eviction within moments, so it is looked for more often at first.
const SHARED_AT_FIRST_FOR: Duration = Duration::from_secs(2);
const SHARED_FOR: Duration = Duration::from_secs(60);
/// Room is known only from a read of every pod, which a larger cluster should not pay for again and again.
const MAX_SURVEYED_PODS: usize = 5_000;
const MAX_EVENTS: u32 = 100;
const MAX_REFUSED_WORKLOADS: usize = 10;
/// Only an Event shows that a Job's pods are refused. The Job controller tries at least once a minute, and repeats of an
/// Event are recorded at least every five.
const EVENT_HOLDS_FOR: Duration = Duration::from_secs(6 * 60);

/// The held pods beside which one more would find no Node.
pub type Cramped = HashSet<ObjectRef>;

/// A controller that lacks a pod, because the API server refuses to create it.
pub struct RefusedWorkload {
    pub uid: String,
    /// Those of its pods, if its template was read.
    pub labels: Option<Labels>,
    pub refusal: RefusedCreation,
}

pub(crate) struct Prospects {
    /// By namespace.
    refused: RecentReads<String, Arc<Vec<RefusedWorkload>>>,
    just_refused: RecentReads<String, Arc<Vec<RefusedWorkload>>>,
    cramped: RecentReads<(), Arc<Cramped>>,
}

impl Default for Prospects {
    fn default() -> Self {
        Self {
            refused: RecentReads::new(SHARED_FOR),
            just_refused: RecentReads::new(SHARED_AT_FIRST_FOR),
            cramped: RecentReads::new(SHARED_FOR),
        }
    }
}

impl WorkloadCluster {
    /// `evicted` is when the caller's budget was last used up. Empty if Events cannot be read.
    pub async fn refused_workloads(
        &self,
        namespace: &str,
        evicted: Option<Timestamp>,
    ) -> Arc<Vec<RefusedWorkload>> {
        let is_recent = evicted.is_some_and(|it| time::elapsed(it, Timestamp::now()) < SHARED_FOR);
        let reads = if is_recent {
            &self.prospects.just_refused
        } else {
            &self.prospects.refused
        };
        // A failure is kept like an answer, so that a missing right is not asked for every second.
        let read = async {
            Ok(Arc::new(
                self.read_refused(namespace).await.unwrap_or_default(),
            ))
        };
        reads
            .get(namespace.to_owned(), read)
            .await
            .unwrap_or_default()
    }

    /// It is what `check` would say, so that both offer the same remedies. Empty if that cannot be told.
    pub async fn cramped_pods(&self, memory: &SnapshotMemory) -> Arc<Cramped> {
        let read = async {
            Ok(Arc::new(
                Box::pin(self.forecast_room(memory))
                    .await
                    .unwrap_or_default(),
            ))
        };
        self.prospects
            .cramped
            .get((), read)
            .await
            .unwrap_or_default()
    }

    async fn read_refused(&self, namespace: &str) -> Result<Vec<RefusedWorkload>, Failure> {
        let api = Api::<Event>::namespaced(self.client.clone(), namespace);
        let failed = ListParams::default()
            .fields("reason=FailedCreate")
            .limit(MAX_EVENTS);
        let mut events = request("listing Events", api.list(&failed)).await?.items;
        events.sort_by_key(|event| event.last_timestamp.clone());
        let latest: BTreeMap<_, _> = events
            .iter()
            .map(|event| (&event.involved_object.uid, event))
            .collect();
        let reads = latest
            .into_values()
            .take(MAX_REFUSED_WORKLOADS)
            .map(|event| self.still_refused(namespace, event));
        Ok(join_all(reads).await.into_iter().flatten().collect())
    }

    /// An Event outlives its cause by an hour, so the controller's own status must bear it out.
    async fn still_refused(&self, namespace: &str, event: &Event) -> Option<RefusedWorkload> {
        let (object, view) = (&event.involved_object, &self.view);
        let name = object.name.as_deref()?;
        let labels_of = |template: PodTemplateSpec| template.metadata?.labels;
        let mut since = event.first_timestamp.as_ref().map(|it| it.0);
        let last_seen = event.last_timestamp.as_ref();
        let is_fresh =
            last_seen.is_some_and(|it| time::elapsed(it.0, Timestamp::now()) < EVENT_HOLDS_FOR);
        let labels = match object.kind.as_deref()? {
            "ReplicaSet" => {
                let set: ReplicaSet = view.look_up_in(namespace, name).await.ok()??;
                let failure = set
                    .status?
                    .conditions?
                    .into_iter()
                    .find(|it| it.type_ == "ReplicaFailure")?;
                since = failure.last_transition_time.map(|it| it.0);
                labels_of(set.spec?.template?)
            }
            "StatefulSet" => {
                let set: StatefulSet = view.look_up_in(namespace, name).await.ok()??;
                // One that waits for a pod to become Ready is short too, and tries no creation.
                let (spec, status) = set.spec.zip(set.status)?;
                let is_short = status.replicas < spec.replicas.unwrap_or(1);
                let is_trying = status.ready_replicas.unwrap_or(0) == status.replicas;
                labels_of((is_short && is_trying).then_some(spec.template)?)
            }
            "Job" if is_fresh => None,
            _ => return None,
        };
        Some(RefusedWorkload {
            uid: object.uid.clone()?,
            labels,
            refusal: RefusedCreation {
                message: event.message.clone()?,
                since,
            },
        })
    }

    async fn forecast_room(&self, memory: &SnapshotMemory) -> Result<Cramped, Failure> {
        if self
            .view
            .count_pods()
            .await
            .is_none_or(|pods| pods > MAX_SURVEYED_PODS)
        {
            return Ok(Cramped::new());
        }
        let survey = Survey::read(&self.client, memory).await?;
        let forecast = move || {
            // The reservation must be held for as long as the snapshot.
            let survey = &survey;
            let model = Model::new(&survey.snapshot, |_| DrainStyle::default(), &[])?;
            let troubles =
                Forecaster::new(&model).foresee_each(&Vec::from_iter(0..model.node_count()))?;
            Ok(troubles
                .iter()
                .filter(|it| it.lacks_room)
                .map(|it| model.pod_ref(it.pod))
                .collect())
        };
        let ended = tokio::task::spawn_blocking(forecast).await;
        ended.map_err(|error| Failure::new(ErrorReason::ApiError, error.to_string()))?
    }
}
