//! Tables for the cases that the simulation's model leaves out, and for exact limits.

use std::sync::Arc;
use std::time::Duration;

use offramp::drain::v1::{
    Checkpoint, DrainHealth, DrainRequest, DrainResponse, DrainStage, HoldStage,
    PreviewDrainResponse,
};
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_kinds::capi;
use offramp_kinds::marks::{Annotations, Pin};
use offramp_kinds::records::{Outcome, Step};
use serde_json::{Value, from_value, json};

use super::*;
use crate::Lookup;
use crate::node_drain::{Answer, DrainCall};

mod ahead;
mod losses;
mod outlook;
mod restrictions;
mod targets;

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + seconds).unwrap()
}

fn provider(metadata: Value) -> Lookup {
    Lookup::Present(Arc::new(from_value(json!({"metadata": metadata})).unwrap()))
}

fn condition(type_: &str, status: &str, reason: &str) -> capi::Condition {
    from_value(json!({"type": type_, "status": status, "reason": reason})).unwrap()
}

fn waiting(stage: DrainStage, blocker: BlockerReason) -> DrainResponse {
    DrainResponse {
        stage: stage.into(),
        health: DrainHealth::Working.into(),
        api_reached: true,
        node_ready: true,
        blockers: vec![Blocker::passing(blocker, ObjectRef::named("Node", "n"), "")],
        ..DrainResponse::default()
    }
}

/// Drain's message while a budget holds a pod.
fn held() -> DrainResponse {
    waiting(DrainStage::Evicting, BlockerReason::BudgetSpent)
}

/// The same, from a drain that began at 0 and has worked on pods for that many seconds.
fn held_for(seconds: u64) -> DrainResponse {
    let checkpoint = Checkpoint {
        start_time: Some(offramp_kinds::time::to_proto(at(0))),
        evicting_time: Some(Duration::from_secs(seconds).into()),
        ..Checkpoint::default()
    };
    DrainResponse {
        checkpoint: Some(checkpoint),
        ..held()
    }
}

fn failing() -> DrainResponse {
    DrainResponse {
        health: DrainHealth::Failing.into(),
        ..waiting(DrainStage::Evicting, BlockerReason::ServiceFailing)
    }
}

fn drained() -> DrainResponse {
    DrainResponse {
        blockers: Vec::new(),
        ..waiting(DrainStage::Drained, BlockerReason::Unspecified)
    }
}

