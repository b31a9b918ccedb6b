//! What has become of the drain's own requests, in the server's words where it said any.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use offramp::drain::v1::RemovalMethod;
use offramp::{Blocker, BlockerReason, ObjectRef};
use offramp_kinds::{api::DO_WHAT_ADMISSION_ASKS, patience, reference, time};

use super::{Explainer, Waiting};
use crate::decide::{Answered, NodeChange, Reply, ReplyKind};
use crate::request::Policy;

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

fn name_of(change: NodeChange) -> &'static str {
    match change {
        NodeChange::Cordon => "the cordon",
        NodeChange::MarkOutOfService => "the out-of-service taint",
        NodeChange::LeaveLoadBalancers => "the label for load balancers",
        NodeChange::Close => "the taint for DaemonSets",
    }
}

/// For a change to the Node that admission did not let through.
pub(crate) fn refused_change(
    node: ObjectRef,
    change: NodeChange,
    reply: &Reply,
    policy: &Policy,
) -> Waiting {
    let message = format!("{} is refused: {}", name_of(change), reply.message);
    let mut blocker = Blocker::passing(BlockerReason::PatchRefused, node, message);
    blocker.waiting_can_help = reply.webhook.is_some() || reply.kind == ReplyKind::Deferred;
    let mut waiting = Waiting::from(with_way_past(blocker, reply, policy));
    if reply.webhook.is_some() {
        waiting.limit = Some(patience::WEBHOOK_DOWN);
    }
    waiting
}

/// Adds the remedy for what admission said.
fn with_way_past(blocker: Blocker, reply: &Reply, policy: &Policy) -> Blocker {
    match &reply.webhook {
        Some(webhook) => blocker
            .with_causes(webhook.configurations.clone())
            .with_remedy(policy.reader().offer(&webhook.remedies())),
        None => blocker.with_remedy(DO_WHAT_ADMISSION_ASKS),
    }
}

impl Explainer<'_> {
    pub(super) fn node_change(&self, change: NodeChange) -> Waiting {
        let (node, what) = (reference(&*self.observed.node), name_of(change));
        let write = self.memory.node_write.as_ref();
        let since = write.map(|write| time::to_proto(write.since));
        if let Some((_, reply)) = self.memory.node_refusal() {
            let mut waiting = refused_change(node, change, reply, self.policy);
            waiting.blocker.since = since;
            return waiting;
        }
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
        blocker.with_since(since).into()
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
        self.reply(object, last.method, &last.reply)
    }

    /// For a pod past its grace period, whose deletion admission refuses. It refuses the kubelet's and a forced one alike.
    pub(super) fn refused_end(&self, pod: &Pod, reply: &Reply) -> Blocker {
        let message = format!(
            "its grace period is over, and its deletion is refused: {}",
            reply.message
        );
        let blocker = Blocker::lasting(BlockerReason::PodStuckTerminating, reference(pod), message);
        with_way_past(blocker, reply, self.policy)
    }

    /// Adds what was said to the request for a pod that its budget holds, if it was more than the budget's no.
    pub(super) fn with_reply(&self, pod: &Pod, held: Blocker) -> Blocker {
        let Some(Answered { method, reply, .. }) = self.memory.last_answer(pod) else {
            return held;
        };
        // A deletion does not ask the budget. A denial outlasts a budget that is only spent, but is no news from an
        // operator that is moving the pod.
        let is_deletion = *method == RemovalMethod::BudgetOverridden;
        let is_graver = match reply.kind {
            ReplyKind::Forbidden | ReplyKind::Unanswered => true,
            ReplyKind::Denied => is_deletion || held.reason() == BlockerReason::BudgetSpent,
            _ => reply.webhook.is_some() && (is_deletion || held.waiting_can_help),
        };
        match reply.kind {
            _ if is_graver => self.reply(reference(pod), *method, reply),
            ReplyKind::Deferred
            | ReplyKind::ServerUnavailable
            | ReplyKind::Denied
            | ReplyKind::NotThere => {
                held.with_addition(&format!("; the eviction is refused: {}", reply.message))
            }
            _ => held,
        }
    }

    pub(crate) fn reply(&self, pod: ObjectRef, method: RemovalMethod, reply: &Reply) -> Blocker {
        use BlockerReason::{BudgetSpent, EvictionRefused, MissingPermission};
        let words = &reply.message;
        let what = match method {
            RemovalMethod::BudgetOverridden | RemovalMethod::Fenced => "the deletion",
            _ => "the eviction",
        };
        let refused = format!("{what} is refused: {words}");
        let for_now = |pod, message: &str| Blocker::passing(EvictionRefused, pod, message);
        if reply.webhook.is_some() {
            return with_way_past(for_now(pod, &refused), reply, self.policy);
        }
        match reply.kind {
            ReplyKind::Accepted => for_now(pod, &format!("{what} was accepted, but the pod has not begun to stop"))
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
            ReplyKind::Denied => Blocker::lasting(EvictionRefused, pod, refused).with_remedy(DO_WHAT_ADMISSION_ASKS),
            ReplyKind::Unanswered => failing(pod, &format!("the request to remove the pod has not been answered: {words}")),
        }
    }
}
