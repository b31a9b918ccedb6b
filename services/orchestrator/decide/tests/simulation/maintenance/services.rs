//! Drain's calls, on the model's Nodes. Every write of a maintenance lands here, and is judged here.

use offramp::drain::v1::*;
use offramp::{Blocker, BlockerReason, ErrorReason, Failure, ObjectRef};
use offramp_decide::maintenance::{Spec, slots};
use offramp_kinds::marks::maintenance::{Marks, Restoration};

use super::nodes::{LONGEST_LAG, World};

/// In ticks. No run can know of a change that is more recent.
const NOTICED_WITHIN: u64 = 3 * LONGEST_LAG + 20;

pub(super) fn selects(selection: &NodeSelection, node: &str) -> bool {
    selection.names.is_empty() || selection.names.iter().any(|it| it == node)
}

impl World {
    fn find(&self, node: &str) -> Result<usize, Failure> {
        self.index_of(node)
            .ok_or_else(|| Failure::new(ErrorReason::NodeNotFound, "gone"))
    }

    pub(super) fn list(&mut self, request: &ListNodesRequest) -> ListNodesResponse {
        let lag = if self.fault(3) {
            self.rng.usize(..self.listings.len())
        } else {
            0
        };
        let mut nodes = self.listings[lag].clone();
        for node in &mut nodes {
            node.selected = selects(request.selection.as_ref().unwrap(), &node.name);
            node.leaving &= node.holds.values().any(|it| it.stage().is_active());
        }
        nodes.retain(|it| {
            it.selected
                || it.control_plane
                || !it.holds.is_empty()
                || request.also.contains(&it.name)
        });
        ListNodesResponse { nodes }
    }

    /// `remembers` says that the run can know of the Nodes that were deleted under it.
    pub(super) fn mark(
        &mut self,
        request: &MarkNodeRequest,
        spec: &Spec,
        remembers: bool,
    ) -> Result<MarkNodeResponse, Failure> {
        let index = self.find(&request.node)?;
        let marked = self.nodes[index].state.version == request.version;
        if marked {
            let hold = request.hold.clone().unwrap();
            let change = (
                self.nodes[index].state.stage_of(&request.request),
                hold.stage(),
            );
            self.note(format!(
                "{} marks {} for {}: {change:?}",
                spec.runner, request.node, request.request
            ));
            self.judge_stage(index, change, spec, remembers);
            let mut marks = self.marks(index);
            marks.set(&request.request, hold);
            self.write(index, &marks);
        }
        Ok(MarkNodeResponse {
            marked,
            node: Some(self.nodes[index].state.clone()),
        })
    }

    fn judge_stage(
        &mut self,
        index: usize,
        change: (HoldStage, HoldStage),
        spec: &Spec,
        remembers: bool,
    ) {
        use HoldStage::*;
        let node = &self.nodes[index];
        match change {
            (Claimed, Waiting) => self.reached.extend(["backed off".into()]),
            (Claimed, Draining) => {
                self.check(
                    !node.finished.contains(&spec.name)
                        || node.may_be_repeated.contains(&spec.name),
                    || format!("{} is repeated", node.name),
                );
                self.judge_limit(index, spec, remembers);
                if self.nodes[index].state.tainted {
                    self.reached.insert("shared a Node".into());
                }
            }
            (Settling, Done) => {
                let is_settled =
                    self.tick >= node.settled_at || node.moved_by != spec.name || node.is_new;
                self.check(
                    is_settled && (node.state.ready || node.state.leaving),
                    || format!("{} frees its slot early", node.name),
                );
            }
            _ => {}
        }
    }

    /// Counts the Nodes that were out, or had long been unavailable, when this one was claimed.
    fn judge_limit(&self, index: usize, spec: &Spec, remembers: bool) {
        let node = &self.nodes[index];
        let claimed = node.state.holds[&spec.name]
            .stage_time
            .map(|it| (it.seconds, it.nanos));
        let others = self.nodes.iter().filter(|it| it.name != node.name);
        let was_out = |hold: &Hold| {
            hold.stage().is_out() && hold.start_time.map(|it| (it.seconds, it.nanos)) <= claimed
        };
        let present = others.clone().filter(|it| it.exists);
        let vanished = others
            .filter(|it| !it.exists && remembers && it.vanished_under.contains(&spec.name))
            .count();
        let is_long_unavailable =
            |since: Option<u64>| since.is_some_and(|since| since + NOTICED_WITHIN < self.tick);
        let unavailable = present
            .clone()
            .filter(|it| selects(&spec.selection, &it.name));
        let unavailable = unavailable.filter(|it| {
            it.state.holds.values().any(was_out) || is_long_unavailable(it.unavailable_since)
        });
        let own = present
            .clone()
            .filter(|it| it.state.stage_of(&spec.name).is_out())
            .count();
        let limit = slots(spec.limit, self.nodes.len());
        let is_in_service = node.state.ready && !node.state.cordoned;
        self.check(own + vanished < limit, || {
            format!("{} works on too many Nodes", spec.name)
        });
        self.check(
            !is_in_service || unavailable.count() + vanished < limit,
            || format!("{} passes its limit", spec.name),
        );
        let mut control_plane =
            present.filter(|it| it.state.control_plane && node.state.control_plane);
        self.check(!control_plane.any(|it| it.state.tainted), || {
            "two Nodes of the control plane are out".into()
        });
    }

