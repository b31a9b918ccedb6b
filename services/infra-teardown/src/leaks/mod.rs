//! Auditing an account for what dead clusters have left. It only reads.
//!
//! Each region is listed once, whatever the number of its VPCs, and targets are read only for clusters that have no
//! instance that shows them to be alive. The rest is pure: `grouping` sorts the listing by cluster and VPC, `liveness`
//! weighs the signs of life, and the teardown's own planner says whose each resource is.

mod grouping;
mod liveness;
mod management;
mod orphans;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::future::join_all;
use offramp::infra_teardown::v1::{
    FindLeaksRequest, FindLeaksResponse, FoundCluster, Liveness, RegionAudit, RegionOutcome, Scope,
};
use offramp::{Failure, ObjectRef};
use offramp_runtime::Stop;

use self::management::Management;
use crate::aws::{Extent, configured_region};
use crate::inventory::{Inventory, Kind};
use crate::plan::cleanups;
use crate::target::validate_region;
use crate::{Shared, too_slow};

const MAX_REGIONS: usize = 64;
/// Where to ask for the list of regions if the user has none. Every account of the usual partition has it.
const FIRST_REGION: &str = "us-east-1";

/// All that was read in one region.
struct Region {
    account: String,
    name: String,
    inventory: Inventory,
    eks_clusters: Result<Vec<String>, Failure>,
}

impl Region {
    /// For each EKS cluster that has interfaces: the VPC that they are in.
    fn eks_vpcs(&self) -> HashMap<&str, &str> {
        let interfaces = self.inventory.of_kind(Kind::NetworkInterface);
        interfaces
            .filter_map(|it| Some((it.eks_cluster_using_it()?, it.vpc.as_str())))
            .collect()
    }
}

pub(crate) async fn find(
    shared: &Shared,
    request: FindLeaksRequest,
    stop: Stop,
    on_region: impl Fn(&RegionAudit),
) -> Result<FindLeaksResponse, Failure> {
    let choosing = stop.before(choose_regions(shared, &request));
    let chosen = choosing.await.ok_or_else(too_slow)??;
    // Regions are read at the same time, each until the call's deadline, so one that does not answer costs the others
    // nothing.
    let reading = join_all(chosen.iter().map(async |(name, is_enabled)| {
        let read = match is_enabled {
            true => {
                let read = stop.before(read_region(shared, name, &stop)).await;
                Some(read.unwrap_or_else(|| Err(too_slow())))
            }
            false => None,
        };
        let audit = audit(name, read.as_ref());
        on_region(&audit);
        (audit, read)
    }));
    let asking = async {
        match shared.management.as_ref() {
            Some(workloads) if !request.without_management_cluster => {
                let listing = Management::read(workloads.management(), &shared.settings.namespaces);
                let asked = stop.before(listing).await;
                asked.unwrap_or_else(|| Management::Failed(offramp_clusters::api_timed_out()))
            }
            _ => Management::NotAsked,
        }
    };
    let (regions, management) = tokio::join!(reading, asking);

    let (audits, reads): (Vec<_>, Vec<_>) = regions.into_iter().unzip();
    let reads: Vec<_> = reads.into_iter().flatten().collect();
    let readable: Vec<&Region> = reads.iter().flatten().collect();
    // With nothing read, the likely cause is the credentials, and there is nothing to report.
    if let (None, Some(Err(failure))) = (readable.first(), reads.first()) {
        return Err(failure_in(&audits, failure));
    }
    let wanted = request.cluster_name.trim();
    let mut clusters = Vec::new();
    for region in &readable {
        clusters.extend(clusters_in(region, &management));
    }
    clusters.retain(|cluster| {
        let is_named = |it: &Scope| it.cluster_name == wanted || it.kubernetes_name == wanted;
        wanted.is_empty() || cluster.scope.as_ref().is_some_and(is_named)
    });
    let account = readable.first().map(|region| region.account.clone());
    Ok(FindLeaksResponse {
        account_id: account.unwrap_or_default(),
        regions: audits,
        clusters,
        management_cluster_asked: matches!(management, Management::Knows(_)),
        management_cluster_failure: match management {
            Management::Failed(failure) => {
                Some(failure.to_blocker(ObjectRef::named("Listing", "Cluster")))
            }
            Management::Knows(_) | Management::NotAsked => None,
        },
    })
}

