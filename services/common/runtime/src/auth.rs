//! Finds out who is calling (TokenReview), and whether Kubernetes RBAC allows the call (SubjectAccessReview).
//!
//! The token must be for the audience `offramp`. Each [`Verb`] is checked on the service's resource in the group
//! `offramp.dev`, under the namespace and name of the request's Cluster. A review that cannot be made refuses the
//! call.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use k8s_openapi::serde::{Serialize, de::DeserializeOwned};
use kube::{Api, Client, Resource, api::PostParams};
use moka::sync::Cache;
use offramp::{ClusterRef, ErrorReason, Failure};
use tonic::metadata::MetadataMap;

const AUDIENCE: &str = "offramp";
const RBAC_GROUP: &str = "offramp.dev";
/// How long a revoked token or right may still work.
const CACHE_LIFE: Duration = Duration::from_secs(10);
const CACHE_ENTRIES: u64 = 4096;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

/// The rights that RBAC grants separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verb {
    Look,
    Act,
    /// Setting a protection aside: a PodDisruptionBudget, a running instance, deletion protection, or the need for a
    /// mark that shows which controller made an AWS resource.
    Override,
    /// Treating an instance as dead.
    Fence,
}

impl Verb {
    fn name(self) -> &'static str {
        match self {
            Self::Look => "look",
            Self::Act => "act",
            Self::Override => "override",
            Self::Fence => "fence",
        }
    }
}

/// What a request needs. With no Cluster, it needs the verbs cluster-wide.
pub struct Access {
    pub(crate) cluster: Option<ClusterRef>,
    pub(crate) verbs: Vec<Verb>,
}

impl Access {
    pub fn to(verb: Verb, cluster: Option<&ClusterRef>) -> Self {
        Self {
            cluster: cluster.cloned(),
            verbs: vec![verb],
        }
    }

    /// Needs a valid token, and no right.
    pub(crate) fn for_any_known_caller() -> Self {
        Self {
            cluster: None,
            verbs: Vec::new(),
        }
    }

    pub fn and_if(mut self, needed: bool, verb: Verb) -> Self {
        if needed {
            self.verbs.push(verb);
        }
        self
    }
}

/// Reviews callers, and fails closed: only a positive review admits a call, and only positive reviews are cached.
pub(crate) struct Reviews {
    client: Client,
    resource: &'static str,
    callers: Cache<String, Arc<UserInfo>>,
    grants: Cache<(String, Verb, Option<ClusterRef>), ()>,
}

impl Reviews {
    pub(crate) fn new(client: Client, resource: &'static str) -> Self {
        Self {
            client,
            resource,
            callers: Cache::builder()
                .max_capacity(CACHE_ENTRIES)
                .time_to_live(CACHE_LIFE)
                .build(),
            grants: Cache::builder()
                .max_capacity(CACHE_ENTRIES)
                .time_to_live(CACHE_LIFE)
                .build(),
        }
    }

    pub(crate) async fn admit(
        &self,
        metadata: &MetadataMap,
        access: &Access,
    ) -> Result<String, Failure> {
        let token = bearer_token(metadata)
            .ok_or_else(|| unknown_caller("the call carries no bearer token"))?;
        let caller = self.identify(token).await?;
        for &verb in &access.verbs {
            let grant = (token.to_owned(), verb, access.cluster.clone());
            if !self.grants.contains_key(&grant) {
                self.authorize(&caller, verb, access.cluster.as_ref())
                    .await?;
                self.grants.insert(grant, ());
            }
        }
        Ok(caller.username.clone().unwrap_or_default())
    }

    async fn identify(&self, token: &str) -> Result<Arc<UserInfo>, Failure> {
        if let Some(caller) = self.callers.get(token) {
            return Ok(caller);
        }
        let spec = TokenReviewSpec {
            token: Some(token.to_owned()),
            audiences: Some(vec![AUDIENCE.to_owned()]),
        };
        let status = self
            .review(TokenReview {
                spec,
                ..TokenReview::default()
            })
            .await?
            .status
            .unwrap_or_default();
        // An authenticator that does not support audiences accepts a token whatever it was issued for. Its answer
        // then does not list our audience, so `authenticated` alone is not enough.
        let meant_for_us = status
            .audiences
            .unwrap_or_default()
            .iter()
            .any(|audience| audience == AUDIENCE);
        let caller = status
            .user
            .filter(|_| status.authenticated == Some(true) && meant_for_us)
            .map(Arc::new);
        let caller = caller.ok_or_else(|| {
            unknown_caller("the token is invalid, expired, or for another audience")
        })?;
        self.callers.insert(token.to_owned(), caller.clone());
        Ok(caller)
    }

    async fn authorize(
        &self,
        caller: &UserInfo,
        verb: Verb,
        cluster: Option<&ClusterRef>,
    ) -> Result<(), Failure> {
        let resource = self.resource;
        let verb = verb.name();
        let spec = SubjectAccessReviewSpec {
            user: caller.username.clone(),
            uid: caller.uid.clone(),
            groups: caller.groups.clone(),
            extra: caller.extra.clone(),
            resource_attributes: Some(ResourceAttributes {
                group: Some(RBAC_GROUP.to_owned()),
                resource: Some(resource.to_owned()),
                verb: Some(verb.to_owned()),
                namespace: cluster.map(|cluster| cluster.namespace.clone()),
                name: cluster.map(|cluster| cluster.name.clone()),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        };
        let review = self
            .review(SubjectAccessReview {
                spec,
                ..SubjectAccessReview::default()
            })
            .await?;
        if review.status.is_some_and(|status| status.allowed) {
            return Ok(());
        }
        let name = caller.username.as_deref().unwrap_or_default();
        let scope = cluster.map_or_else(
            || "cluster-wide".to_owned(),
            |cluster| format!("on Cluster {cluster}"),
        );
        Err(Failure::new(
            ErrorReason::CallerNotAllowed,
            format!("{name} may not {verb} through {resource} {scope}"),
        )
        .with_remedy(format!(
            "Grant the verb {verb:?} on the resource {resource:?} of the group {RBAC_GROUP}."
        )))
    }

    async fn review<K>(&self, review: K) -> Result<K, Failure>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let params = PostParams::default();
        let problem = match tokio::time::timeout(REVIEW_TIMEOUT, api.create(&params, &review)).await
        {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) => format!("status {}", status.code),
            Ok(Err(_)) | Err(_) => "no answer".to_owned(),
        };
        Err(Failure::new(
            ErrorReason::ApiError,
            format!(
                "cannot check the caller: the {} got {problem}",
                K::kind(&())
            ),
        ))
    }
}

fn bearer_token(metadata: &MetadataMap) -> Option<&str> {
    let (scheme, token) = metadata
        .get("authorization")?
        .to_str()
        .ok()?
        .split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}

fn unknown_caller(message: &str) -> Failure {
    Failure::new(ErrorReason::CallerUnknown, message).with_remedy(format!(
        "Send a ServiceAccount token: kubectl create token NAME --audience {AUDIENCE}"
    ))
}
