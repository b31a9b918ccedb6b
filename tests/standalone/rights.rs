//! The chart's rights to kinds that no lab has.

use offramp_disruption::withdrawal::POLICY_KINDS;
use offramp_tests::api::{documents, items};
use offramp_tests::tools;
use serde_json::json;

#[test]
fn the_chart_lets_a_drain_and_a_check_list_every_kind_of_policy_that_they_read() {
    let text =
        std::fs::read_to_string(tools::repository().join("deploy/chart/rights.yaml")).unwrap();
    let rights = documents(&text).remove(0);
    for program in ["drain", "scale-planner"] {
        for (group, kinds) in POLICY_KINDS {
            for kind in kinds {
                let wanted = [("apiGroups", group), ("resources", kind), ("verbs", "list")];
                let mut rules = items(&rights[program]["managementCluster"]).iter();
                let is_granted = rules.any(|rule| {
                    wanted
                        .iter()
                        .all(|(field, value)| items(&rule[field]).contains(&json!(value)))
                });
                assert!(is_granted, "{program} may not list {kind}.{group}");
            }
        }
    }
}