    fn write(&mut self, index: usize, marks: &Marks) {
        let was_labelled = self.drained_label(index).is_some();
        self.patch(
            index,
            "offramp",
            &marks.patch(&self.typed(index), self.nodes[index].state.leaving),
        );
        let node = &mut self.nodes[index];
        node.finished.extend(
            marks
                .holds
                .iter()
                .filter(|it| it.1.stage() >= HoldStage::Settling)
                .map(|it| it.0.clone()),
        );
        let node = &self.nodes[index];
        let must_stay_cordoned = node.is_cordoned_by_another || node.state.leaving;
        self.check(node.state.cordoned || !must_stay_cordoned, || {
            format!("another's cordon of {} is undone", node.name)
        });
        let is_labelled = self.drained_label(index).is_some();
        self.check(was_labelled || !is_labelled || node.pods == 0, || {
            format!("{} has pods, and is called drained", node.name)
        });
    }

    /// With `is_cut_short`, the call is killed after some of the Nodes.
    pub(super) fn restore(&mut self, request: &RestoreNodesRequest, is_cut_short: bool) {
        self.note(format!("restore {request:?}"));
        let is_selected = |name: &str| {
            request
                .selection
                .as_ref()
                .is_some_and(|it| selects(it, name))
        };
        let existing = self.nodes.iter().filter(|it| it.exists);
        let mut nodes = Vec::from_iter(existing.map(|it| NodeState {
            selected: is_selected(&it.name),
            ..it.state.clone()
        }));
        let plan = match request.selection {
            Some(_) => Restoration::of_selected(&nodes),
            None => Restoration::of_request(&request.request),
        };
        nodes.retain(|it| it.selected || it.holds.keys().any(|name| plan.ended.contains(name)));
        // With its last hold gone, the same command asks for another maintenance.
        if request.selection.is_some() && nodes.iter().all(|it| it.selected) {
            self.nodes
                .iter_mut()
                .for_each(|it| it.may_be_repeated.extend(plan.ended.clone()));
        }
        nodes.sort_by_key(|it| it.stage_of(&request.request) == HoldStage::Complete);
        if is_cut_short && !nodes.is_empty() {
            nodes.truncate(self.rng.usize(..nodes.len()));
        }
        for node in nodes {
            let index = self.index_of(&node.name).unwrap();
            let mut marks = self.marks(index);
            plan.release(&mut marks, &node, self.now());
            let ends_surges = marks.holds.values().any(|it| it.mid_drain)
                && !marks.any(|it| it == HoldStage::Draining);
            self.nodes[index].has_isolated_pod &= !ends_surges;
            plan.forget(&mut marks);
            self.write(index, &marks);
        }
    }

    pub(super) fn preview(
        &self,
        request: &PreviewDrainRequest,
    ) -> Result<PreviewDrainResponse, Failure> {
        let node = &self.nodes[self.find(&request.target.as_ref().unwrap().node)?];
        let pod = PlannedPod {
            pod: Some(ObjectRef::new("Pod", "shop", "web")),
            owner: Some(ObjectRef::new("Deployment", "shop", &node.name)),
            action: PodAction::Evict.into(),
            ..PlannedPod::default()
        };
        Ok(PreviewDrainResponse {
            api_reached: true,
            pods: vec![pod; node.pods],
            ..PreviewDrainResponse::default()
        })
    }

    /// One tick of a stream.
    pub(super) fn drain(
        &mut self,
        request: &DrainRequest,
        by: &str,
    ) -> Result<DrainResponse, Failure> {
        let index = self.find(&request.target.as_ref().unwrap().node)?;
        let (moves_a_pod, surges, start_takes) =
            (self.chance(10), self.chance(10), self.rng.u64(..300));
        let node = &mut self.nodes[index];
        assert!(request.for_maintenance);
        if !node.state.cordoned || !node.state.tainted {
            return Err(Failure::new(ErrorReason::TargetMismatch, "not out"));
        }
        node.has_isolated_pod |= surges && !request.announce_surge;
        if moves_a_pod && node.pods > 0 {
            (node.pods, node.settled_at) = (node.pods - 1, self.tick + start_takes);
            node.moved_by = by.to_owned();
        }
        node.has_isolated_pod &= node.pods > 0;
        let waiting = Blocker::passing(
            BlockerReason::PodTerminating,
            ObjectRef::new("Pod", "shop", "web"),
            "stopping",
        );
        Ok(DrainResponse {
            stage: if node.pods == 0 {
                DrainStage::Drained
            } else {
                DrainStage::Evicting
            }
            .into(),
            health: DrainHealth::Working.into(),
            api_reached: true,
            blockers: vec![waiting; node.pods],
            wants_surge: request.announce_surge && node.pods > 0,
            ..DrainResponse::default()
        })
    }

    pub(super) fn end_surges(
        &mut self,
        request: &EndSurgesRequest,
    ) -> Result<EndSurgesResponse, Failure> {
        let index = self.find(&request.target.as_ref().unwrap().node)?;
        self.nodes[index].has_isolated_pod &= request.only_undo_withdrawals;
        Ok(EndSurgesResponse::default())
    }

    /// Each Node has a workload of its own name.
    pub(super) fn check_moved_pods(
        &self,
        request: &CheckMovedPodsRequest,
    ) -> CheckMovedPodsResponse {
        let is_starting = |pod: &&MovedPod| {
            self.nodes
                .iter()
                .any(|it| it.name == pod.owner.as_ref().unwrap().name && self.tick < it.settled_at)
        };
        CheckMovedPodsResponse {
            waiting: request.pods.iter().filter(is_starting).cloned().collect(),
            ..Default::default()
        }
    }
}
