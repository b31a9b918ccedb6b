//! What has become of the drain's own requests, in the server's words where it said any.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_kinds::{reference, time};

use super::{Explainer, OPERATOR_PATIENCE, add_to_message};
use crate::decide::{NodeChange, Reply, ReplyKind};

/// How long a watch may take to show what a reply has said.
const WATCH_LAG: Duration = Duration::from_secs(3);
const UNANSWERED_YET: &str = "the request to remove the pod has not been answered yet";
const CHECK_THE_SERVER: &str =
    "If this lasts, check the cluster's API server and its admission webhooks.";

pub(crate) fn pending(object: ObjectRef, message: &str) -> Blocker {
    Blocker::passing(BlockerReason::RequestPending, object, message)
        .with_remedy("Wait. An admission webhook may take 30 seconds.")
}

/// Says that the drain itself cannot act. Its health is judged from its blockers, so without this one a drain whose
/// other blockers name only budgets would count as working.
pub(crate) fn failing(object: ObjectRef, message: &str) -> Blocker {
    Blocker::passing(BlockerReason::ServiceFailing, object, message).with_remedy(CHECK_THE_SERVER)
}

impl Explainer<'_> {
    pub(super) fn node_change(&self, change: NodeChange) -> Blocker {
        let node = reference(&*self.observed.node);
        let what = match change {
            NodeChange::Cordon => "the cordon",
            NodeChange::MarkOutOfService => "the out-of-service taint",
            NodeChange::LeaveLoadBalancers => "the label for load balancers",
        };
        let write = self.memory.node_write.as_ref();
        let blocker = match write.map(|write| (&write.error, write.replies)) {
            Some((Some(error), _)) => failing(node, error),
            // The patch is repeated only after the watch has had time to show it. So a second reply means that the
            // first patch had no effect.
            Some((None, 2..)) => failing(
                node,
                &format!("{what} was accepted, but the Node does not show it"),
            ),
            _ => pending(node, &format!("{what} has not taken effect yet")),
        };
        blocker.with_since(write.map(|write| time::to_proto(write.since)))
    }

    /// For a pod that nothing but the request itself stands in the way of.
    pub(super) fn request(&self, pod: &Pod) -> Blocker {
        let object = reference(pod);
        // What a budget said to a signal no longer holds once the budget allows.
        let requests = self.memory.requests_for(pod);
        let last = requests.last.as_ref();
        let last = last.filter(|it| !(it.was_signal && it.reply.kind == ReplyKind::HeldByBudget));
        let Some(last) = last else {
            return pending(object, UNANSWERED_YET)
                .with_since(requests.under_way.map(time::to_proto));
        };
        let is_settled = matches!(last.reply.kind, ReplyKind::Accepted | ReplyKind::NotThere);
        if is_settled && requests.replies == 1 && time::elapsed(last.time, self.now) < WATCH_LAG {
            let message = "the pod is about to stop";
            return Blocker::passing(BlockerReason::PodTerminating, object, message)
                .with_remedy("Wait.");
        }
        self.reply(object, &last.reply)
    }

    /// Adds what was said to the request for a pod that its budget holds, if it was more than the budget's no.
    pub(super) fn with_reply(&self, pod: &Pod, held: Blocker) -> Blocker {
        let Some(reply) = self.memory.last_answer(pod).map(|last| &last.reply) else {
            return held;
        };
        match reply.kind {
            ReplyKind::Forbidden | ReplyKind::Unanswered => self.reply(reference(pod), reply),
            ReplyKind::Deferred
            | ReplyKind::ServerUnavailable
            | ReplyKind::Denied
            | ReplyKind::NotThere => add_to_message(
                held,
                &format!("; the eviction is refused: {}", reply.message),
            ),
            ReplyKind::Accepted | ReplyKind::HeldByBudget | ReplyKind::NamespaceTerminating => held,
        }
    }

    pub(crate) fn reply(&self, pod: ObjectRef, reply: &Reply) -> Blocker {
        use BlockerReason::{BudgetSpent, EvictionRefused, MissingPermission};
        let words = &reply.message;
        let refused = format!("the eviction is refused: {words}");
        let for_now = |pod, message: &str| Blocker {
            waiting_can_help: self.memory.evicting_time < OPERATOR_PATIENCE,
            ..Blocker::passing(EvictionRefused, pod, message)
        };
        match reply.kind {
            ReplyKind::Accepted => for_now(pod, "the eviction was accepted, but the pod has not begun to stop")
                .with_remedy("Wait; it is sent again. If this lasts, look for a webhook that holds evictions back."),
            ReplyKind::NotThere | ReplyKind::Deferred | ReplyKind::ServerUnavailable => for_now(pod, &refused)
                .with_remedy("Wait; it is sent again. If this lasts, check the webhook that the message names, or its operator."),
            ReplyKind::HeldByBudget => Blocker::passing(BudgetSpent, pod, words)
                .with_remedy("Wait for a replacement to become Ready, or loosen the budget."),
            ReplyKind::NamespaceTerminating => {
                Blocker::passing(EvictionRefused, pod, "its namespace is being deleted, which removes the pod")
                    .with_remedy("If this lasts, read the namespace's conditions.")
            }
            ReplyKind::Forbidden => Blocker::lasting(MissingPermission, pod, words)
                .with_remedy("Grant that right, with a Role or ClusterRole, to the user that is named."),
            ReplyKind::Denied => Blocker::lasting(EvictionRefused, pod, refused)
                .with_remedy("Do what the message asks, or check the admission policy or webhook that it names."),
            ReplyKind::Unanswered => failing(pod, &format!("the request to remove the pod has not been answered: {words}")),
        }
    }
}
