//! Telling the user of surges, and winding them up when a drain stops early.

use std::collections::BTreeMap;

use offramp::ErrorReason;
use offramp::drain::v1::{DrainTarget, SurgeState, SurgedPod};

use super::{Progress, backend::Backend};
use crate::blockers;

#[derive(Default)]
pub(super) struct Surges {
    /// By pod.
    told: BTreeMap<String, SurgedPod>,
    /// A pod may have been isolated, whether or not a message has said so.
    pub may_be_open: bool,
}

impl Surges {
    pub(super) fn tell(&mut self, surges: &[SurgedPod], progress: &Progress) {
        for surge in surges {
            let pod = surge.pod.clone().unwrap_or_default();
            let (pod, why) = (format!("{}/{}", pod.namespace, pod.name), &surge.why);
            let before = self.told.insert(pod.clone(), surge.clone());
            if before.is_some_and(|before| before.state == surge.state) {
                continue;
            }
            self.may_be_open |= surge.state() == SurgeState::Isolated;
            progress.line(&match surge.state() {
                SurgeState::Isolated => {
                    format!("pod {pod} surges: it serves on while its replacement starts")
                }
                SurgeState::Replaced => format!("pod {pod} has been replaced"),
                SurgeState::CutShort => {
                    format!("pod {pod} left before its replacement was seen Ready")
                }
                SurgeState::Undone if why.is_empty() => {
                    format!("pod {pod} is back in its ReplicaSet")
                }
                SurgeState::Undone => format!("pod {pod} is back in its ReplicaSet: {why}"),
                SurgeState::Skipped => format!("pod {pod} could not surge: {why}"),
                SurgeState::Unspecified => continue,
            });
        }
    }

    pub(super) fn latest(&self) -> Vec<SurgedPod> {
        self.told.values().cloned().collect()
    }

    /// The drain's own outcome is what the command reports, so a failure here is only printed.
    pub(super) async fn end(
        &mut self,
        target: &DrainTarget,
        backend: &Backend,
        progress: &Progress,
    ) {
        progress.status(&format!("node/{}: ending its surges", target.node));
        match backend.end_surges(target.clone()).await {
            Ok(answer) => {
                self.tell(&answer.surges, progress);
                if !answer.blockers.is_empty() {
                    progress.line("Not every surge could be ended. Drain the Node again to carry on.");
                    progress.write(|page| blockers::render(page, &answer.blockers, answer.blocker_count as usize, None));
                }
            }
            Err(failure) if failure.reason == ErrorReason::NodeNotFound => {}
            Err(failure) => progress.line(&format!(
                "Pods on node/{} may still be isolated: {failure}. Drain the Node again to carry on.",
                target.node
            )),
        }
    }
}
