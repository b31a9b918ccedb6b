//! Whether the API server would admit one more pod of a workload. A surge and an added replica both need that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::Api;
use offramp::ObjectRef;
use offramp_forecast::{Rejection, Request, quota, thousandths};

use crate::dry_run::{Unanswered, dry_run};
use crate::{RecentReads, WorkloadCluster, request};

const SHARED_FOR: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub enum ExtraPod {
    /// By a dry run.
    Admitted,
    Refused(Rejection),
    /// No dry run was answered, and a ResourceQuota has no room for it.
    OverQuota,
    Unknown,
}

impl ExtraPod {
    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::OverQuota)
    }

    pub fn rejection(&self) -> Option<&Rejection> {
        match self {
            Self::Refused(rejection) => Some(rejection),
            _ => None,
        }
    }

    /// The refusal, if a replacement would meet it too. An eviction frees its own share of a quota that is only full.
    pub fn rejection_of_replacement(&self) -> Option<&Rejection> {
        self.rejection()
            .filter(|it| !it.by.quota().is_some_and(quota::is_only_full))
    }
}

pub(crate) struct ExtraPods {
    /// By the pod, and whether a dry run was allowed.
    answers: RecentReads<(ObjectRef, bool), Arc<ExtraPod>>,
    /// A right that is missing is not tried again, so that it fills no audit log.
    lacks_right: AtomicBool,
}

impl Default for ExtraPods {
    fn default() -> Self {
        Self {
            answers: RecentReads::new(SHARED_FOR),
            lacks_right: AtomicBool::new(false),
        }
    }
}

impl WorkloadCluster {
    /// With `may_rehearse` it asks by dry runs. Otherwise, and where those are not answered, only quotas are known.
    pub async fn extra_pod_beside(&self, pod: &ObjectRef, may_rehearse: bool) -> Arc<ExtraPod> {
        let may_rehearse = may_rehearse && !self.extra_pods.lacks_right.load(Ordering::Relaxed);
        let read = Box::pin(async {
            if may_rehearse {
                match self.rehearse_extra_pod(pod).await {
                    Ok(answer) => return Ok(Arc::new(answer)),
                    Err(Unanswered::NoRight(_)) => {
                        self.extra_pods.lacks_right.store(true, Ordering::Relaxed)
                    }
                    Err(_) => {}
                }
            }
            Ok(Arc::new(match self.has_full_quota(pod).await {
                Some(true) => ExtraPod::OverQuota,
                _ => ExtraPod::Unknown,
            }))
        });
        let answer = self
            .extra_pods
            .answers
            .get((pod.clone(), may_rehearse), read);
        answer.await.unwrap_or_else(|_| Arc::new(ExtraPod::Unknown))
    }

    async fn rehearse_extra_pod(&self, pod: &ObjectRef) -> Result<ExtraPod, Unanswered> {
        let rejection = match dry_run(&self.client, Request::Creation, pod).await? {
            // Fewer callers may bind a pod than create one.
            None => dry_run(&self.client, Request::Binding, pod)
                .await
                .unwrap_or_default(),
            rejection => rejection,
        };
        Ok(rejection.map_or(ExtraPod::Admitted, ExtraPod::Refused))
    }

    async fn has_full_quota(&self, pod: &ObjectRef) -> Option<bool> {
        let api = Api::<ResourceQuota>::namespaced(self.client.clone(), &pod.namespace);
        let quotas = request("listing ResourceQuotas", api.list(&Default::default()))
            .await
            .ok()?
            .items;
        if quotas.is_empty() {
            return None;
        }
        let pod: Pod = self
            .view
            .look_up_in(&pod.namespace, &pod.name)
            .await
            .ok()??;
        Some(quotas.iter().any(|quota| is_too_full(quota, &pod)))
    }
}

/// A quota with a scope may not count the pod, so only a dry run can judge it.
fn is_too_full(quota: &ResourceQuota, pod: &Pod) -> bool {
    let has_scope = quota
        .spec
        .as_ref()
        .is_some_and(|it| it.scopes.is_some() || it.scope_selector.is_some());
    let Some(status) = quota.status.as_ref().filter(|_| !has_scope) else {
        return false;
    };
    status.hard.iter().flatten().any(|(resource, hard)| {
        let used = status.used.as_ref().and_then(|used| used.get(resource));
        let left = thousandths(&hard.0).saturating_sub(used.map_or(0, |it| thousandths(&it.0)));
        share_of(pod, resource) > left.max(0)
    })
}

/// In thousandths.
fn share_of(pod: &Pod, resource: &str) -> i64 {
    if matches!(resource, "pods" | "count/pods") {
        return 1000;
    }
    let containers = pod.spec.iter().flat_map(|it| &it.containers);
    let amounts = containers.filter_map(|container| {
        let resources = container.resources.as_ref()?;
        match resource.strip_prefix("limits.") {
            Some(name) => resources.limits.as_ref()?.get(name),
            None => resources
                .requests
                .as_ref()?
                .get(resource.trim_start_matches("requests.")),
        }
    });
    amounts
        .map(|it| thousandths(&it.0))
        .fold(0, i64::saturating_add)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    #[test]
    fn a_quota_is_too_full_only_in_what_the_pod_needs() {
        let resources = json!({"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi"}});
        let pod =
            from_value(json!({"spec": {"containers": [{"name": "a", "resources": resources}]}}))
                .unwrap();
        for (resource, used, hard, spec, expected) in [
            ("pods", "2", "2", json!({}), true),
            ("pods", "1", "2", json!({}), false),
            ("pods", "2", "2", json!({"scopes": ["BestEffort"]}), false),
            ("cpu", "1600m", "2", json!({}), true),
            ("requests.cpu", "1500m", "2", json!({}), false),
            ("limits.memory", "3500Mi", "4Gi", json!({}), true),
            ("services", "3", "2", json!({}), false),
        ] {
            let status = json!({"used": {resource: used}, "hard": {resource: hard}});
            let quota = from_value(json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(super::is_too_full(&quota, &pod), expected, "{status}");
        }
    }
}
