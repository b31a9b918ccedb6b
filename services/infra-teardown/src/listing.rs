//! Listing one kind of object in the management cluster.

use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use offramp::Failure;
use offramp_clusters::{absent_is_none, request_management};
use offramp_kinds::api::list_in_pages;

enum Unlisted {
    NotInstalled,
    Failed(Failure),
}

/// The objects in `namespaces`, or in all namespaces if that is empty. None if the kind is not installed.
pub(crate) async fn list_kind(
    client: &Client,
    namespaces: &[String],
    resource: &ApiResource,
) -> Result<Option<Vec<DynamicObject>>, Failure> {
    let mut apis: Vec<Api<DynamicObject>> = namespaces
        .iter()
        .map(|namespace| Api::namespaced_with(client.clone(), namespace, resource))
        .collect();
    if namespaces.is_empty() {
        apis.push(Api::all_with(client.clone(), resource));
    }
    let doing = &format!("listing {}s", resource.kind);
    let mut objects = Vec::new();
    for api in &apis {
        let read_page = |params| async move {
            let page = request_management(doing, absent_is_none(api.list(&params))).await;
            page.map_err(Unlisted::Failed)?
                .ok_or(Unlisted::NotInstalled)
        };
        match list_in_pages(read_page, Some).await {
            Ok(found) => objects.extend(found),
            Err(Unlisted::NotInstalled) => return Ok(None),
            Err(Unlisted::Failed(failure)) => return Err(failure),
        }
    }
    Ok(Some(objects))
}
