//! Which call each state wants, its request and its deadline.
//!
//! A call *acts* if it drains or deletes the Node. Such a call starts only once the record is saved. A call is
//! cancelled as soon as the removal wants another one, or the same drain with other settings.

use std::time::Duration;

use offramp::MachineRef;
use offramp::drain::v1::{
    Checkpoint, DrainOptions, DrainRequest, DrainSettings, DrainTarget, EndSurgesRequest,
    PreviewDrainRequest, RemovedPod, SurgeMode,
};
use offramp::node_deletion::v1::DeleteNodeRequest;
use offramp_kinds::capi::{self, Machine};
use offramp_kinds::marks::{self, surge};
use offramp_kinds::records::{Outcome, State, Step};
use offramp_kinds::{is_true, time};

use super::progress::LastMessage;
use super::{Action, Call, Removal};

/// Longer than a read may take, so that drain itself says when the workload API is silent.
const PREVIEW_DEADLINE: Duration = Duration::from_secs(20);
/// The Node, its pods and its attachments go one after the other, and each may wait for a webhook.
const DELETE_NODE_DEADLINE: Duration = Duration::from_secs(120);
/// Long enough for a patch that waits for a webhook.
const END_SURGES_DEADLINE: Duration = Duration::from_secs(45);
const DRAIN_DEADLINE: Duration = Duration::from_secs(300);
/// A proof for fencing is good for 30 s, and an instance that runs now may stop.
const FENCING_DRAIN_DEADLINE: Duration = Duration::from_secs(20);
const PAUSE_AFTER_CANCEL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Calls {
    /// The call under way, and the uptime at which it began or last sent a message.
    under_way: Option<(Purpose, Duration)>,
    /// The state that the last call was made in. No call is made in it again before the uptime `due`.
    last_state: Option<State>,
    pub due: Duration,
    /// This process has itself failed to get evidence. A fall-back needs that, and not only an old `failing_since`.
    pub has_tried: bool,
    /// Whether drain last reported the Node as Ready. If it did, the cloud is not asked for a proof for fencing.
    pub node_ready: bool,
    /// What the drain under way has said so far. None before its first message.
    pub last_message: Option<LastMessage>,
    /// When drain last tried to evict the pods that their budgets hold. Losing this only makes it try sooner.
    pub ask_time: Option<offramp::Timestamp>,
    /// The pods that drain may force, because they are on the record.
    pub announced: Vec<RemovedPod>,
    /// The preview for the pods that go with the instance has been tried.
    pub has_had_last_look: bool,
    /// node-deletion has kept volumes for want of a second sign, so its next call asks the cloud first.
    pub asks_cloud: bool,
}

/// What a call is for. If that changes during the call, its answer would be misread, so the call is cancelled.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// A preview, to see whether the Node may skip the queue.
    PreviewWhileQueued,
    /// A preview, to see that the Node is the Machine's before any pod is touched.
    CheckNode,
    /// A preview, to record what holds Cluster API's own drain.
    ObserveDrain,
    /// A preview, to see whether the workload API is as unreachable as Cluster API says.
    CheckWorkloadApi,
    /// A preview, to see which pods go with the instance.
    LastLook,
    /// A preview, to see whether the Node of a Machine that vanished still reports.
    CheckOrphanedNode,
    Drain(DrainTerms),
    EndSurges,
    CheckMovedPods,
    DeleteNode,
}

/// The settings of a drain call. They are fixed for the call, so a change takes a new one.
#[derive(Clone, Copy, PartialEq)]
struct DrainTerms {
    leave_remaining_pods: bool,
    skip_volume_wait: bool,
    override_pdbs_after: Option<Duration>,
    drain_timeout: Option<Duration>,
    volume_timeout: Option<Duration>,
    load_balancer_wait: Option<Duration>,
    surge: SurgeMode,
    surge_timeout: Option<Duration>,
    may_fence: bool,
    seeks_fencing_proof: bool,
}

/// The time from a call's start, or from its previous message, to an answer or a message.
pub(super) struct Interval {
    pub took: Duration,
    /// Fencing was allowed, but the Node was Ready, so no proof was sought.
    pub fencing_check_skipped: bool,
}

impl Calls {
    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// A call is under way, and nothing is known yet of how it goes.
    pub(super) fn awaits_first_answer(&self) -> bool {
        self.is_under_way() && self.last_message.is_none()
    }
}

impl Purpose {
    fn acts(self) -> bool {
        matches!(self, Self::Drain(_) | Self::DeleteNode)
    }
}