/// The patch that adds these exclusions and takes the hook off.
fn unhook(exclusions: &[&'static str]) -> Annotations {
    let exclusions = exclusions.iter().map(|key| (*key, Some("uid".into())));
    exclusions.chain([(marks::HOOK, None)]).collect()
}

/// A deleting worker with offramp's hook, in a healthy managed Cluster. Its record, its condition and its
/// hold on the Node are written at once. Patches and other calls are left for the test to look at.
struct Case {
    removal: Option<Removal>,
    view: View,
    stored: Option<RemovalStatus>,
    are_saves_refused: bool,
    now: i64,
    call: Option<Call>,
    patch: Option<(Annotations, Pin)>,
    /// The stage of its hold on the Node.
    hold: HoldStage,
    /// When the condition was written, and whether it was set.
    conditions: Vec<(i64, bool)>,
    /// When the record was written.
    saves: Vec<i64>,
    has_stopped: bool,
}

impl Case {
    fn new() -> Self {
        let machine = json!({
            "metadata": {"deletionTimestamp": at(0), "annotations": {marks::HOOK: ""}},
            "spec": {"providerID": "lab://1"}, "status": {"nodeRef": {"name": "n"}},
        });
        let view = View {
            cluster: Some(Arc::new(
                from_value(json!({"metadata": {"labels": {marks::MODE: "manage"}}})).unwrap(),
            )),
            machine: Some(Arc::new(from_value(machine).unwrap())),
            has_live_control_plane_machine: true,
            control_plane: provider(json!({})),
            infrastructure: provider(json!({})),
            ..View::default()
        };
        let spec = MachineRemovalSpec {
            mode: Mode::Manage,
            machine_uid: "uid".into(),
            ..Default::default()
        };
        let settings = Settings {
            fallback_after: Some(Duration::from_secs(120)),
            unreachable_cluster_timeout: Some(Duration::from_secs(300)),
        };
        Self {
            removal: Some(Removal::new(spec, settings, None, 0.0)),
            view,
            stored: None,
            are_saves_refused: false,
            now: 0,
            call: None,
            patch: None,
            hold: HoldStage::Unspecified,
            conditions: Vec::new(),
            saves: Vec::new(),
            has_stopped: false,
        }
    }

    fn draining() -> Self {
        let mut case = Self::new();
        case.observe();
        let preview = PreviewDrainResponse {
            node: "n".into(),
            api_reached: true,
            node_ready: true,
            ..Default::default()
        };
        case.feed(Event::PreviewAnswered(Ok(preview)));
        case
    }

    fn machine(&mut self) -> &mut Machine {
        &mut Arc::make_mut(self.view.machine.as_mut().unwrap()).object
    }

    fn cluster(&mut self) -> &mut Cluster {
        &mut Arc::make_mut(self.view.cluster.as_mut().unwrap()).object
    }

    fn annotate(&mut self, key: &str) {
        self.machine()
            .annotations_mut()
            .insert(key.into(), String::new());
    }

    fn status(&self) -> &RemovalStatus {
        self.removal.as_ref().unwrap().status()
    }

    fn ending(&self, step: Step) -> (Option<Outcome>, &str) {
        self.status()
            .find(step)
            .map_or((None, ""), |step| (step.outcome, &step.reason))
    }

    fn changes(&self) -> Option<Annotations> {
        self.patch.clone().map(|(changes, _)| changes)
    }

    fn drain_request(&self) -> &DrainRequest {
        match &self.call {
            Some(Call::Drain(DrainCall::Stream { request, .. })) => request,
            other => panic!("{other:?}"),
        }
    }

    fn feed(&mut self, event: Event) {
        let (removal, actions) = step(self.removal.take().unwrap(), event, at(self.now));
        let spec = removal.spec().clone();
        self.removal = Some(removal);
        let mut answers = Vec::new();
        for action in actions {
            match action {
                Action::OpenRecord => {
                    let opened = OpenedRecord {
                        spec: spec.clone(),
                        newer_status: self.stored.clone(),
                    };
                    answers.push(Event::RecordOpened(Ok(Box::new(opened))));
                }
                Action::SaveRecord(_) if self.are_saves_refused => {
                    answers.push(Event::RecordSaved(Err("refused".into())))
                }
                Action::SaveRecord(_) => {
                    self.saves.push(self.now);
                    answers.push(Event::RecordSaved(Ok(())));
                }
                Action::WriteCondition(condition) => {
                    self.conditions.push((self.now, condition.is_some()));
                    answers.push(Event::ConditionWritten(Ok(())));
                }
                Action::PatchMachine(changes, pin) => self.patch = Some((changes, pin)),
                Action::Call(Call::MarkNode(request)) => {
                    self.hold = request.hold.unwrap().stage();
                    answers.push(Event::NodeMarked(Ok(())));
                }
                Action::Call(Call::ListNodes(_)) => {
                    answers.push(Event::NodesListed(Ok(Default::default())))
                }
                Action::Call(call) => self.call = Some(call),
                Action::CancelCall => self.call = None,
                Action::Stop => self.has_stopped = true,
                Action::Report | Action::WakeIn(_) => {}
            }
        }
        answers.into_iter().for_each(|answer| self.feed(answer));
    }

    fn observe(&mut self) {
        self.feed(Event::Observed(self.view.clone()));
    }

    fn wait(&mut self, seconds: i64) {
        for _ in 0..seconds {
            self.now += 1;
            self.observe();
        }
    }

    /// For that long, each second, any call under way gets this answer.
    fn answer_for(&mut self, seconds: i64, answer: Result<DrainResponse, Failure>) {
        for _ in 0..seconds {
            self.wait(1);
            match self.call.take() {
                Some(Call::Drain(DrainCall::Stream { .. })) => self.end_drain(answer.clone()),
                Some(_) => {
                    let preview = answer.clone().map(|it| PreviewDrainResponse {
                        api_reached: it.api_reached,
                        ..Default::default()
                    });
                    self.feed(Event::PreviewAnswered(preview));
                }
                None => {}
            }
        }
    }

    /// A stream of one message.
    fn end_drain(&mut self, answer: Result<DrainResponse, Failure>) {
        let result = answer
            .map(|answer| self.feed(Event::DrainAnswered(Answer::Progress(Box::new(answer)))));
        // A call that is there now was started in the place of the one that answered.
        if self.call.is_none() {
            self.feed(Event::DrainAnswered(Answer::Ended(result)));
        }
    }

    /// For that long, the stream under way sends this message each second.
    fn stream_for(&mut self, seconds: i64, message: &DrainResponse) {
        for _ in 0..seconds {
            self.wait(1);
            self.feed(Event::DrainAnswered(Answer::Progress(Box::new(
                message.clone(),
            ))));
        }
    }

    /// The next call takes that long, and gets this answer.
    fn work_for(&mut self, seconds: i64, answer: DrainResponse) {
        if self.call.is_none() {
            self.wait(1);
        }
        self.wait(seconds - 1);
        self.answer_for(1, Ok(answer));
    }

    fn apply_patch(&mut self) {
        for (key, value) in self.patch.take().unwrap().0 {
            match value {
                Some(value) => self.machine().annotations_mut().insert(key.into(), value),
                None => self.machine().annotations_mut().remove(key),
            };
        }
        self.observe();
        self.feed(Event::MachinePatched(Ok(())));
    }
}

#[test]
fn where_cluster_api_would_not_drain_the_hook_just_comes_off() {
    let deleting = || provider(json!({"deletionTimestamp": at(0)}));
    type Arrange<'a> = &'a dyn Fn(&mut Case);
    let cases: [(&str, Arrange); 9] = [
        ("ClusterDeleting", &|case| {
            case.cluster().metadata.deletion_timestamp = from_value(json!(at(0))).unwrap()
        }),
        ("ControlPlaneDeleting", &|case| {
            case.view.control_plane = deleting()
        }),
        ("NoControlPlane", &|case| {
            case.view.has_live_control_plane_machine = false
        }),
        ("Excluded", &|case| case.annotate(capi::EXCLUDE_DRAIN)),
        ("InfrastructureGone", &|case| {
            case.view.infrastructure = deleting()
        }),
        ("InfrastructureGone", &|case| {
            case.view.infrastructure = Lookup::Missing
        }),
        ("ClusterApiMovedOn", &|case| {
            case.machine()
                .status
                .deletion
                .wait_for_pre_terminate_hook_start_time = Some(at(0))
        }),
        ("DrainTimeout", &|case| {
            case.machine().status.deletion.node_drain_start_time = Some(at(-1));
            case.machine().spec.deletion.node_drain_timeout_seconds = 1;
        }),
        ("EtcdMemberRemoved", &|case| {
            case.cluster()
                .annotations_mut()
                .insert(marks::CONTROL_PLANE.into(), "true".into());
            case.machine()
                .labels_mut()
                .insert(capi::CONTROL_PLANE_LABEL.into(), String::new());
            let owner = json!([{"apiVersion": "v1", "kind": "KubeadmControlPlane", "name": "cp", "uid": "1"}]);
            case.machine().metadata.owner_references = from_value(owner).unwrap();
        }),
    ];
    for (reason, arrange) in cases {
        for mut case in [Case::new(), Case::draining()] {
            arrange(&mut case);
            case.observe();
            assert_eq!(case.patch, Some((unhook(&[]), Pin::Uid)), "{reason}");
            assert_eq!(case.ending(Step::Drain), (Some(Outcome::Skipped), reason));
            assert_eq!(case.call, None);
        }
    }

    let mut case = Case::new();
    case.machine().status.node_ref = None;
    case.machine().spec.provider_id.clear();
    case.observe();
    assert_eq!(case.changes(), Some(unhook(&[])));
    assert_eq!(case.ending(Step::Drain), (Some(Outcome::Skipped), "NoNode"));
}

#[test]
fn an_unreachable_cluster_is_skipped_only_when_cluster_api_agrees() {
    let both = Some(unhook(&[capi::EXCLUDE_DRAIN, capi::EXCLUDE_VOLUME_WAIT]));
    let volumes = || {
        Some(waiting(
            DrainStage::WaitingForVolumes,
            BlockerReason::VolumeAttached,
        ))
    };
    // Drain's last answer (None: it never began), the probe, the Machine's two timeouts, the length of the cut.
    let cases = [
        (None, "False", 0, 310, both.clone()),
        (None, "False", 0, 299, None),
        (volumes(), "False", 0, 310, both.clone()),
        (Some(held()), "False", 0, 2000, None),
        (Some(held()), "False", 30, 50, None),
        (Some(held()), "False", 30, 70, both),
        (None, "True", 30, 110, None),
        (None, "True", 30, 130, Some(unhook(&[]))),
        (Some(held()), "True", 0, 130, Some(unhook(&[]))),
    ];
    for (index, (progress, probe, timeouts, cut, expected)) in cases.into_iter().enumerate() {
        let mut case = if progress.is_some() {
            Case::draining()
        } else {
            Case::new()
        };
        if let Some(progress) = progress {
            case.work_for(1, progress);
        }
        case.cluster().status.conditions = vec![condition("RemoteConnectionProbe", probe, "")];
        case.machine().spec.deletion.node_drain_timeout_seconds = timeouts;
        case.machine()
            .spec
            .deletion
            .node_volume_detach_timeout_seconds = timeouts;
        case.answer_for(cut, Ok(DrainResponse::default()));
        assert_eq!(case.changes(), expected, "case {index}");
        if expected.is_some_and(|changes| changes.len() > 1) {
            assert_eq!(case.patch.unwrap().1, Pin::Version);
        }
    }
}

#[test]
fn any_answer_that_is_no_evidence_ends_in_a_fall_back_that_excludes_nothing() {
    let answers = [
        Err(Failure::new(ErrorReason::Unspecified, "connection refused")),
        Err(Failure::new(ErrorReason::KubeconfigMissing, "no Secret")),
        Ok(DrainResponse {
            blockers: Vec::new(),
            ..held()
        }),
        Ok(failing()),
        Ok(DrainResponse {
            health: DrainHealth::Unspecified.into(),
            ..held()
        }),
        Ok(waiting(DrainStage::Unspecified, BlockerReason::BudgetSpent)),
    ];
    for answer in answers {
        let mut case = Case::draining();
        case.machine().spec.deletion.node_drain_timeout_seconds = 60;
        case.answer_for(119, answer.clone());
        assert_eq!(case.changes(), None, "{answer:?}");
        case.answer_for(2, answer);
        assert_eq!(
            case.ending(Step::Drain),
            (Some(Outcome::FellBack), "DrainFailing")
        );
        assert_eq!(case.changes(), Some(unhook(&[])));

        case.apply_patch();
        case.machine().status.conditions = vec![condition(
            "Deleting",
            "True",
            "WaitingForInfrastructureDeletion",
        )];
        case.wait(1);
        assert_eq!(case.changes(), None);
    }
}

#[test]
fn a_mismatch_holds_the_machine_even_once_drain_is_down() {
    let mut case = Case::new();
    case.answer_for(5, Err(Failure::new(ErrorReason::TargetMismatch, "")));
    case.answer_for(500, Err(Failure::new(ErrorReason::Unspecified, "")));
    assert_eq!(case.changes(), None);
}

#[test]
fn another_hook_goes_first_but_not_for_ever() {
    let mut case = Case::new();
    case.annotate(&format!("{}/backup", capi::PRE_DRAIN_HOOKS));
    case.observe();
    case.wait(119);
    assert_eq!((case.changes(), &case.call), (None, &None));
    case.wait(1);
    assert_eq!(case.changes(), Some(unhook(&[])));
    assert_eq!(
        case.ending(Step::Drain),
        (Some(Outcome::FellBack), "HookOutstayed")
    );
}

#[test]
fn only_cluster_apis_word_proves_that_the_instance_is_gone() {
    // Whether Cluster API reported the infrastructure gone, the infrastructure's object, and `instance_gone` in the
    // request to node-deletion, if there is one.
    let cases = [
        (true, provider(json!({})), Some(true)),
        (false, Lookup::Missing, Some(false)),
        (false, provider(json!({})), None),
        (false, Lookup::Unknown, None),
    ];
    for (reported, infrastructure, expected) in cases {
        let mut case = Case::draining();
        case.work_for(1, drained());
        case.apply_patch();
        case.view.machine = None;
        case.view.infrastructure_reported_gone = reported;
        case.view.infrastructure = infrastructure;
        case.observe();
        let told = match &case.call {
            Some(Call::DeleteNode { request, .. }) => Some(request.instance_gone),
            _ => None,
        };
        assert_eq!(told, expected);
    }
}

#[test]
fn a_pause_stops_everything_and_a_move_ends_the_removal() {
    let mut case = Case::draining();
    case.cluster().spec.paused = true;
    case.wait(500);
    assert_eq!(
        (case.changes(), &case.call, case.has_stopped),
        (None, &None, false)
    );
    case.view.machine_moved = true;
    case.observe();
    case.apply_patch();
    assert!(case.has_stopped);
    assert_eq!(case.ending(Step::Drain), (Some(Outcome::Skipped), "Moved"));
}

#[test]
fn a_pause_uses_up_no_time_and_the_drain_keeps_its_true_start() {
    let mut case = Case::draining();
    case.work_for(10, held_for(10));
    case.cluster().spec.paused = true;
    case.wait(100);
    case.cluster().spec.paused = false;
    case.observe();
    assert_eq!(case.drain_request().checkpoint, held_for(10).checkpoint);
    assert_eq!(case.status().drain.as_ref().unwrap().start_time.0, at(0));
    assert_eq!(case.status().clocks.drain_seconds, 10);
}

#[test]
fn a_stored_drain_carries_on_with_the_time_that_it_had_used() {
    let stored = json!({
        "state": "Draining", "drain": {"startTime": at(-9000)},
        "clocks": {"drainSeconds": 40, "volumeWaitSeconds": 3},
    });
    let mut case = Case::new();
    case.stored = Some(from_value(stored).unwrap());
    case.observe();
    let sent = case.drain_request().checkpoint.clone().unwrap();
    assert_eq!(sent.start_time.unwrap().seconds, at(-9000).as_second());
    let used = [sent.evicting_time, sent.volume_wait_time];
    assert_eq!(used.map(|it| it.unwrap().seconds), [40, 3]);
}

#[test]
fn a_handover_that_an_earlier_release_stored_keeps_its_slot_while_cluster_api_drains() {
    for (outcome, reason, standing) in [
        ("FellBack", "DrainFailing", Standing::HasSlot),
        ("Skipped", "NotHeld", Standing::HasSlot),
        ("Skipped", "Excluded", Standing::Aside),
    ] {
        let step =
            json!({"name": "Drain", "startTime": at(-9), "outcome": outcome, "reason": reason});
        let stored = json!({"state": "InstanceDeletion", "steps": [step], "handover": {}});
        let mut case = Case::new();
        case.machine().annotations_mut().clear();
        case.stored = Some(from_value(stored).unwrap());
        case.observe();
        assert_eq!(case.removal.unwrap().standing(), standing, "{reason}");
    }
}

#[test]
fn the_wait_for_load_balancers_uses_up_no_volume_timeout() {
    let mut case = Case::draining();
    case.machine()
        .spec
        .deletion
        .node_volume_detach_timeout_seconds = 60;
    case.cluster()
        .annotations_mut()
        .insert(marks::LOAD_BALANCER_WAIT.into(), "5m".into());
    for _ in 0..15 {
        case.work_for(
            20,
            waiting(
                DrainStage::WaitingForLoadBalancers,
                BlockerReason::LoadBalancerWait,
            ),
        );
    }
    case.work_for(1, drained());
    for step in [Step::VolumeWait, Step::LoadBalancerWait] {
        assert_eq!(case.ending(step), (Some(Outcome::Done), ""));
    }
    assert_eq!(case.changes(), Some(unhook(&[])));
}

#[test]
fn a_pod_that_comes_to_an_empty_node_takes_the_drain_up_again() {
    let mut case = Case::draining();
    case.work_for(
        1,
        waiting(DrainStage::WaitingForVolumes, BlockerReason::VolumeAttached),
    );
    assert_eq!(
        (case.status().step, case.ending(Step::Drain).0),
        (Step::VolumeWait, Some(Outcome::Done))
    );
    case.work_for(1, held());
    assert_eq!(
        (case.status().step, case.ending(Step::Drain).0),
        (Step::Drain, None)
    );
}

#[test]
fn a_node_that_dies_in_mid_call_is_not_handed_over_before_a_proof_is_sought() {
    for (fencing, node_ready, is_handed_over) in [
        ("true", false, false),
        ("true", true, true),
        ("false", false, true),
    ] {
        let mut case = Case::draining();
        case.cluster()
            .annotations_mut()
            .insert(marks::FENCING.into(), fencing.into());
        case.wait(2);
        case.work_for(
            1,
            DrainResponse {
                node_ready,
                ..drained()
            },
        );
        assert_eq!(
            case.status().handover.is_some(),
            is_handed_over,
            "{fencing} {node_ready}"
        );
    }
}

#[test]
fn a_drain_is_sent_the_settings_the_time_used_and_the_orchestrators_clock() {
    let mut case = Case::draining();
    case.stream_for(7, &held_for(7));
    case.machine().spec.deletion.node_drain_timeout_seconds = 60;
    case.cluster()
        .annotations_mut()
        .insert(marks::LOAD_BALANCER_WAIT.into(), "1m30s".into());
    case.wait(2);
    let request = case.drain_request();
    let settings = request.settings.unwrap();
    let seconds = |duration: Option<offramp::Duration>| duration.map(|it| it.seconds);
    assert_eq!(
        [
            settings.drain_timeout,
            settings.volume_timeout,
            settings.load_balancer_wait
        ]
        .map(seconds),
        [Some(60), None, Some(90)]
    );
    assert_eq!(
        seconds(request.checkpoint.as_ref().unwrap().evicting_time),
        Some(7)
    );
    assert_eq!(request.caller_time.unwrap().seconds, at(9).as_second());
}

#[test]
fn a_request_that_waits_for_a_webhook_is_no_evidence_and_uses_up_no_timeout() {
    let pending = DrainResponse {
        health: DrainHealth::WaitingForApi.into(),
        ..waiting(DrainStage::Evicting, BlockerReason::RequestPending)
    };
    // What came before, and for how long such messages then keep the hook on.
    for (before, kept_for) in [(held(), 160), (failing(), 115)] {
        let mut case = Case::new();
        case.machine().spec.deletion.node_drain_timeout_seconds = 20;
        case.answer_for(1, Ok(held()));
        case.stream_for(1, &before);
        case.stream_for(kept_for, &pending);
        assert_eq!((case.changes(), case.ending(Step::Drain).0), (None, None));
        case.stream_for(10, &pending);
        assert_eq!(
            case.ending(Step::Drain),
            (Some(Outcome::FellBack), "DrainFailing")
        );
        assert_eq!(case.changes(), Some(unhook(&[])));
    }
}

#[test]
fn a_short_wait_is_not_shown_and_a_call_for_action_is_shown_at_once() {
    for (waiting_can_help, shown_at) in [(true, 15), (false, 1)] {
        let mut case = Case::draining();
        let mut answer = held();
        answer.blockers[0].waiting_can_help = waiting_can_help;
        case.stream_for(15, &answer);
        assert_eq!(case.conditions, [(shown_at, true)]);
    }
}

#[test]
fn a_cache_that_lags_causes_no_second_write_and_leaves_no_condition_behind() {
    let mut case = Case::draining();
    case.stream_for(33, &held());
    assert_eq!(case.conditions, [(15, true), (30, true)]);

    case.work_for(1, drained());
    case.apply_patch();
    case.wait(60);
    assert_eq!(
        case.conditions[2..]
            .iter()
            .map(|(_, is_set)| is_set)
            .collect::<Vec<_>>(),
        [&false]
    );
}

#[test]
fn a_record_with_no_stored_state_is_carried_on_from_where_it_was() {
    let time = at(-9000);
    let drain = json!({"startTime": time});
    let ended = json!([{"name": "Drain", "startTime": time, "endTime": time, "outcome": "Done"}]);
    let cases = [
        (json!({"step": "Pending"}), State::Checking),
        (json!({"drain": drain}), State::Draining),
        (json!({"drain": drain, "steps": ended}), State::VolumeWait),
        (
            json!({"drain": drain, "steps": ended, "handover": {"drained": true}}),
            State::CleanUp,
        ),
    ];
    for (stored, expected) in cases {
        let mut case = Case::new();
        case.machine().spec.deletion.node_drain_timeout_seconds = 60;
        case.stored = Some(from_value(stored).unwrap());
        case.observe();
        assert_eq!(case.status().state, Some(expected));
        assert_eq!(case.status().drain, case.stored.as_ref().unwrap().drain);
    }
}
