//! Lists everything in a cluster that goes by a pod's labels, other than Services and budgets.

use std::fmt::Debug;

use futures::future::try_join_all;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::GroupVersionKind;
use kube::{Api, Client, ResourceExt};
use offramp::{Failure, ObjectRef};
use offramp_disruption::withdrawal::{LabelRule, POLICY_KINDS};
use offramp_kinds::api::has_code;
use offramp_kinds::reference;
use serde::de::DeserializeOwned;

use crate::{explain, request, with_timeout};

const PAGE_SIZE: u32 = 250;

/// It fails unless every kind that the cluster has could be read.
pub async fn read_label_rules(client: &Client) -> Result<Vec<LabelRule>, Failure> {
    // The two kinds have the same fields, and no trait in common.
    macro_rules! webhooks {
        ($kind:ty) => {
            list(
                Api::all(client.clone()),
                "webhooks",
                |configuration: $kind| {
                    let object = reference(&configuration);
                    let rules = configuration
                        .webhooks
                        .into_iter()
                        .flatten()
                        .filter_map(|it| {
                            let (namespaces, objects) =
                                (it.namespace_selector.as_ref(), it.object_selector.as_ref());
                            LabelRule::of_webhook(
                                &object,
                                &it.rules.unwrap_or_default(),
                                namespaces,
                                objects,
                            )
                        });
                    rules.collect()
                },
            )
        };
    }
    let of_policy = |policy: NetworkPolicy| LabelRule::of_network_policy(&policy);
    let (policies, mutating, validating, custom) = tokio::try_join!(
        Box::pin(list(Api::all(client.clone()), "NetworkPolicies", of_policy)),
        Box::pin(webhooks!(MutatingWebhookConfiguration)),
        Box::pin(webhooks!(ValidatingWebhookConfiguration)),
        Box::pin(custom_policies(client)),
    )?;
    Ok([policies, mutating, validating]
        .into_iter()
        .flatten()
        .flatten()
        .chain(custom)
        .collect())
}

async fn custom_policies(client: &Client) -> Result<Vec<LabelRule>, Failure> {
    let served = request("listing API groups", client.list_api_groups()).await?;
    let mut reads = Vec::new();
    for (name, plurals) in POLICY_KINDS {
        for group in served.groups.iter().filter(|it| it.name == name) {
            reads.extend(
                plurals
                    .iter()
                    .map(|plural| custom_kind(client, group, plural)),
            );
        }
    }
    Ok(try_join_all(reads).await?.concat())
}

/// A kind need not be served in each version of its group, or in any.
async fn custom_kind(
    client: &Client,
    group: &APIGroup,
    plural: &str,
) -> Result<Vec<LabelRule>, Failure> {
    let of_object = |it: DynamicObject| {
        let kind = it.types.as_ref().map_or(plural, |types| &types.kind);
        let object = ObjectRef::new(kind, it.namespace().unwrap_or_default(), it.name_any());
        LabelRule::of_custom_policy(&object, &it.data)
    };
    for version in &group.versions {
        let kind = GroupVersionKind::gvk(&group.name, &version.version, "");
        let api = Api::all_with(
            client.clone(),
            &ApiResource::from_gvk_with_plural(&kind, plural),
        );
        if let Some(rules) = list(api, &format!("{plural}.{}", group.name), of_object).await? {
            return Ok(rules);
        }
    }
    Ok(Vec::new())
}

/// None if the API server does not have the kind.
async fn list<K: Clone + Debug + DeserializeOwned>(
    api: Api<K>,
    what: &str,
    rules_of: impl Fn(K) -> Vec<LabelRule>,
) -> Result<Option<Vec<LabelRule>>, Failure> {
    let (mut params, mut rules) = (ListParams::default().limit(PAGE_SIZE), Vec::new());
    loop {
        let page = match with_timeout(api.list(&params)).await {
            Err(error) if has_code(&error, 404) => return Ok(None),
            result => result.map_err(|error| explain(&format!("listing {what}"), &error))?,
        };
        rules.extend(page.items.into_iter().flat_map(&rules_of));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(Some(rules));
        }
    }
}
