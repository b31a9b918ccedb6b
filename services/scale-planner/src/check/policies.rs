//! Reads the admission policies, which show what no dry run of a check can: whether evictions are denied.

use std::collections::HashMap;

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::{Api, Client, ResourceExt};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{absent_is_none, explain, with_timeout};
use offramp_forecast::Snapshot;
use offramp_kinds::api::{Readable, list_in_pages};

/// Adds the admission policies to the snapshot. If they may not be read, the result is a note that says so.
pub(super) async fn read_policies(
    client: &Client,
    snapshot: &mut Snapshot,
) -> Result<Option<String>, Failure> {
    let (policies, bindings) = match tokio::try_join!(list(client), list(client)) {
        Ok(lists) => lists,
        Err(failure) if failure.reason == ErrorReason::MissingPermission => {
            return Ok(Some(format!(
                "Admission policies count only where a dry run meets them: {}.",
                failure.message
            )));
        }
        Err(failure) => return Err(failure),
    };
    let by_name = |policy: ValidatingAdmissionPolicy| (policy.name_any(), policy);
    let policies: HashMap<_, _> = policies.into_iter().map(by_name).collect();
    for binding in &bindings {
        let ValidatingAdmissionPolicyBinding { spec, .. } = binding;
        if let Some(policy) = spec
            .as_ref()
            .and_then(|it| policies.get(it.policy_name.as_ref()?))
        {
            snapshot.add_policy(policy, binding);
        }
    }
    Ok(None)
}

/// Kubernetes before 1.30 does not have these kinds.
async fn list<K: Readable>(client: &Client) -> Result<Vec<K>, Failure> {
    let api = &Api::<K>::all(client.clone());
    let read_page = |params| async move { with_timeout(api.list(&params)).await };
    let listed = absent_is_none(list_in_pages(read_page, Some)).await;
    let listed = listed.map_err(|error| explain(&format!("listing {}", K::plural(&())), &error))?;
    Ok(listed.unwrap_or_default())
}
