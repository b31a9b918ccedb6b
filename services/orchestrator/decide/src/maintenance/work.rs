//! The calls for a Node that is draining or settling: the preview that says which pods move, and its [`NodeDrain`].

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use offramp::drain::v1::{
    DrainStage, DrainTarget, Hold, HoldStage, MovedPod, MovedWorkload, NodeState, PodAction,
    PreviewDrainRequest, PreviewDrainResponse, SurgeState, SurgedPod,
};
use offramp::{Blocker, Failure, ObjectRef};
use offramp_kinds::time;

use super::{Action, Answer, Call, Context, Goal, Lane, News};
use crate::Clock;
use crate::caller::{Caller, PAUSE_AFTER_FAILURE};
use crate::clock::Stopwatch;
use crate::node_drain::{self, MovedPods, NodeDrain, Terms};
use crate::status_fields::MAX_LISTED;

pub(super) struct Work {
    /// As the work began.
    hold: Hold,
    uid: String,
    target: DrainTarget,
    preview: Caller<()>,
    /// What the preview has shown, with what earlier drains of this hold moved.
    moved: Option<Vec<MovedWorkload>>,
    drain: NodeDrain,
    is_empty: bool,
    /// EndSurges has been answered, well or not.
    has_tried_to_end_surges: bool,
    blockers: Vec<Blocker>,
    failure: Option<Failure>,
    /// The pods and workloads that have been news.
    reported: BTreeSet<String>,
}

impl Work {
    pub(super) fn new(hold: &Hold, node: &NodeState, context: &Context) -> Self {
        let target = DrainTarget {
            cluster: context.spec.cluster.clone(),
            machine: None,
            node: node.name.clone(),
            provider_id: node.provider_id.clone(),
        };
        let checkpoint = node_drain::checkpoint_at(hold.start_time);
        let back = hold
            .stage_time
            .filter(|_| hold.stage() == HoldStage::Settling)
            .and_then(time::from_proto);
        let moved = MovedPods::resume(
            moved_pods(hold),
            Stopwatch::resume(&back.map(MicroTime), context.clock.now()),
            false,
        );
        let mut drain = NodeDrain::resume(Some(checkpoint), hold.mid_drain, moved);
        drain.set_target(target.clone());
        Self {
            hold: hold.clone(),
            uid: node.uid.clone(),
            target,
            preview: Caller::default(),
            moved: None,
            drain,
            is_empty: false,
            has_tried_to_end_surges: false,
            blockers: Vec::new(),
            failure: None,
            reported: BTreeSet::new(),
        }
    }

    pub(super) fn is_for(&self, hold: &Hold, node: &NodeState) -> bool {
        let key = |it: &Hold| (it.stage, it.stage_time, it.mid_drain);
        key(hold) == key(&self.hold) && node.uid == self.uid
    }

    pub(super) fn step(&mut self, node: &NodeState, context: &Context, actions: &mut Vec<Action>) {
        let (lane, clock) = (Lane::Drain(node.name.clone()), context.clock);
        let is_settling = self.hold.stage() == HoldStage::Settling;
        let may_drain = !is_settling
            && context.goal == Goal::Run
            && node.cordoned
            && node.tainted
            && !node.leaving;
        self.is_empty &= may_drain;
        // The surges are now those of another drain.
        if node.leaving || (is_settling && node.is_draining()) {
            self.drain.forget_surges();
        }
        self.drain
            .moved_pods_mut()
            .follow(is_settling, None, clock.now());
        if may_drain
            && !self.hold.mid_drain
            && self.moved.is_none()
            && self.preview.is_due(&(), clock)
        {
            self.preview.start((), clock);
            let request = PreviewDrainRequest {
                target: Some(self.target.clone()),
                options: Some(context.spec.options.clone()),
                skip_forecast: true,
                ..PreviewDrainRequest::default()
            };
            actions.push(Action::Call(lane.clone(), Call::Preview(Box::new(request))));
        }
        let goal = match context.goal {
            Goal::End => node_drain::Goal::Rest,
            _ if may_drain && self.hold.mid_drain && !self.is_empty => {
                let terms = Terms {
                    options: context.spec.options.clone(),
                    for_maintenance: true,
                    ..Terms::default()
                };
                node_drain::Goal::Drain(Box::new(terms))
            }
            _ if is_settling && !self.drain.is_surging() => node_drain::Goal::Settle,
            goal if is_settling || goal == Goal::Stop => node_drain::Goal::EndSurges,
            _ => node_drain::Goal::Suspend,
        };
        self.has_tried_to_end_surges |= context.goal == Goal::End;
        let decision = self.drain.step(goal, true, clock);
        actions.extend(decision.cancel.then(|| Action::Cancel(lane.clone())));
        actions.extend(
            decision
                .call
                .map(|call| Action::Call(lane, Call::Drain(call))),
        );
    }