impl Removal {
    fn wanted_call(&self) -> Option<Purpose> {
        let if_settling = self.is_settling().then_some(Purpose::CheckMovedPods);
        match self.state() {
            State::Queued => self
                .trouble()
                .is_none()
                .then_some(Purpose::PreviewWhileQueued),
            State::Checking => Some(Purpose::CheckNode),
            State::Draining | State::VolumeWait | State::LoadBalancerWait => {
                Some(Purpose::Drain(self.terms()))
            }
            State::CleanUp if self.status.surging => Some(Purpose::EndSurges),
            State::InstanceDeletion if self.view.machine.is_some() && self.status.surging => {
                Some(Purpose::EndSurges)
            }
            State::InstanceDeletion if self.wants_last_look() => Some(Purpose::LastLook),
            State::InstanceDeletion if self.view.machine.is_some() => {
                let check_api = self
                    .is_check_of_drain_stuck()
                    .then_some(Purpose::CheckWorkloadApi);
                check_api.or(if_settling)
            }
            State::InstanceDeletion => {
                (!self.status.provider_id.is_empty()).then_some(Purpose::CheckOrphanedNode)
            }
            State::NodeDeletion if self.status.outcome(Step::NodeDeletion).is_none() => {
                Some(Purpose::DeleteNode)
            }
            State::NodeDeletion | State::Settling => if_settling,
            State::Observing => self
                .is_cluster_api_draining()
                .then_some(Purpose::ObserveDrain),
            State::Pending
            | State::OtherHooks
            | State::CleanUp
            | State::Paused
            | State::Held
            | State::Finished => None,
        }
    }

    fn terms(&self) -> DrainTerms {
        let timed_out = |step| self.status.outcome(step) == Some(Outcome::TimedOut);
        let may_fence = self
            .view
            .cluster()
            .is_some_and(|cluster| is_true(cluster, marks::FENCING));
        DrainTerms {
            leave_remaining_pods: timed_out(Step::Drain),
            skip_volume_wait: timed_out(Step::VolumeWait) || self.excludes_volume_wait(),
            override_pdbs_after: self.duration_setting(marks::OVERRIDE_PDBS_AFTER),
            drain_timeout: self.view.machine().and_then(Machine::drain_timeout),
            volume_timeout: self.view.machine().and_then(Machine::volume_timeout),
            load_balancer_wait: self.duration_setting(marks::LOAD_BALANCER_WAIT),
            surge: self.surge_mode(),
            surge_timeout: self.duration_setting(surge::TIMEOUT),
            may_fence,
            seeks_fencing_proof: may_fence && !self.calls.node_ready,
        }
    }

    pub(super) fn cancel_unwanted_call(&mut self) {
        let Some((purpose, _)) = self.calls.under_way else {
            return;
        };
        let wanted = self.wanted_call();
        if wanted == Some(purpose) {
            return;
        }
        self.calls.under_way = None;
        self.actions.push(Action::CancelCall);
        // Settings that keep changing would cancel every call, and no answer would ever come. So such a cancellation
        // starts the clock for the fall-back.
        if matches!(
            (purpose, wanted),
            (Purpose::Drain(_), Some(Purpose::Drain(_)))
        ) {
            self.got_no_evidence(Duration::ZERO);
            self.pause_calls(PAUSE_AFTER_CANCEL);
        }
    }

    /// The call to start now, if the record allows.
    fn due_call(&self) -> Option<Purpose> {
        let is_too_soon =
            self.calls.last_state == Some(self.state()) && self.clock.uptime < self.calls.due;
        if self.calls.is_under_way() || is_too_soon {
            return None;
        }
        self.wanted_call()
    }

    pub(super) fn call_awaits_save(&self) -> bool {
        self.due_call().is_some_and(Purpose::acts)
    }

    pub(super) fn start_call(&mut self) {
        let is_allowed = |purpose: &Purpose| match purpose {
            // Like taking the hook off, this must not wait for a record that cannot be written.
            Purpose::EndSurges => true,
            _ if purpose.acts() => self.is_saved(),
            _ => self.record.is_in_order(),
        };
        let Some(purpose) = self.due_call().filter(is_allowed) else {
            return;
        };
        let call = match purpose {
            Purpose::CheckNode => self.preview_call(Some(self.terms())),
            Purpose::PreviewWhileQueued
            | Purpose::ObserveDrain
            | Purpose::CheckWorkloadApi
            | Purpose::LastLook
            | Purpose::CheckOrphanedNode => self.preview_call(None),
            Purpose::EndSurges => Call::EndSurges {
                request: Box::new(EndSurgesRequest {
                    target: Some(self.target()),
                }),
                deadline: END_SURGES_DEADLINE,
            },
            Purpose::CheckMovedPods => Call::CheckMovedPods {
                request: Box::new(self.moved_pods_request()),
                deadline: PREVIEW_DEADLINE,
            },
            Purpose::Drain(terms) => self.drain_call(terms),
            Purpose::DeleteNode => self.delete_node_call(),
        };
        self.calls.under_way = Some((purpose, self.clock.uptime));
        self.calls.last_message = None;
        self.calls.last_state = Some(self.state());
        // The pause after another state's call must not delay this call's successor.
        self.calls.due = Duration::ZERO;
        self.actions.push(Action::Call(call));
    }

    /// Notes that the call has ended, and returns its last interval. None if no call is under way, in which case the
    /// answer is to be ignored.
    pub(super) fn finish_call(&mut self) -> Option<Interval> {
        let interval = self.close_interval();
        self.calls.under_way = None;
        interval
    }

