//! Finds the configuration of a webhook that the API server could not call. Its error gives only the webhook's name,
//! which several configurations may share, and its address.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use kube::{Api, Client, api::ListParams};
use offramp::{Failure, ObjectRef};
use offramp_disruption::webhook::DownWebhook;
use offramp_kinds::reference;

use crate::request;

/// A webhook that fails closed.
#[derive(Clone)]
pub struct RegisteredWebhook {
    name: String,
    configuration: ObjectRef,
    service: Option<ObjectRef>,
    /// As it appears in an error, where a query follows a URL.
    address: String,
}

impl RegisteredWebhook {
    fn new(configuration: ObjectRef, name: &str, client: &WebhookClientConfig) -> Self {
        let service = client.service.as_ref();
        let host = service.map(|it| format!("//{}.{}.svc", it.name, it.namespace));
        let url = client
            .url
            .as_ref()
            .map(|it| format!("{}?", it.trim_end_matches('/')));
        Self {
            name: name.to_owned(),
            configuration,
            service: service.map(|it| ObjectRef::new("Service", &it.namespace, &it.name)),
            address: host.or(url).unwrap_or_default(),
        }
    }
}

pub(crate) async fn list(client: &Client) -> Result<Vec<RegisteredWebhook>, Failure> {
    let mut registered = Vec::new();
    // The two kinds have the same fields, and no trait in common.
    macro_rules! add {
        ($kind:ty) => {
            let api = Api::<$kind>::all(client.clone());
            for configuration in
                request("listing webhooks", api.list(&ListParams::default())).await?
            {
                let webhooks = configuration.webhooks.iter().flatten();
                for it in webhooks.filter(|it| it.failure_policy.as_deref() != Some("Ignore")) {
                    registered.push(RegisteredWebhook::new(
                        reference(&configuration),
                        &it.name,
                        &it.client_config,
                    ));
                }
            }
        };
    }
    add!(MutatingWebhookConfiguration);
    add!(ValidatingWebhookConfiguration);
    Ok(registered)
}

/// Names no configuration if it could be another's than the one that failed.
pub fn identify_webhook(registered: &[RegisteredWebhook], name: &str, error: &str) -> DownWebhook {
    let mut found: Vec<_> = registered.iter().filter(|it| it.name == name).collect();
    if found.len() > 1 {
        let error = error.replace("/?", "?");
        found.retain(|it| error.contains(&it.address));
    }
    let shares_server = |it: &&RegisteredWebhook| {
        it.name != name && found.iter().any(|own| own.address == it.address)
    };
    let others = registered.iter().filter(shares_server);
    DownWebhook {
        name: name.to_owned(),
        configurations: found.iter().map(|it| it.configuration.clone()).collect(),
        service: found.first().and_then(|it| it.service.clone()),
        down_with_it: others
            .map(|it| (it.configuration.clone(), it.name.clone()))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_namesake_at_another_address_is_left_alone() {
        let registered = ["stable", "canary"].map(|revision| {
            let client =
                from_value(json!({"service": {"name": revision, "namespace": "mesh"}})).unwrap();
            RegisteredWebhook::new(
                ObjectRef::named("MutatingWebhookConfiguration", revision),
                "guard.test",
                &client,
            )
        });
        let found = |error| identify_webhook(&registered, "guard.test", error).configurations;
        assert_eq!(
            found(r#"Post "https://canary.mesh.svc:443/": EOF"#),
            [registered[1].configuration.clone()]
        );
        assert!(found("could not get REST client").is_empty());
    }
}
