//! Whether a Job outlives the eviction of its pods.

use k8s_openapi::api::batch::v1::{Job, PodFailurePolicyRule};

const DEFAULT_BACKOFF_LIMIT: i32 = 6;
/// The exit codes of a container that SIGKILL or SIGTERM has ended.
const EXIT_CODES: [i32; 2] = [137, 143];

/// How many more of its pods may be evicted before the Job fails for good. So at 0, the next eviction loses it. None if
/// evictions do not count against it.
///
/// The Job's controller takes an evicted pod for a failed one. The first rule of `podFailurePolicy` that matches says
/// what follows, and with no such rule the failure counts against `backoffLimit`.
pub fn evictions_to_spare(job: &Job) -> Option<u32> {
    let spec = job.spec.as_ref()?;
    let mut rules = spec.pod_failure_policy.iter().flat_map(|it| &it.rules);
    match rules.find(|it| matches_eviction(it)).map(|it| &*it.action) {
        Some("Ignore") => return None,
        Some("FailJob" | "FailIndex") => return Some(0),
        _ => {}
    }
    let failed = job.status.as_ref().and_then(|it| it.failed).unwrap_or(0);
    let limit = spec.backoff_limit.unwrap_or(DEFAULT_BACKOFF_LIMIT);
    // One failed index fails the Job in the end. A larger limit for each index is not used up by one eviction of each.
    if spec.backoff_limit_per_index == Some(0) {
        return Some(0);
    }
    Some(limit.saturating_sub(failed).try_into().unwrap_or(0))
}

fn matches_eviction(rule: &PodFailurePolicyRule) -> bool {
    let by_code = rule.on_exit_codes.as_ref().is_some_and(|codes| {
        let matches = |code| codes.values.contains(code) == (codes.operator == "In");
        EXIT_CODES.iter().any(matches)
    });
    let mut conditions = rule.on_pod_conditions.iter().flatten();
    by_code || conditions.any(|it| it.type_ == "DisruptionTarget" && it.status == "True")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    #[test]
    fn an_eviction_counts_as_the_jobs_controller_counts_it() {
        let disrupted = |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
        let exits = |operator, code| json!({"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}});
        let cases = [
            (None, 0, vec![], Some(6)),
            (Some(0), 0, vec![], Some(0)),
            (Some(2), 2, vec![], Some(0)),
            (Some(0), 0, vec![disrupted("Ignore")], None),
            (Some(3), 1, vec![disrupted("Count")], Some(2)),
            (Some(3), 0, vec![disrupted("FailJob")], Some(0)),
            (Some(3), 0, vec![exits("In", 42), disrupted("Ignore")], None),
            (
                Some(3),
                0,
                vec![exits("NotIn", 42), disrupted("Ignore")],
                Some(0),
            ),
        ];
        for (limit, failed, rules, expected) in cases {
            let spec = json!({"backoffLimit": limit, "podFailurePolicy": {"rules": rules}, "template": {}});
            let job = from_value(json!({"spec": spec, "status": {"failed": failed}})).unwrap();
            assert_eq!(super::evictions_to_spare(&job), expected, "{spec}");
        }
    }
}
