//! Turns the identity object that a Cluster names into AWS credentials.
//!
//! The AWS provider has three kinds of identity. A controller identity stands for this program's own credentials, and a
//! static identity for keys in a Secret. A role identity is assumed with the credentials of another identity, its
//! source, so identities form a chain. If any link fails, the call fails: no other credentials are tried.

use aws_config::SdkConfig;
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_sdk_ec2::config::IdentityCache;
use aws_sdk_sts::types::PolicyDescriptorType;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::DynamicObject;
use kube::core::SelectorExt;
use kube::{Api, Client, ResourceExt};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::request_management;
use offramp_disruption::selector;
use offramp_kinds::capa::{self, IdentityRef};
use serde::Deserialize;

use crate::Shared;
use crate::aws::{CallError, send};

const CONTROLLER: &str = "AWSClusterControllerIdentity";
const STATIC: &str = "AWSClusterStaticIdentity";
const ROLE: &str = "AWSClusterRoleIdentity";
/// Used in place of the identity's own `durationSeconds`. That may be over an hour, which STS refuses where one role
/// assumes another.
const SHORTEST_SESSION_SECONDS: i32 = 900;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IdentitySpec {
    allowed_namespaces: Option<AllowedNamespaces>,
    secret_ref: String,
    #[serde(rename = "roleARN")]
    role_arn: String,
    #[serde(rename = "externalID")]
    external_id: String,
    session_name: String,
    inline_policy: String,
    #[serde(rename = "policyARNs")]
    policy_arns: Vec<String>,
    source_identity_ref: Option<IdentityRef>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct AllowedNamespaces {
    list: Option<Vec<String>>,
    selector: LabelSelector,
}

/// What the provider uses where a cluster names none.
pub(crate) fn default_identity() -> IdentityRef {
    IdentityRef {
        kind: CONTROLLER.to_owned(),
        name: "default".to_owned(),
    }
}

/// Starts at the end of the chain that has credentials, and assumes each role on the way back to `identity`.
pub(crate) async fn credentials(
    shared: &Shared,
    client: &Client,
    identity: &IdentityRef,
    namespace: &str,
    region: &str,
) -> Result<SdkConfig, Failure> {
    let mut config = shared.accounts.own_config(region).await?;
    for (link, spec) in read_chain(client, identity, namespace)
        .await?
        .into_iter()
        .rev()
    {
        let credentials = match link.kind.as_str() {
            STATIC => read_keys(client, &shared.settings.capa_namespace, &link, &spec).await?,
            ROLE => assume_role(shared, &config, region, spec).await?,
            _ => continue,
        };
        let builder = config
            .into_builder()
            .identity_cache(IdentityCache::no_cache());
        config = builder
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .build();
    }
    Ok(config)
}

/// From the identity itself down to the one that has credentials. Every link must allow the namespace.
async fn read_chain(
    client: &Client,
    identity: &IdentityRef,
    namespace: &str,
) -> Result<Vec<(IdentityRef, IdentitySpec)>, Failure> {
    let mut chain: Vec<(IdentityRef, IdentitySpec)> = Vec::new();
    let mut link = identity.clone();
    loop {
        if chain.iter().any(|(seen, _)| *seen == link) {
            return Err(unusable(
                &link,
                "is its own source, through sourceIdentityRef",
            ));
        }
        if ![CONTROLLER, STATIC, ROLE].contains(&link.kind.as_str())
            || text::check_name("", &link.name).is_err()
            || (link.kind == CONTROLLER && link != default_identity())
        {
            return Err(unusable(&link, "is not an identity of the AWS provider"));
        }
        let identities = Api::<DynamicObject>::all_with(
            client.clone(),
            &capa::api_resource(capa::INFRASTRUCTURE_GROUP, &link.kind),
        );
        let object =
            request_management("reading the AWS identity", identities.get_opt(&link.name)).await?;
        let spec = object
            .ok_or_else(|| unusable(&link, "does not exist"))?
            .data
            .get("spec")
            .cloned();
        let spec: IdentitySpec = spec
            .map_or(Ok(IdentitySpec::default()), serde_json::from_value)
            .map_err(|_| unusable(&link, "cannot be read"))?;
        if !allows(client, spec.allowed_namespaces.as_ref(), namespace).await? {
            return Err(unusable(
                &link,
                &format!("does not allow the namespace {namespace} in spec.allowedNamespaces"),
            ));
        }
        let source = (link.kind == ROLE).then(|| {
            spec.source_identity_ref
                .clone()
                .ok_or_else(|| unusable(&link, "has no sourceIdentityRef"))
        });
        chain.push((link, spec));
        match source.transpose()? {
            Some(source) => link = source,
            None => return Ok(chain),
        }
    }
}

/// Whether an identity's `allowedNamespaces` admits `namespace`. If the field is absent it admits none, and if it is
/// `{}` it admits all. Otherwise the namespace must be in the list, or match a selector that is not empty.
async fn allows(
    client: &Client,
    allowed: Option<&AllowedNamespaces>,
    namespace: &str,
) -> Result<bool, Failure> {
    let Some(allowed) = allowed else {
        return Ok(false);
    };
    // The provider compares with Go's zero value, to which an empty `list`, `matchLabels` or `matchExpressions` is not
    // equal. So these admit nobody.
    if *allowed == AllowedNamespaces::default() {
        return Ok(true);
    }
    if allowed.list.iter().flatten().any(|name| name == namespace) {
        return Ok(true);
    }
    let Ok(selector) = selector::from_object(Some(&allowed.selector)) else {
        return Ok(false);
    };
    if selector.selects_all() {
        return Ok(false);
    }
    let namespace = request_management(
        "reading the Cluster's namespace",
        Api::<Namespace>::all(client.clone()).get(namespace),
    )
    .await?;
    Ok(selector.matches(namespace.labels()))
}

async fn read_keys(
    client: &Client,
    namespace: &str,
    link: &IdentityRef,
    spec: &IdentitySpec,
) -> Result<Credentials, Failure> {
    let incomplete = || {
        unusable(
            link,
            &format!(
                "needs the Secret {namespace}/{}, with AccessKeyID and SecretAccessKey",
                spec.secret_ref
            ),
        )
    };
    text::check_name("", &spec.secret_ref).map_err(|_| incomplete())?;
    let secret = request_management(
        "reading the identity's Secret",
        Api::<Secret>::namespaced(client.clone(), namespace).get_opt(&spec.secret_ref),
    )
    .await?;
    let data = secret.and_then(|secret| secret.data).unwrap_or_default();
    let field = |key: &str| {
        data.get(key)
            .map(|bytes| String::from_utf8_lossy(&bytes.0).trim().to_owned())
            .filter(|value| !value.is_empty())
    };
    let (id, key) = field("AccessKeyID")
        .zip(field("SecretAccessKey"))
        .ok_or_else(incomplete)?;
    Ok(Credentials::new(
        id,
        key,
        field("SessionToken"),
        None,
        STATIC,
    ))
}

/// Each RPC assumes the role anew. It ends long before the shortest session does, so the session is never renewed.
async fn assume_role(
    shared: &Shared,
    source: &SdkConfig,
    region: &str,
    spec: IdentitySpec,
) -> Result<Credentials, Failure> {
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let policies: Vec<_> = spec
        .policy_arns
        .iter()
        .map(|arn| PolicyDescriptorType::builder().arn(arn).build())
        .collect();
    let request = aws_sdk_sts::Client::new(source)
        .assume_role()
        .role_arn(spec.role_arn)
        .role_session_name(given(spec.session_name).unwrap_or_else(|| "offramp".to_owned()))
        .set_external_id(given(spec.external_id))
        .duration_seconds(SHORTEST_SESSION_SECONDS)
        .set_policy(given(spec.inline_policy))
        .set_policy_arns(Some(policies).filter(|policies| !policies.is_empty()));
    let session = send!(
        shared.accounts.throttle("", region),
        "sts:AssumeRole",
        request
    );
    let session = session
        .map_err(CallError::into_identity_failure)?
        .credentials;
    let session = session.ok_or_else(|| {
        Failure::new(
            ErrorReason::IdentityUnusable,
            "sts:AssumeRole gave no credentials",
        )
    })?;
    Ok(Credentials::new(
        session.access_key_id,
        session.secret_access_key,
        Some(session.session_token),
        None,
        ROLE,
    ))
}

fn unusable(identity: &IdentityRef, problem: &str) -> Failure {
    Failure::new(
        ErrorReason::IdentityUnusable,
        format!("{} {} {problem}", identity.kind, identity.name),
    )
    .with_remedy("Restore or correct the identity. No other credentials are tried.")
}
