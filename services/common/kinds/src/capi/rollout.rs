//! How many Machines a MachineDeployment's rollout adds, and takes away, at a time.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use offramp::scale_planner::v1::Rollout;
use offramp::{ErrorReason, Failure, ObjectRef};

use super::Pool;

/// As Cluster API works them out: a percentage rounds up for `maxSurge`, and down for `maxUnavailable`.
pub fn rollout_limits(name: &ObjectRef, pool: &Pool) -> Result<Rollout, Failure> {
    let replicas = pool.spec.replicas.max(0).unsigned_abs();
    let strategy = &pool.spec.rollout.strategy;
    // `rounding` is added before the division by 100, so 99 rounds up and 0 rounds down.
    let resolve = |field: &str, limit: &Option<IntOrString>, default, rounding: u64| {
        let of_replicas = |text: &str| {
            let percent: u32 = text.strip_suffix('%')?.parse().ok()?;
            u32::try_from((u64::from(percent) * u64::from(replicas) + rounding) / 100).ok()
        };
        let resolved = match limit {
            None => Some(default),
            Some(IntOrString::Int(count)) => u32::try_from(*count).ok(),
            Some(IntOrString::String(text)) => of_replicas(text),
        };
        let message = format!("the {field} of {name} is neither a count nor a percentage");
        resolved.ok_or_else(|| Failure::new(ErrorReason::InvalidConfiguration, message))
    };
    let update = &strategy.rolling_update;
    let surge = resolve("maxSurge", &update.max_surge, 1, 99)?;
    let unavailable = resolve("maxUnavailable", &update.max_unavailable, 0, 0)?;
    // Under OnDelete a person deletes each Machine, and its replacement comes once it is gone. If both limits are 0,
    // one Machine may be unavailable, or the rollout could never start.
    let goes_one_by_one = pool.is_replaced_by_hand() || (surge == 0 && unavailable == 0);
    let (max_surge, max_unavailable) = if goes_one_by_one {
        (0, 1)
    } else {
        (surge, unavailable)
    };
    Ok(Rollout {
        replicas,
        max_surge,
        max_unavailable,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn limits_are_those_of_cluster_api() {
        let cases = [
            (json!({}), Some((1, 0))),
            (
                json!({"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}),
                Some((3, 2)),
            ),
            (
                json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "5%"}}),
                Some((0, 1)),
            ),
            (json!({"type": "OnDelete"}), Some((0, 1))),
            (json!({"rollingUpdate": {"maxSurge": "many"}}), None),
            (json!({"rollingUpdate": {"maxUnavailable": -1}}), None),
        ];
        for (strategy, expected) in cases {
            let pool =
                from_value(json!({"spec": {"replicas": 10, "rollout": {"strategy": strategy}}}))
                    .unwrap();
            let found = rollout_limits(&ObjectRef::default(), &pool).ok();
            assert_eq!(
                found.map(|it| (it.max_surge, it.max_unavailable)),
                expected,
                "{strategy}"
            );
        }
    }
}
