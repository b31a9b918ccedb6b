//! From a request to an account, a region, a VPC and the terms on which things in it may go.

mod placement;
mod scope;

use std::collections::{BTreeMap, BTreeSet};

use offramp::infra_teardown::v1::{
    self as api, Link, Scope, TeardownOptions, TeardownTarget, teardown_target::Target,
};
use offramp::{Blocker, ErrorReason, Failure, ObjectRef};
use offramp_kinds::capa::{self, IdentityRef};
pub(crate) use placement::Placement;
pub(crate) use scope::is_id;
use scope::validate;

use crate::Shared;
use crate::aws::Cloud;
use crate::inventory::{Inventory, Kind};
use crate::plan::{Network, Plan, Terms};

pub(crate) struct Job {
    pub cloud: Cloud,
    pub terms: Terms,
    /// Something other than these credentials said which account is meant.
    account_confirmed: bool,
    identity: Option<IdentityRef>,
    provider_annotations: BTreeMap<String, String>,
}

pub(crate) async fn resolve(
    shared: &Shared,
    target: Option<TeardownTarget>,
    options: Option<TeardownOptions>,
    links: Vec<Link>,
) -> Result<Job, Failure> {
    let mut terms = Terms {
        options: options.unwrap_or_default(),
        ..Terms::default()
    };
    let (mut identity, mut provider_annotations, mut links) = (None, BTreeMap::new(), links);
    let (asked, (scope, cloud)) = match target.and_then(|target| target.target) {
        None => return Err(Failure::invalid("name a Cluster or a VPC")),
        Some(Target::Vpc(scope)) => {
            let scope = validate(scope)?;
            let config = shared.accounts.own_config(&scope.region).await;
            terms.network = Network::Delete;
            (scope.clone(), open(shared, &config, scope).await?)
        }
        Some(Target::Cluster(cluster)) => {
            let placement = Placement::find(shared, &cluster).await?;
            terms.network = if placement.provider.is_some() {
                Network::LeaveToProvider
            } else {
                Network::Keep
            };
            terms.spared = spared_kinds(&placement.provider_annotations)?;
            terms.hold = placement.hold(shared).await?;
            let cloud = placement.open(shared).await?;
            links.extend(placement.links);
            (identity, provider_annotations) =
                (Some(placement.identity), placement.provider_annotations);
            (placement.scope, cloud)
        }
    };
    terms.links = links
        .into_iter()
        .filter(|link| link.vpc_id == asked.vpc_id)
        .map(|link| link.resource_id)
        .collect();
    Ok(Job {
        cloud,
        terms: Terms { scope, ..terms },
        account_confirmed: !asked.account_id.is_empty(),
        identity,
        provider_annotations,
    })
}

async fn open(
    shared: &Shared,
    config: &aws_config::SdkConfig,
    scope: Scope,
) -> Result<(Scope, Cloud), Failure> {
    let names = vec![scope.cluster_name.clone(), scope.kubernetes_name.clone()];
    let (account_id, cloud) = shared
        .accounts
        .open(config, &scope.region, &scope.vpc_id, names)
        .await?;
    if !scope.account_id.is_empty() && scope.account_id != account_id {
        let message = format!(
            "the credentials are for account {account_id}, and {} is in {}",
            scope.vpc_id, scope.account_id
        );
        return Err(Failure::new(ErrorReason::TargetMismatch, message)
            .with_remedy("Nothing was changed. Use credentials for that account."));
    }
    Ok((
        Scope {
            account_id,
            ..scope
        },
        cloud,
    ))
}

/// The kinds that the provider's own garbage collection has been told to leave.
fn spared_kinds(annotations: &BTreeMap<String, String>) -> Result<BTreeSet<Kind>, Failure> {
    let enabled = match annotations
        .get(capa::GC)
        .map(|value| value.trim().to_lowercase())
        .as_deref()
    {
        None | Some("true" | "t" | "1") => true,
        Some("false" | "f" | "0") => false,
        Some(other) => {
            return Err(Failure::new(
                ErrorReason::InvalidConfiguration,
                format!("{}: {other:?} is neither true nor false", capa::GC),
            ));
        }
    };
    let collected = |task: &str| {
        enabled
            && annotations
                .get(capa::GC_TASKS)
                .is_none_or(|tasks| tasks.split(',').any(|it| it.trim() == task))
    };
    let tasks = [
        (Kind::LoadBalancer, "load-balancer"),
        (Kind::ClassicLoadBalancer, "load-balancer"),
        (Kind::TargetGroup, "target-group"),
        (Kind::SecurityGroup, "security-group"),
    ];
    Ok(tasks
        .into_iter()
        .filter(|(_, task)| !collected(task))
        .map(|(kind, _)| kind)
        .collect())
}

impl Job {
    /// Credentials for the wrong account or region also find no VPC, which must not pass for success.
    pub(crate) async fn list(&self) -> Result<Inventory, Failure> {
        let mut inventory = self.cloud.inventory().await;
        if let Some(failure) = inventory.unlisted.remove(&Kind::Vpc) {
            return Err(failure);
        }
        if !self.account_confirmed
            && !inventory
                .resources
                .iter()
                .any(|resource| resource.kind == Kind::Vpc)
        {
            let Scope {
                vpc_id,
                account_id,
                region,
                ..
            } = &self.terms.scope;
            return Err(Failure::new(
                ErrorReason::VpcNotFound,
                format!("{vpc_id} does not exist in account {account_id}, region {region}"),
            )
            .with_remedy(
                "Check the credentials and the region. If both are right, name the account to clear what the VPC left.",
            ));
        }
        Ok(inventory)
    }

    pub(crate) fn confirm_account(&mut self) {
        self.account_confirmed = true;
    }

    pub(crate) fn describe(&self, plan: &Plan, failures: Vec<Blocker>) -> api::Plan {
        let (blockers, blocker_count) =
            offramp::rank_blockers([failures, plan.blockers.clone()].concat());
        let link = |id: &String| Link {
            resource_id: id.clone(),
            vpc_id: self.terms.scope.vpc_id.clone(),
        };
        api::Plan {
            scope: Some(self.terms.scope.clone()),
            identity: self
                .identity
                .as_ref()
                .map(|identity| ObjectRef::named(&identity.kind, &identity.name)),
            resources: plan.resources(),
            links: self.terms.links.union(&plan.links).map(link).collect(),
            tenants: plan.tenants.clone(),
            complete: plan.is_complete,
            provider_annotations: self.provider_annotations.clone(),
            blockers,
            blocker_count,
        }
    }
}
