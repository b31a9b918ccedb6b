//! The manual lists every name that offramp stores or shows.

use offramp_tests::tools;

#[test]
fn the_runbook_has_an_entry_for_every_blocker_reason() {
    let runbook = std::fs::read_to_string(tools::repository().join("docs/runbook.md")).unwrap();
    for reason in (1..).map_while(|value| offramp::BlockerReason::try_from(value).ok()) {
        assert!(
            runbook.contains(&format!("`{}`", reason.label())),
            "{reason:?}"
        );
    }
}
