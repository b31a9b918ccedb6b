//! Whether the Jobs of a Node's pods outlive its drain.
//!
//! An eviction changes its Job's status, so each Job is read once, before any of its pods is touched. kubectl reads no
//! Job, so one that cannot be read holds up no drain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use offramp_clusters::View;
use offramp_disruption::{job::evictions_to_spare, pod};
use offramp_kinds::is_deleting;

const LONGEST_READ: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobFate {
    GoesOn,
    Fails,
    Unknown,
}

/// By the Job's UID.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobFates(BTreeMap<String, JobFate>);

impl JobFates {
    /// None for a pod of no Job.
    pub(crate) fn of(&self, pod: &Pod) -> Option<JobFate> {
        self.0.get(&job_of(pod)?.uid).copied()
    }

    /// Reads the Jobs that are new among the owners of `pods`.
    pub(crate) async fn read(&mut self, view: &View, pods: &[Arc<Pod>]) {
        let mut unread = BTreeMap::new();
        for pod in pods.iter().filter(|pod| self.of(pod).is_none()) {
            let Some(owner) = job_of(pod) else { continue };
            let (.., to_evict) =
                unread
                    .entry(&owner.uid)
                    .or_insert((pod::namespace(pod), &owner.name, 0));
            *to_evict += u32::from(!is_deleting(&**pod));
        }
        let reads = unread
            .into_iter()
            .map(|(uid, (namespace, name, to_evict))| async move {
                let read =
                    tokio::time::timeout(LONGEST_READ, view.look_up_in::<Job>(namespace, name))
                        .await;
                let fate = match read {
                    Ok(Ok(Some(job))) if job.metadata.uid.as_ref() == Some(uid) => {
                        fate(job, to_evict)
                    }
                    _ => JobFate::Unknown,
                };
                (uid.clone(), fate)
            });
        let fates = join_all(reads).await;
        self.0.extend(fates);
    }
}

fn job_of(pod: &Pod) -> Option<&OwnerReference> {
    let is_job = |owner: &&OwnerReference| owner.kind == "Job" && pod::group(owner) == "batch";
    pod::controller(pod).filter(|owner| is_job(owner) && !pod::is_finished(pod))
}

fn fate(job: Job, to_evict: u32) -> JobFate {
    let has_too_few = evictions_to_spare(&job).is_some_and(|spare| to_evict > spare);
    // The status already counts a pod that is leaving. Such a pod is known to be lost only if no failure was allowed.
    let allows_none = evictions_to_spare(&Job {
        status: None,
        ..job
    }) == Some(0);
    if has_too_few || allows_none {
        JobFate::Fails
    } else {
        JobFate::GoesOn
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{JobFate::*, *};

    #[test]
    fn a_job_fails_if_the_node_has_more_of_its_pods_than_it_can_spare() {
        for (limit, failed, to_evict, expected) in [
            (0, 0, 1, Fails),
            (0, 1, 0, Fails),
            (1, 0, 1, GoesOn),
            (1, 1, 0, GoesOn),
            (1, 1, 1, Fails),
            (2, 0, 3, Fails),
        ] {
            let job = json!({"spec": {"backoffLimit": limit, "template": {}}, "status": {"failed": failed}});
            assert_eq!(
                fate(from_value(job).unwrap(), to_evict),
                expected,
                "{limit} {failed} {to_evict}"
            );
        }
    }
}
