//! An audit for people: the leaks, and one line for each other cluster.

use offramp::infra_teardown::v1::{
    CloudResource, FindLeaksResponse, FoundCluster, Liveness, RegionAudit, RegionOutcome,
    ResourceClass,
};
use offramp::text::{capped_list, count};

use crate::page::Page;
use crate::teardown::render::{class, cleanups, short_id};

/// How many IDs are shown of each kind, among the resources that cost nothing and that a teardown would delete.
const IDS_SHOWN: usize = 2;
const HOW_TO_REMOVE: &str = "To remove them, in this order. offramp's commands only preview, until --yes; those of aws act at once:";

pub(super) fn region_outcome(audit: &RegionAudit) -> String {
    let outcome = match audit.outcome() {
        RegionOutcome::Read => "read",
        RegionOutcome::PartlyRead => "read in part",
        RegionOutcome::Disabled => "disabled for this account",
        RegionOutcome::Unread | RegionOutcome::Unspecified => "could not be read",
    };
    format!("{}: {outcome}", audit.region)
}

pub(super) fn report(page: &mut Page, answer: &FindLeaksResponse) {
    let (dead, others): (Vec<_>, Vec<_>) = answer
        .clusters
        .iter()
        .partition(|cluster| cluster.liveness() == Liveness::Dead);
    for cluster in &dead {
        page.gap();
        leak(page, cluster);
    }
    page.gap();
    for cluster in &others {
        let state = match cluster.liveness() {
            Liveness::Alive => "alive",
            _ => "unknown",
        };
        let reasons = cluster.reasons.join("; ");
        page.line(&format!("{}: {state}: {reasons}.", title(cluster)));
    }
    if answer.clusters.is_empty() {
        page.line("No matching cluster has tagged anything in the regions that were read.");
    }
    page.gap();
    gaps(page, answer);
    page.gap();
    let unknown = others
        .iter()
        .filter(|it| it.liveness() == Liveness::Unknown)
        .count();
    if unknown > 0 {
        page.line(&format!(
            "Check by hand: {} could not be shown to be dead or alive.",
            count(unknown, "cluster")
        ));
    }
    let resources = dead.iter().flat_map(|cluster| &cluster.resources);
    let paid = resources.clone().filter(|it| it.costs_money).count();
    page.line(&format!(
        "Account {}: {} left {}. AWS charges for {paid} of them ($). Nothing was changed.",
        answer.account_id,
        count(dead.len(), "dead cluster"),
        count(resources.count(), "resource"),
    ));
}

fn title(cluster: &FoundCluster) -> String {
    let scope = cluster.scope.clone().unwrap_or_default();
    let mut name = scope.cluster_name.clone();
    if scope.kubernetes_name != scope.cluster_name {
        name += &format!(" (EKS {})", scope.kubernetes_name);
    }
    let place = match (scope.vpc_id.as_str(), cluster.owns_vpc) {
        ("", _) => "outside any VPC".to_owned(),
        (vpc, true) => format!("in {vpc}"),
        (vpc, false) => format!("in the borrowed {vpc}"),
    };
    format!("{name} {place}, {}", scope.region)
}

fn leak(page: &mut Page, cluster: &FoundCluster) {
    let reasons = cluster.reasons.join("; ");
    page.line(&format!("{}: dead: {reasons}.", title(cluster)));
    let is_notable = |it: &&CloudResource| it.costs_money || it.class() != ResourceClass::Owned;
    let (notable, plain): (Vec<_>, Vec<_>) = cluster.resources.iter().partition(is_notable);
    for resource in notable {
        let lead = if resource.costs_money { "  $ " } else { "    " };
        let mut line = format!("{} {}", resource.kind, short_id(resource));
        if resource.class() != ResourceClass::Owned {
            line += &format!(" [{}] {}", class(resource), resource.evidence);
        }
        page.hanging(lead, &line);
    }
    for same_kind in plain.chunk_by(|a, b| a.kind == b.kind) {
        let ids: Vec<_> = same_kind.iter().map(|it| short_id(it)).collect();
        page.hanging(
            "    ",
            &format!("{} {}", same_kind[0].kind, capped_list(&ids, IDS_SHOWN)),
        );
    }
    if cluster.cleanups.iter().any(|it| !it.command.is_empty()) {
        page.hanging("  ", HOW_TO_REMOVE);
    }
    cleanups(page, &cluster.cleanups);
}

/// What the audit could not see.
fn gaps(page: &mut Page, answer: &FindLeaksResponse) {
    let regions = answer.regions.iter();
    for audit in regions.filter(|audit| audit.outcome() != RegionOutcome::Read) {
        page.line(&region_outcome(audit));
        for failure in &audit.failures {
            page.hanging("  ", &format!("{}. {}", failure.message, failure.remedy));
        }
    }
    match &answer.management_cluster_failure {
        Some(failure) => page.line(&format!(
            "The management cluster could not be asked, so no cluster is called dead: {}. \
             --without-management-cluster judges by AWS alone.",
            failure.message
        )),
        None if !answer.management_cluster_asked => {
            page.line(
                "No management cluster with Cluster API was asked. A Cluster that has no instance yet looks dead.",
            );
        }
        None => {}
    }
}
