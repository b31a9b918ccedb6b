//! From a request to an account, a region, a VPC and the terms on which things in it may go.

mod placement;
mod scope;

use std::collections::{BTreeMap, BTreeSet};

use offramp::infra_teardown::v1::{PlanTeardownRequest, Scope, teardown_target::Target};
use offramp::{ErrorReason, Failure};
use offramp_kinds::capa;
use offramp_runtime::Stop;
pub(crate) use placement::Placement;
pub(crate) use scope::{validate, validate_region, validate_without_vpc};

use crate::Shared;
use crate::aws::{Cloud, Extent};
use crate::inventory::Kind;
use crate::job::Job;
use crate::plan::{Network, Terms};

pub(crate) async fn resolve(
    shared: &Shared,
    request: PlanTeardownRequest,
    stop: &Stop,
) -> Result<Job, Failure> {
    let mut links = request.links;
    let mut terms = Terms {
        options: request.options.unwrap_or_default(),
        named_volumes: scope::validate_volumes(&request.volume_ids)?,
        ..Terms::default()
    };
    let mut identity = None;
    let mut provider_annotations = BTreeMap::new();
    // `asked` may lack the account id. `scope` always has the account that the credentials lead to.
    let (asked, (scope, cloud)) = match request.target.and_then(|target| target.target) {
        None => return Err(Failure::invalid("name a Cluster or a VPC")),
        Some(Target::Vpc(scope)) => {
            let scope = match scope.vpc_id.is_empty() && !terms.named_volumes.is_empty() {
                true => validate_without_vpc(scope)?,
                false => validate(scope)?,
            };
            let config = shared.accounts.own_config(&scope.region).await?;
            terms.network = Network::Delete;
            (scope.clone(), open(shared, &config, scope).await?)
        }
        Some(Target::Cluster(cluster)) => {
            let placement =
                Placement::find_even_if_gone(shared, &cluster, &request.gone_cluster_uid).await?;
            terms.network = if placement.provider.is_some() {
                Network::LeaveToProvider
            } else {
                Network::Keep
            };
            terms.provider = placement.progress();
            terms.spared = spared_kinds(&placement.provider_annotations)?;
            terms.hold = placement.hold(shared).await?;
            let cloud = placement.open(shared).await?;
            links.extend(placement.links);
            terms.noted_volumes = placement.volumes;
            identity = Some(placement.identity);
            provider_annotations = placement.provider_annotations;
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
        patience: stop.remaining() / 2,
        identity,
        provider_annotations,
        standstills: shared.standstills.clone(),
    })
}

/// Makes the AWS clients for the scope's VPC, and fills in the scope's account. Fails if the scope names another
/// account than the credentials lead to.
async fn open(
    shared: &Shared,
    config: &aws_config::SdkConfig,
    scope: Scope,
) -> Result<(Scope, Cloud), Failure> {
    let extent = Extent::Vpc {
        id: scope.vpc_id.clone(),
        names: vec![scope.cluster_name.clone(), scope.kubernetes_name.clone()],
    };
    let (account_id, cloud) = shared.accounts.open(config, &scope.region, extent).await?;
    if !scope.account_id.is_empty() && scope.account_id != account_id {
        let place = match scope.vpc_id.as_str() {
            "" => format!("not for {}", scope.account_id),
            vpc => format!("and {vpc} is in {}", scope.account_id),
        };
        let message = format!("the credentials are for account {account_id}, {place}");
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
