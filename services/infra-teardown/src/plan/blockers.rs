//! Everything that a plan has to say about why it does not finish.

use offramp::infra_teardown::v1::Scope;
use offramp::{Blocker, BlockerReason, ObjectRef};

use super::holds::Holds;
use super::{GraphNode, Judge, chains};
use crate::inventory::{EksObstacle, GroupRule, Inventory, Kind};

/// Collects the blockers: dependency chains, security group rules, awaited targets, failed listings, EKS's
/// obstacles, and holds.
pub(super) fn find(
    nodes: &[GraphNode],
    inventory: &Inventory,
    judge: &Judge,
    holds: &Holds,
) -> Vec<Blocker> {
    let scope = &judge.terms.scope;
    // Instances and the EKS cluster are kept until the provider has deleted them, and so is whatever it undoes along
    // with them, such as the security groups that it gave a user's interface.
    let may_yet_be_cleared = |node: &GraphNode| holds.waits_for_provider && node.verdict.is_kept();
    let mut blockers = chains::blockers(nodes, may_yet_be_cleared);
    blockers.extend(rules_in_the_way(nodes, &scope.region));
    let to_delete = nodes.iter().filter(|it| it.verdict.is_deleted_by_offramp());
    blockers.extend(to_delete.filter_map(|node| judge.awaited_target_blocker(&node.resource)));
    for (kind, failure) in &inventory.unlisted {
        blockers.push(failure.to_blocker(ObjectRef::named("Listing", kind.name())));
    }

    let mut everything = holds.everything.clone();
    match (&inventory.eks_obstacles, &mut everything) {
        (Some(Ok(obstacles)), _) => {
            blockers.extend(obstacles.iter().map(|it| eks_refuses(it, scope)));
        }
        // A deletion needs no right in EKS to finish, so the lack of one is only mentioned.
        (Some(Err(failure)), Some(hold)) if holds.waits_for_provider => {
            hold.message = format!(
                "{}, and its node groups cannot be read: {failure}",
                hold.message
            );
        }
        _ => {}
    }

    let has_owned = nodes.iter().any(|node| node.verdict.is_owned());
    let has_network_to_delete = nodes
        .iter()
        .any(|node| node.verdict.is_deleted_by_offramp() && node.resource.kind.is_network());
    // A blocker that names a foreign resource explains more than the hold on the network does, so the hold is then left
    // out.
    let is_explained = blockers
        .iter()
        .any(|blocker| blocker.reason() == BlockerReason::ForeignResource);
    if everything.is_some() && (has_owned || holds.waits_for_provider) {
        blockers.extend(everything);
    } else if has_network_to_delete && !is_explained {
        blockers.extend(holds.network.clone());
    }
    blockers
}

/// A group cannot be deleted while a rule names it. The group that has the rule need not go: only the rule must.
fn rules_in_the_way(nodes: &[GraphNode], region: &str) -> Vec<Blocker> {
    let mut blockers = Vec::new();
    let owned_groups = nodes.iter().filter(|node| {
        node.resource.kind == Kind::SecurityGroup
            && node.verdict.is_owned()
            && !node.resource.is_default
    });
    for group in owned_groups {
        for referrer in group.held_by.iter().map(|at| &nodes[*at]) {
            let rules = referrer.resource.rules.iter().filter(|rule| {
                rule.group == group.resource.id
                    && !Judge::may_revoke(&referrer.verdict, rule, &group.verdict)
            });
            blockers.extend(rules.map(|rule| rule_in_the_way(rule, referrer, group, region)));
        }
    }
    blockers
}

fn rule_in_the_way(
    rule: &GroupRule,
    referrer: &GraphNode,
    group: &GraphNode,
    region: &str,
) -> Blocker {
    let direction = if rule.is_egress { "egress" } else { "ingress" };
    let protocol = rule.protocol.as_deref().unwrap_or("-1");
    let (traffic, ports) = match rule.ports {
        (Some(from), Some(to)) if from == to => (
            format!("{protocol} {from}"),
            format!("FromPort={from},ToPort={to},"),
        ),
        (Some(from), Some(to)) => (
            format!("{protocol} {from}-{to}"),
            format!("FromPort={from},ToPort={to},"),
        ),
        _ if protocol == "-1" => ("all traffic".to_owned(), String::new()),
        _ => (format!("protocol {protocol}"), String::new()),
    };
    let (reason, class) = match referrer.verdict.is_kept() {
        true => (BlockerReason::KeptResource, "kept"),
        false => (BlockerReason::ForeignResource, "foreign"),
    };
    let referrer = &referrer.resource;
    let permission = format!(
        "IpProtocol={protocol},{ports}UserIdGroupPairs=[{{GroupId={}}}]",
        rule.group
    );
    let message = format!(
        "{} ← the {direction} rule for {traffic} in {} ({class}, named {:?}): revoke that rule",
        rule.group, referrer.id, referrer.label
    );
    Blocker::lasting(reason, group.resource.reference(), message)
        .with_causes([referrer.reference()])
        .with_remedy(format!(
            "Run `aws ec2 revoke-security-group-{direction} --region {region} --group-id {} --ip-permissions {}`",
            referrer.id,
            offramp_kinds::kubectl::quote(&permission)
        ))
}

fn eks_refuses(obstacle: &EksObstacle, scope: &Scope) -> Blocker {
    let cluster = &scope.kubernetes_name;
    let (kind, noun, in_command, name) = match obstacle {
        EksObstacle::DeletionProtection => {
            let message = format!("EKS refuses to delete {cluster}, which has deletion protection");
            let remedy = format!(
                "If it is to go, run `aws eks update-cluster-config --region {} --name {} --no-deletion-protection`",
                scope.region,
                offramp_kinds::kubectl::quote(cluster)
            );
            let cluster = ObjectRef::named("EksCluster", cluster);
            return Blocker::lasting(BlockerReason::KeptResource, cluster, message)
                .with_remedy(remedy);
        }
        EksObstacle::NodeGroup(name) => ("NodeGroup", "node group", "nodegroup", name),
        EksObstacle::FargateProfile(name) => {
            ("FargateProfile", "Fargate profile", "fargate-profile", name)
        }
    };
    Blocker::lasting(
        BlockerReason::ForeignResource,
        ObjectRef::named("EksCluster", cluster),
        format!("EKS refuses to delete {cluster} while it has the {noun} {name}, which nobody is deleting"),
    )
    .with_causes([ObjectRef::named(kind, name)])
    .with_remedy(format!(
        "If nothing on it is needed, run `aws eks delete-{in_command} --region {} --cluster-name {} --{in_command}-name {}`",
        scope.region,
        offramp_kinds::kubectl::quote(cluster),
        offramp_kinds::kubectl::quote(name)
    ))
}