fn failure_in(audits: &[RegionAudit], failure: &Failure) -> Failure {
    let unread = audits
        .iter()
        .filter(|audit| audit.outcome() == RegionOutcome::Unread);
    let names: Vec<_> = unread.map(|audit| &audit.region).collect();
    let names = offramp::text::capped_list(&names, 5);
    Failure::new(failure.reason, format!("cannot read {names}: {failure}"))
        .with_remedy(&failure.remedy)
}

/// Each region to report on, and whether the account may use it.
async fn choose_regions(
    shared: &Shared,
    request: &FindLeaksRequest,
) -> Result<BTreeMap<String, bool>, Failure> {
    if request.regions.len() > MAX_REGIONS {
        return Err(Failure::invalid(format!(
            "at most {MAX_REGIONS} regions can be named"
        )));
    }
    let mut named = request.regions.clone();
    if named.is_empty() {
        named.extend(configured_region().await);
    }
    let named: Vec<String> = named
        .iter()
        .map(|region| validate_region(region))
        .collect::<Result<_, _>>()?;
    if request.all_regions {
        let first = named.first().map_or(FIRST_REGION, String::as_str);
        let config = shared.accounts.own_config(first).await?;
        let (_, cloud) = shared.accounts.open(&config, first, Extent::Region).await?;
        return Ok(cloud.regions().await?);
    }
    if named.is_empty() {
        return Err(Failure::invalid(
            "the AWS configuration has no region: name one, or ask for all regions",
        ));
    }
    Ok(named.into_iter().map(|region| (region, true)).collect())
}

async fn read_region(shared: &Shared, name: &str, stop: &Stop) -> Result<Region, Failure> {
    let config = shared.accounts.own_config(name).await?;
    let (account, cloud) = shared.accounts.open(&config, name, Extent::Region).await?;
    let no_ids = BTreeSet::new();
    let (mut inventory, eks_clusters) =
        tokio::join!(cloud.inventory(&no_ids), cloud.eks_clusters());
    // Without its VPCs, nothing in a region can be placed. A policy that denies the whole region also ends here.
    if let Some(failure) = inventory.unlisted.get(&Kind::Vpc) {
        return Err(failure.clone());
    }
    let is_wanted =
        liveness::may_be_leaked(&inventory, eks_clusters.as_deref().unwrap_or_default());
    let patience = stop.remaining() / 2;
    cloud.add_targets(&mut inventory, is_wanted, patience).await;
    Ok(Region {
        account,
        name: name.to_owned(),
        inventory,
        eks_clusters: eks_clusters.map_err(Failure::from),
    })
}

/// `read` is None for a region that is disabled.
fn audit(name: &str, read: Option<&Result<Region, Failure>>) -> RegionAudit {
    let mut failures = Vec::new();
    let outcome = match read {
        None => RegionOutcome::Disabled,
        Some(Err(failure)) => {
            failures.push(failure.to_blocker(ObjectRef::named("Region", name)));
            RegionOutcome::Unread
        }
        Some(Ok(region)) => {
            let unlisted = region.inventory.unlisted.iter();
            let unlisted = unlisted.map(|(kind, failure)| (kind.name(), failure));
            let eks = region.eks_clusters.as_ref().err();
            for (kind, failure) in unlisted.chain(eks.map(|failure| ("EksCluster", failure))) {
                failures.push(failure.to_blocker(ObjectRef::named("Listing", kind)));
            }
            match failures.is_empty() {
                true => RegionOutcome::Read,
                false => RegionOutcome::PartlyRead,
            }
        }
    };
    RegionAudit {
        region: name.to_owned(),
        outcome: outcome.into(),
        failures,
    }
}

fn clusters_in(region: &Region, management: &Management) -> Vec<FoundCluster> {
    let groups = grouping::group(region, management);
    let judged = liveness::judge_all(&groups, region, management);
    let found = groups
        .iter()
        .zip(judged)
        .map(|(group, (liveness, reasons))| {
            let is_dead = liveness == Liveness::Dead;
            let command = cleanups::teardown_command(&group.scope).filter(|_| is_dead);
            let resources = group.plan.own_nodes().map(|node| group.plan.describe(node));
            FoundCluster {
                scope: Some(group.scope.clone()),
                owns_vpc: group.owns_vpc,
                liveness: liveness.into(),
                reasons,
                resources: resources.collect(),
                teardown_command: command.unwrap_or_default(),
                cleanups: cleanups::find(&group.plan, &group.inventory, |_| is_dead),
            }
        });
    found.collect()
}