    /// Like `finish_call`, but for a message of a stream, after which the call goes on.
    pub(super) fn close_interval(&mut self) -> Option<Interval> {
        let (purpose, since) = self.calls.under_way.as_mut()?;
        let took = self.clock.uptime.saturating_sub(*since);
        *since = self.clock.uptime;
        let fencing_check_skipped = match purpose {
            Purpose::Drain(terms) => terms.may_fence && !terms.seeks_fencing_proof,
            _ => false,
        };
        Some(Interval {
            took,
            fencing_check_skipped,
        })
    }

    pub(super) fn pause_calls(&mut self, pause: Duration) {
        self.calls.due = self.clock.uptime + pause.mul_f64(1.0 + self.jitter / 2.0);
    }

    fn machine_identity(&self) -> MachineRef {
        MachineRef {
            name: self.spec.machine.clone(),
            uid: self.spec.machine_uid.clone(),
        }
    }

    fn target(&self) -> DrainTarget {
        DrainTarget {
            cluster: Some(self.spec.cluster_ref()),
            // Drain refuses a request that names a Machine which is gone.
            machine: self.view.machine.is_some().then(|| self.machine_identity()),
            node: self.status.node.clone(),
            provider_id: self.status.provider_id.clone(),
        }
    }

    /// With no `terms`, no drain of offramp's follows from the answer, so surge is left out.
    fn preview_call(&self, terms: Option<DrainTerms>) -> Call {
        let options = DrainOptions {
            surge: terms.map_or(SurgeMode::Never, |terms| terms.surge).into(),
            ..capi::drain_options()
        };
        let request = PreviewDrainRequest {
            target: Some(self.target()),
            options: Some(options),
            server_dry_run: false,
            target_from_machine: true,
            without_surge: terms.is_none(),
            skip_forecast: true,
        };
        Call::Preview {
            request: Box::new(request),
            deadline: PREVIEW_DEADLINE,
        }
    }

    fn drain_call(&self, terms: DrainTerms) -> Call {
        // Drain counts a hard deadline from the start time that it is given, but only time spent draining may use that
        // deadline up. So the start that is sent is later than the real one by all other time.
        let start = time::earlier(self.clock.now, self.used.drain);
        let checkpoint = self.status.drain.as_ref().map(|drain| Checkpoint {
            start_time: Some(time::to_proto(start)),
            pods_gone_time: drain
                .pods_gone_time
                .as_ref()
                .map(|gone| time::to_proto(gone.0)),
            returns: drain.returns.clone(),
            ask_time: self.calls.ask_time,
            evicting_time: Some(self.used.drain.into()),
            volume_wait_time: Some(self.used.volume_wait.into()),
            stalled_time: None,
        });
        let options = DrainOptions {
            override_pdbs_after: terms.override_pdbs_after.map(Into::into),
            skip_volume_wait: terms.skip_volume_wait,
            leave_remaining_pods: terms.leave_remaining_pods,
            surge: terms.surge.into(),
            surge_timeout: terms.surge_timeout.map(Into::into),
            ..capi::drain_options()
        };
        let settings = DrainSettings {
            drain_timeout: terms.drain_timeout.map(Into::into),
            volume_timeout: terms.volume_timeout.map(Into::into),
            load_balancer_wait: terms.load_balancer_wait.map(Into::into),
        };
        let request = DrainRequest {
            settings: Some(settings),
            caller_time: Some(time::to_proto(self.clock.now)),
            target: Some(self.target()),
            options: Some(options),
            checkpoint,
            announce_forcing: true,
            announce_surge: !self.status.surging,
            announced: self.calls.announced.clone(),
            ..DrainRequest::default()
        };
        Call::Drain {
            request: Box::new(request),
            deadline: if terms.seeks_fencing_proof {
                FENCING_DRAIN_DEADLINE
            } else {
                DRAIN_DEADLINE
            },
            seek_fencing_proof: terms.seeks_fencing_proof,
        }
    }

    fn delete_node_call(&self) -> Call {
        // Pods and volume attachments refer to a Node by name, and once Cluster API has deleted the Node a new one may
        // take that name. So only what was created before drain last checked the Node is known to be the dead Node's.
        let checked = self.status.node_checked_time.as_ref();
        let instance_deleted = self
            .status
            .find(Step::InstanceDeletion)
            .and_then(|step| step.end_time.as_ref());
        let request = DeleteNodeRequest {
            cluster: Some(self.spec.cluster_ref()),
            machine: Some(self.machine_identity()),
            node: self.status.node.clone(),
            provider_id: self.status.provider_id.clone(),
            instance_gone: self.status.instance_gone_time.is_some() && checked.is_some(),
            confirmed: self.status.node_seen_dead,
            created_before: checked
                .or(instance_deleted)
                .map(|limit| time::to_proto(limit.0)),
        };
        Call::DeleteNode {
            request: Box::new(request),
            deadline: DELETE_NODE_DEADLINE,
            ask_cloud: self.calls.asks_cloud,
        }
    }
}
