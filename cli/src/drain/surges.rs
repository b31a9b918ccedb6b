//! Printing the progress of surges, and ending them when a drain stops early.
//!
//! In a surge, a pod is isolated: it is taken out of its ReplicaSet and goes on serving, while the ReplicaSet starts a
//! replacement. A drain that gives up must not leave pods isolated, so it calls `EndSurges`.

use std::{collections::BTreeMap, time::Duration};

use offramp::drain::v1::{DrainTarget, EndSurgesRequest, SurgeState, SurgedPod};
use offramp::{ErrorReason, client::DrainClient};

use super::ProgressPrinter;
use crate::blockers;

/// Long enough for a patch that waits for a webhook.
const END_SURGES_DEADLINE: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(super) struct Surges {
    /// The latest state of each surge, by the pod's `NS/NAME`.
    by_pod: BTreeMap<String, SurgedPod>,
    /// A pod may have been isolated, whether or not a message has said so.
    pub may_be_open: bool,
}

impl Surges {
    pub(super) fn print_changes(&mut self, surges: &[SurgedPod], progress: &ProgressPrinter) {
        for surge in surges {
            let pod = surge.pod.clone().unwrap_or_default();
            let pod = format!("{}/{}", pod.namespace, pod.name);
            let why = &surge.why;
            let before = self.by_pod.insert(pod.clone(), surge.clone());
            if before.is_some_and(|before| before.state == surge.state) {
                continue;
            }
            self.may_be_open |= surge.state() == SurgeState::Isolated;
            progress.line(&match surge.state() {
                SurgeState::Isolated => {
                    format!("pod {pod} surges: it serves on while its replacement starts")
                }
                SurgeState::Replaced => format!("pod {pod} has been replaced"),
                SurgeState::CutShort if !why.is_empty() => {
                    format!("pod {pod} no longer surges: {why}")
                }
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
        self.by_pod.values().cloned().collect()
    }

    /// The drain's own outcome is what the command reports, so a failure here is only printed.
    pub(super) async fn end(
        &mut self,
        target: &DrainTarget,
        client: &DrainClient,
        progress: &ProgressPrinter,
    ) {
        progress.status(&format!("node/{}: ending its surges", target.node));
        let request = EndSurgesRequest {
            target: Some(target.clone()),
        };
        match client.end_surges(request, END_SURGES_DEADLINE).await {
            Ok(answer) => {
                self.print_changes(&answer.surges, progress);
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
