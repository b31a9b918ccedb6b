//! A teardown's plan as a tree, or for Graphviz.

use std::collections::{BTreeMap, BTreeSet};

use offramp::infra_teardown::v1::{Cleanup, CloudResource, Plan, ResourceClass};
use offramp::text::{count, printable};
use termtree::Tree;

use crate::{blockers, page::Page};

pub(crate) fn class(resource: &CloudResource) -> String {
    format!("{:?}", resource.class()).to_lowercase()
}

pub(crate) fn short_id(resource: &CloudResource) -> &str {
    resource.id.rsplit(':').next().unwrap_or_default()
}

/// Shows under each resource the ones that must be deleted before it. A resource that holds up several is shown once.
pub(super) fn tree(page: &mut Page, plan: &Plan) {
    let by_id: BTreeMap<&str, &CloudResource> = plan
        .resources
        .iter()
        .map(|resource| (resource.id.as_str(), resource))
        .collect();
    let mut shown = BTreeSet::new();
    for resource in &plan.resources {
        if shown.insert(resource.id.as_str()) {
            for line in branch(resource, &by_id, &mut shown).to_string().lines() {
                let (lead, text) =
                    line.split_at(line.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(0));
                page.hanging(lead, text);
            }
        }
    }
    page.gap();
    summary(page, plan);
    if !plan.cleanups.is_empty() {
        page.line("To remove what would still cost money:");
        cleanups(page, &plan.cleanups);
    }
}

pub(crate) fn cleanups(page: &mut Page, cleanups: &[Cleanup]) {
    for cleanup in cleanups {
        page.hanging("  ", &cleanup.heading());
        if !cleanup.command.is_empty() {
            page.unwrapped(&format!("    {}", cleanup.command));
        }
    }
}

fn branch<'a>(
    resource: &'a CloudResource,
    by_id: &BTreeMap<&str, &'a CloudResource>,
    shown: &mut BTreeSet<&'a str>,
) -> Tree<String> {
    let holders: Vec<_> = resource
        .held_by
        .iter()
        .filter(|id| shown.insert(id.as_str()))
        .filter_map(|id| by_id.get(id.as_str()))
        .collect();
    let mut label = format!(
        "{} {} [{}] {}",
        resource.kind,
        short_id(resource),
        class(resource),
        resource.evidence
    );
    if !resource.lost_with_it.is_empty() {
        label += &format!(". Lost with it: {}", resource.lost_with_it.join("; "));
    }
    Tree::new(printable(&label)).with_leaves(
        holders
            .into_iter()
            .map(|holder| branch(holder, by_id, shown))
            .collect::<Vec<_>>(),
    )
}

pub(super) fn has_vpc(plan: &Plan) -> bool {
    plan.resources.iter().any(|resource| resource.kind == "Vpc")
}

/// The service answers without a VPC only if it was once seen in this region, or no other region has it.
pub(super) fn not_found(page: &mut Page, plan: &Plan) {
    let Some(scope) = plan.scope.as_ref().filter(|it| !it.vpc_id.is_empty()) else {
        return;
    };
    page.line(&format!(
        "{} was not found in account {}, region {}, and is in no other region, so it is gone.",
        scope.vpc_id, scope.account_id, scope.region
    ));
}

pub(super) fn number_of(plan: &Plan, class: ResourceClass) -> usize {
    let classes = plan.resources.iter().map(CloudResource::class);
    classes.filter(|it| *it == class).count()
}

fn summary(page: &mut Page, plan: &Plan) {
    let scope = plan.scope.clone().unwrap_or_default();
    let owned = number_of(plan, ResourceClass::Owned);
    let kept = number_of(plan, ResourceClass::Kept);
    let foreign = number_of(plan, ResourceClass::Foreign);
    page.line(&format!(
        "{} in account {}, {}: {}, {kept} kept, {foreign} foreign.{}",
        if scope.vpc_id.is_empty() {
            "The named volumes"
        } else {
            &scope.vpc_id
        },
        scope.account_id,
        scope.region,
        count(owned, "owned resource"),
        if plan.complete {
            ""
        } else {
            " The listing is incomplete."
        }
    ));
    blockers::render(page, &plan.blockers, plan.blocker_count as usize, None);
}

pub(super) fn graphviz(plan: &Plan) -> String {
    let quoted = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
    let mut lines = vec![
        "digraph teardown {".to_owned(),
        "  rankdir=LR; node [shape=box];".to_owned(),
    ];
    for resource in &plan.resources {
        let colour = match resource.class() {
            ResourceClass::Owned => "red",
            ResourceClass::Kept => "orange",
            ResourceClass::Foreign | ResourceClass::Unspecified => "gray",
        };
        let (id, label) = (
            quoted(&resource.id),
            [&resource.kind, short_id(resource), &class(resource)]
                .map(quoted)
                .join("\\n"),
        );
        lines.push(format!(
            r#"  "{id}" [label="{label}", color={colour}, tooltip="{}"];"#,
            quoted(&resource.evidence)
        ));
        lines.extend(
            resource
                .held_by
                .iter()
                .map(|holder| format!(r#"  "{}" -> "{id}";"#, quoted(holder))),
        );
    }
    lines.join("\n") + "\n}\n"
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn plan_as_tree_and_graph() {
        let plan: Plan = from_value(json!({
            "scope": {"accountId": "111111111111", "region": "eu-west-1", "vpcId": "vpc-1"}, "complete": true,
            "resources": [
                {"kind": "Vpc", "id": "vpc-1", "class": "RESOURCE_CLASS_OWNED", "evidence": "tag a=owned",
                 "heldBy": ["subnet-2", "sg-4"]},
                {"kind": "Subnet", "id": "subnet-2", "class": "RESOURCE_CLASS_OWNED", "evidence": "tag a=owned",
                 "heldBy": ["eni-3"]},
                {"kind": "SecurityGroup", "id": "sg-4", "class": "RESOURCE_CLASS_OWNED", "evidence": "tag a=owned",
                 "heldBy": ["eni-3"]},
                {"kind": "NetworkInterface", "id": "eni-3", "class": "RESOURCE_CLASS_FOREIGN",
                 "evidence": "described as \"x\u{1b}\""},
                {"kind": "Volume", "id": "vol-5", "class": "RESOURCE_CLASS_KEPT", "evidence": "it holds data (20 GiB)"},
            ],
        }))
        .unwrap();
        let mut page = Page::new(Some(80));
        tree(&mut page, &plan);
        insta::assert_snapshot!(page.into_text() + &graphviz(&plan));
    }
}