    pub(super) fn hear(&mut self, answer: Answer, clock: &Clock, news: &mut Vec<News>) {
        match answer {
            Answer::Previewed(result) => {
                self.preview.finish(clock);
                self.preview.pause(PAUSE_AFTER_FAILURE, clock);
                self.failure = result.as_ref().err().cloned();
                match result {
                    Ok(preview) if preview.api_reached => {
                        self.moved = Some(with_previewed(self.hold.moved.clone(), &preview))
                    }
                    Ok(preview) => self.blockers = preview.blockers,
                    Err(_) => {}
                }
            }
            Answer::Drain(answer) => {
                if let Some(finding) = self.drain.hear(&answer, clock) {
                    self.is_empty |= finding.stage == Some(DrainStage::Drained);
                    self.note(answer, news);
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, answer: node_drain::Answer, news: &mut Vec<News>) {
        let node = &self.target.node;
        match answer {
            node_drain::Answer::Progress(progress) => {
                let mut is_news = |about: &Option<ObjectRef>| {
                    self.reported
                        .insert(about.clone().unwrap_or_default().to_string())
                };
                for pod in progress.to_force.into_iter().filter(|it| is_news(&it.pod)) {
                    news.push(News::Forcing {
                        node: node.clone(),
                        pod,
                    });
                }
                for pod in progress
                    .surges
                    .into_iter()
                    .filter(|it| is_exposed(it) && is_news(&it.owner))
                {
                    news.push(News::Exposed {
                        node: node.clone(),
                        pod: Box::new(pod),
                    });
                }
                (self.blockers, self.failure) = (progress.blockers, None);
            }
            node_drain::Answer::Ended(result) => {
                // The next listing says what has become of such a Node.
                self.failure = result.err().filter(|it| !it.is_node_gone());
            }
            node_drain::Answer::SurgesEnded(result) => {
                self.has_tried_to_end_surges = true;
                self.failure = result.as_ref().err().cloned();
                // A drain that has stopped keeps its last blockers, for its owner's report.
                let left = result.map(|it| it.blockers).unwrap_or_default();
                if !left.is_empty() || self.hold.stage() == HoldStage::Settling {
                    self.blockers = left;
                }
            }
            node_drain::Answer::MovedPodsChecked(_) => {}
        }
    }

    pub(super) fn moved(&self) -> Option<&[MovedWorkload]> {
        self.moved.as_deref()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.is_empty
    }

    pub(super) fn has_settled(&self) -> bool {
        self.drain.moved_pods().has_settled() && !self.drain.is_surging()
    }

    pub(super) fn is_at_rest(&self) -> bool {
        !self.drain.is_surging() || (self.has_tried_to_end_surges && !self.drain.is_calling())
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub(super) fn blockers(&self, node: ObjectRef) -> Vec<Blocker> {
        match self.drain.moved_pods() {
            pods if pods.is_settling() && !self.drain.is_surging() => pods.blockers(node),
            _ => self.blockers.clone(),
        }
    }

    pub(super) fn timers(&self) -> [Duration; 2] {
        [self.preview.due(), self.drain.due()]
    }
}

fn is_exposed(pod: &SurgedPod) -> bool {
    matches!(pod.state(), SurgeState::Undone | SurgeState::Skipped)
        || pod
            .withdrawal
            .as_ref()
            .is_some_and(|it| it.requests_may_fail)
}

/// These are judged by their counts of Ready pods, so their pods' names need not be stored.
fn has_replicas(owner: &ObjectRef) -> bool {
    matches!(
        owner.kind.as_str(),
        "Deployment" | "StatefulSet" | "ReplicaSet"
    )
}

fn with_previewed(
    mut moved: Vec<MovedWorkload>,
    preview: &PreviewDrainResponse,
) -> Vec<MovedWorkload> {
    for planned in preview
        .pods
        .iter()
        .filter(|it| it.action() == PodAction::Evict)
    {
        let (Some(owner), Some(pod)) = (&planned.owner, &planned.pod) else {
            continue;
        };
        let name = (!has_replicas(owner)).then(|| pod.name.clone());
        match moved.iter_mut().find(|it| it.owner == planned.owner) {
            Some(known) => known.pods.extend(name),
            None => moved.push(MovedWorkload {
                owner: planned.owner.clone(),
                pods: Vec::from_iter(name),
            }),
        }
    }
    moved.truncate(MAX_LISTED);
    moved
}

fn moved_pods(hold: &Hold) -> Vec<MovedPod> {
    let of_workload = |workload: &MovedWorkload| {
        let owner = workload.owner.clone();
        let namespace = owner
            .as_ref()
            .map(|it| it.namespace.clone())
            .unwrap_or_default();
        let mut pods = Vec::from_iter(
            workload
                .pods
                .iter()
                .map(|name| Some(ObjectRef::new("Pod", &namespace, name))),
        );
        pods.resize(pods.len().max(1), None);
        pods.into_iter().map(move |pod| MovedPod {
            pod,
            owner: owner.clone(),
        })
    };
    hold.moved
        .iter()
        .flat_map(of_workload)
        .take(MAX_LISTED)
        .collect()
}
