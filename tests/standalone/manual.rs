//! The manual lists every name that offramp stores or shows.

use offramp::BlockerReason;
use offramp::scale_planner::v1::Cause;
use offramp_kinds::records::{
    EventReason, ForceMethod, Outcome, Reason, State, Step, SurgeOutcome, TeardownPhase,
};
use offramp_tests::tools;

#[track_caller]
fn assert_lists(page: &str, names: impl IntoIterator<Item = impl std::fmt::Display>) {
    let text = std::fs::read_to_string(tools::repository().join("docs").join(page)).unwrap();
    for name in names {
        assert!(text.contains(&format!("`{name}`")), "{page} lacks {name}");
    }
}

#[test]
fn the_runbook_has_an_entry_for_every_blocker_reason() {
    let reasons = (1..).map_while(|value| BlockerReason::try_from(value).ok());
    assert_lists("runbook.md", reasons.map(BlockerReason::label));
}

#[test]
fn the_page_on_check_lists_every_cause() {
    let causes = (1..).map_while(|value| Cause::try_from(value).ok());
    assert_lists("check.md", causes.map(|cause| format!("{cause:?}")));
}

#[test]
fn the_manual_lists_every_state_step_outcome_and_reason() {
    assert_lists("architecture.md", State::ALL);
    assert_lists("machines.md", Step::ALL);
    assert_lists("machines.md", Outcome::ALL);
    assert_lists("machines.md", Reason::ALL);
    assert_lists("machines.md", ForceMethod::ALL);
    assert_lists("machines.md", EventReason::ALL);
    assert_lists("surge.md", SurgeOutcome::ALL);
    assert_lists("teardown.md", TeardownPhase::ALL);
}
