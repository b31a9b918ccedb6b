//! The annotation that asks for a scale-down. Each value acts once, however often Git applies it.
//!
//! Git may apply an old value again long after it was acted on. So the last 16 values that were handled are listed in
//! another annotation of the set, and a value on that list is no request.

use offramp::{ErrorReason, Failure};
use offramp_kinds::capi::{Cluster, Pool};
use offramp_kinds::marks::{self, Annotations, Mode};

const VALUES_REMEMBERED: usize = 16;

/// A value of the annotation that has not been acted on.
pub struct Request<'a> {
    pool: &'a Pool,
    pub value: &'a str,
}

/// The request that a MachineSet or a MachineDeployment makes, if any.
pub fn request(pool: &Pool) -> Option<Request<'_>> {
    // Cluster API copies a MachineDeployment's annotations to its MachineSets. Such a copy is no request.
    if pool.deployment().is_some() {
        return None;
    }
    let value = pool.annotation(marks::SCALE_DOWN_TO)?.trim();
    if handled_values(pool).iter().any(|handled| handled == value) {
        return None;
    }
    Some(Request { pool, value })
}

pub fn may_act_on(cluster: &Cluster) -> bool {
    marks::cluster_mode(cluster) == Some(Mode::Manage) && !cluster.spec.paused
}

/// Whether the failure says that the request itself cannot be met, so that it counts as handled. Any other failure is
/// offramp's own trouble, such as a missing right or a bad token, and the request is tried again until that is
/// repaired.
pub fn ends_the_request(failure: &Failure) -> bool {
    matches!(
        failure.reason,
        ErrorReason::InvalidRequest
            | ErrorReason::ScaleDownRefused
            | ErrorReason::ClusterNotFound
            | ErrorReason::SetNotFound
    )
}

impl Request<'_> {
    /// The count that is asked for. A value acts only once, so to ask for the same count again a user adds a suffix, as
    /// in `3#again`. The suffix is ignored here.
    pub fn replicas(&self) -> Result<i32, Failure> {
        let count = self.value.split('#').next().unwrap_or_default();
        count.trim().parse().map_err(|_| {
            Failure::invalid(format!(
                "{}: {:?} is not a number.",
                marks::SCALE_DOWN_TO,
                self.value
            ))
        })
    }

    /// The set's generation when the request was made, once that is noted on the set. A scale-up since
    /// then makes the request void.
    pub fn accepted_at(&self) -> Option<i64> {
        let (generation, value) = self
            .pool
            .annotation(marks::SCALE_DOWN_ACCEPTED)?
            .split_once(':')?;
        if value != self.value {
            return None;
        }
        generation.parse().ok()
    }

    pub fn mark_accepted(&self, generation: i64) -> Annotations {
        vec![(
            marks::SCALE_DOWN_ACCEPTED,
            Some(format!("{generation}:{}", self.value)),
        )]
    }

    pub fn mark_handled(&self) -> Annotations {
        let mut values = handled_values(self.pool);
        values.insert(0, self.value.to_owned());
        values.truncate(VALUES_REMEMBERED);
        vec![
            (marks::SCALE_DOWN_ACCEPTED, None),
            (
                marks::SCALE_DOWN_HANDLED,
                Some(serde_json::json!(values).to_string()),
            ),
        ]
    }
}

fn handled_values(pool: &Pool) -> Vec<String> {
    pool.annotation(marks::SCALE_DOWN_HANDLED)
        .and_then(|values| serde_json::from_str(values).ok())
        .unwrap_or_default()
}
