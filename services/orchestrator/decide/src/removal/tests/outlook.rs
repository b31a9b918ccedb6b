//! When a removal's record stops saying that waiting can help.

use offramp_kinds::marks::pace::{DRAIN_WINDOW, MAX_CONCURRENT_DRAINS};

use super::*;

const HALF_AN_HOUR: i64 = 1800;

impl Case {
    fn outlook(&self) -> (&str, bool) {
        let top = &self.status().blockers[0];
        (&top.reason, top.waiting_can_help)
    }

    fn cluster_api_is_at(&mut self, stage: &str) {
        self.machine().status.conditions = vec![condition("Deleting", "True", stage)];
    }

    fn restarted(mut self) -> Self {
        self.stored = Some(self.status().clone());
        self.removal = Self::new().removal;
        self.observe();
        self
    }

    /// Its Cluster paces its drains, so that it never falls back.
    fn pace(&mut self, annotation: &str, value: &str) {
        self.cluster()
            .annotations_mut()
            .insert(annotation.into(), value.into());
    }
}

#[test]
fn a_wait_that_outlasts_its_time_needs_a_person_with_one_write_and_across_restarts() {
    let mut case = Case::new();
    case.pace(MAX_CONCURRENT_DRAINS, "1");
    case.annotate(&format!("{}/backup", capi::PRE_DRAIN_HOOKS));
    case.observe();
    case.wait(1000);
    case = case.restarted();
    case.saves.clear();
    case.wait(HALF_AN_HOUR - 1001);
    assert_eq!(case.outlook(), ("Hook", true));
    case.wait(1);
    assert_eq!(case.outlook(), ("Hook", false));
    case = case.restarted();
    case.wait(HALF_AN_HOUR);
    assert_eq!(case.outlook(), ("Hook", false));
    assert_eq!(case.saves, [HALF_AN_HOUR]);
}

#[test]
fn cluster_apis_time_runs_from_the_handover_and_again_from_each_stage() {
    let mut case = Case::draining();
    case.stream_for(2 * HALF_AN_HOUR, &held());
    assert_eq!(
        case.outlook(),
        ("BudgetSpent", true),
        "drain times its own blockers"
    );
    case.work_for(1, drained());
    case.apply_patch();
    case.cluster_api_is_at("WaitingForVolumeDetach");
    case.wait(HALF_AN_HOUR - 5);
    assert_eq!(case.outlook(), ("WaitingForClusterApi", true));
    case.wait(10);
    assert_eq!(case.outlook(), ("WaitingForClusterApi", false));

    case.cluster_api_is_at("WaitingForPreTerminateHook");
    case.machine()
        .status
        .deletion
        .wait_for_pre_terminate_hook_start_time = Some(at(case.now));
    case.wait(1);
    assert_eq!(case.outlook(), ("WaitingForClusterApi", true));
}

#[test]
fn a_drain_that_was_stuck_before_offramp_came_is_not_given_its_time_again() {
    let mut case = Case::new();
    case.now = HALF_AN_HOUR;
    case.machine().annotations_mut().clear();
    case.cluster_api_is_at("DrainingNode");
    case.observe();
    assert_eq!(case.outlook(), ("WaitingForClusterApi", false));
    assert!(matches!(case.call, Some(Call::Preview(_))));
    case.feed(Event::PreviewAnswered(Ok(PreviewDrainResponse {
        api_reached: true,
        blockers: held().blockers,
        ..Default::default()
    })));
    assert_eq!(case.outlook(), ("BudgetSpent", false));
    assert_eq!(case.status().node_checked_time, None);
    assert!(case.removal.unwrap().blocker_of_slot().is_some());
}

#[test]
fn a_closed_window_is_waited_out_but_a_shard_that_nobody_runs_is_not() {
    let mut case = Case::new();
    case.pace(DRAIN_WINDOW, "15:00-23:00");
    case.wait(HALF_AN_HOUR);
    assert_eq!(case.outlook(), ("WindowClosed", true));
    case.view.in_other_shard = true;
    // The window opens at 4,400.
    case.wait(4400);
    assert_eq!(case.outlook(), ("ServiceFailing", false));

    let mut case = Case::new();
    case.pace(DRAIN_WINDOW, "15:00-23:00");
    case.view.in_other_shard = true;
    case.wait(4400 + HALF_AN_HOUR - 1);
    assert_eq!(case.outlook(), ("Queued", true));
}
