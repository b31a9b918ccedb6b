//! A request that a webhook, a policy or a quota would refuse, in words and with remedies.
//!
//! Only the owner of a webhook or a workload can repair it. So the first remedy is the narrowest command that lets the
//! request pass, and says what that gives up.

use offramp::scale_planner::v1::{Cause, Finding, Severity};
use offramp::{BlockerReason, ObjectRef, text};
use offramp_disruption::remedies::{Exempt, Exemption, Reader, Remedy};
use offramp_disruption::webhook::DownWebhook;
use offramp_kinds::refusal::Rejecter;

use super::{MAX_FINDING_TEXT_BYTES, MAX_NODES_IN_FINDING, Reporter};
use crate::snapshot::Guard;
use crate::trouble::{Denial, Ground};
use crate::{NodeId, Rejection, Request};

impl Reporter<'_> {
    /// Adds the refusals that are no running pod's, and so no trouble: an empty Node's cordon, and a finished pod's
    /// eviction. Returns the Nodes that they block.
    pub fn add_other_denials(&self, findings: &mut Vec<Finding>, nodes: &[NodeId]) -> Vec<NodeId> {
        let model = self.model;
        let mut blocked = Vec::new();
        for &node in nodes {
            let name = model.node_name(node).to_owned();
            let mut named_in = Vec::new();
            for denial in model.other_denials(node) {
                let (severity, cause, reason) = self.classify_denial(denial);
                let workload = self
                    .filed_under(denial)
                    .unwrap_or_else(|| ObjectRef::named("Node", &name));
                let is_it = |it: &Finding| {
                    (it.severity(), it.cause(), it.workload.as_ref())
                        == (severity, cause, Some(&workload))
                };
                let at = findings.iter().position(is_it).unwrap_or(findings.len());
                if at == findings.len() {
                    findings.push(Finding {
                        severity: severity.into(),
                        cause: cause.into(),
                        reason: reason.into(),
                        workload: Some(workload),
                        related: self.related_to_denial(denial),
                        message: self.denial_message(denial),
                        remedy: text::clip(&self.denial_remedy(denial), MAX_FINDING_TEXT_BYTES),
                        doubt: self.denial_doubts(denial).join(" "),
                        ..Finding::default()
                    });
                }
                if !named_in.contains(&at) {
                    named_in.push(at);
                    let finding = &mut findings[at];
                    finding.node_count += 1;
                    finding.nodes.push(name.clone());
                    finding.nodes.sort();
                    finding.nodes.truncate(MAX_NODES_IN_FINDING);
                }
                blocked.extend((severity == Severity::Blocks).then_some(node));
            }
        }
        blocked
    }

    pub(super) fn classify_denial(&self, denial: Denial) -> (Severity, Cause, BlockerReason) {
        use {BlockerReason as Reason, Request::*};
        let (cause, reason) = match denial.request {
            Cordon => (Cause::PatchRefused, Reason::PatchRefused),
            Join => (Cause::NoRoom, Reason::Unspecified),
            Eviction => (Cause::EvictionRefused, Reason::EvictionRefused),
            Deletion | Status => (Cause::StuckTerminating, Reason::PodStuckTerminating),
            Update => (Cause::StuckTerminating, Reason::Finalizer),
            Creation | Binding => (Cause::ReplacementRefused, Reason::ReplacementRefused),
            BudgetStatus => (Cause::BudgetNeverAllows, Reason::BudgetNeverAllows),
            Attachment | AttachmentUpdate | AttachmentStatus | Detachment | NodeStatus => {
                (Cause::VolumeAttached, Reason::VolumeAttached)
            }
        };
        let severity = if denial.blocks {
            Severity::Blocks
        } else {
            Severity::Hurts
        };
        (
            severity,
            if self.is_down(denial) {
                Cause::WebhookDown
            } else {
                cause
            },
            reason,
        )
    }

    /// None if it is filed under the pod's workload. A guard that would fail every workload alike is one finding.
    pub(super) fn filed_under(&self, denial: Denial) -> Option<ObjectRef> {
        let guard = self.guard(denial)?;
        match denial.ground {
            Ground::LastPod => None,
            _ if self.is_down(denial) => Some(guard.service().unwrap_or(&guard.object).clone()),
            Ground::Untried | Ground::Validation if denial.request == Request::Eviction => {
                Some(guard.object.clone())
            }
            _ => (!denial.request.is_namespaced()).then(|| guard.object.clone()),
        }
    }

    pub(super) fn related_to_denial(&self, denial: Denial) -> Vec<ObjectRef> {
        Vec::from_iter(self.guard(denial).map(|it| it.object.clone()))
    }

    pub(super) fn denial_message(&self, denial: Denial) -> String {
        let requests = denial.request.words();
        let guard = self.guard(denial).map(name_of).unwrap_or_default();
        let down = |how: &str| {
            format!("{guard} {how}, and as it fails closed, the API server refuses {requests}")
        };
        let quote = |id: usize| {
            let words = &self.model.snapshot.admission.rejections[id].0.message;
            text::escape_backticks(words)
        };
        match denial.ground {
            Ground::Answer(id) => format!(
                "the API server refuses {requests} in a dry run: {}",
                quote(id)
            ),
            Ground::NoService => down("calls a Service that does not exist"),
            Ground::NoReadyPod => down("has no Ready pod"),
            Ground::SilentElsewhere(id) => format!("{}: {}", down("does not answer"), quote(id)),
            Ground::LastPod => format!(
                "{guard} would have no pod left, and as it fails closed, the API server would refuse {requests}, \
                 so that it could not come back"
            ),
            Ground::Validation => format!("{guard} denies {requests}"),
            Ground::Untried => format!("{guard} has a say in {requests}, which check does not try"),
        }
    }

    pub(super) fn denial_doubts(&self, denial: Denial) -> Vec<&'static str> {
        use Request::*;
        let Denial {
            request, ground, ..
        } = denial;
        let guard = self.guard(denial);
        let rejection = self.rejection(denial);
        let may_depend_on_caller = rejection.is_some_and(|it| match it.by {
            Rejecter::Webhook(_) | Rejecter::Other => true,
            Rejecter::Binding(_) | Rejecter::SilentWebhook(_) => {
                guard.is_none_or(|it| it.looks_at_caller)
            }
            Rejecter::PodSecurity | Rejecter::Quota(_) => false,
        });
        let down = denial.guard.and_then(|it| self.model.denials.down[it]);
        let has_pods = guard.is_some_and(|it| it.service().is_some())
            && matches!(down, Some(Ground::SilentElsewhere(_)));
        let is_only_silent =
            matches!(ground, Ground::SilentElsewhere(_)) || (has_pods && self.is_down(denial));
        let is_untried = ground == Ground::Untried;
        let doubts = [
            (
                is_untried,
                "If it refuses them, or fails closed and is down, this blocks.",
            ),
            (
                is_untried && request == Eviction,
                "To ask it, use drain --dry-run=server.",
            ),
            (
                !denial.is_sure && !is_untried,
                "Its conditions may spare this request.",
            ),
            (
                !denial.blocks && !is_untried,
                "If they do not, this blocks.",
            ),
            (
                may_depend_on_caller && !request.is_the_drains(),
                "The answer may depend on who asks, and the real request has another sender.",
            ),
            (
                rejection.is_some_and(|it| it.is_of_a_copy),
                "A copy of a running pod was tried, and its owner may make another.",
            ),
            (
                is_only_silent,
                "The webhook may have been slow, or down only for a moment.",
            ),
            (
                ground == Ground::LastPod && matches!(request, Creation | Binding),
                "The replacement may get through in the moment before the old pod stops answering.",
            ),
            (
                Request::OF_VOLUMES.contains(&request),
                "Not every kind of volume is attached to its Node.",
            ),
            (
                request == BudgetStatus,
                "The budget may allow enough evictions as it stands.",
            ),
        ];
        let doubts = doubts.into_iter();
        doubts
            .filter_map(|(applies, doubt)| applies.then_some(doubt))
            .collect()
    }

    pub(super) fn denial_remedy(&self, denial: Denial) -> String {
        Reader::AtWorkloadCluster.offer(&self.ways_past(denial))
    }

    pub(super) fn ways_past(&self, denial: Denial) -> Vec<Remedy> {
        match self.guard(denial) {
            Some(guard) if self.is_down(denial) => self.down_webhook(guard).remedies(),
            _ => self.denial_remedies(denial),
        }
    }

    pub(super) fn denial_remedies(&self, denial: Denial) -> Vec<Remedy> {
        let snapshot = self.model.snapshot;
        let namespace = denial
            .identity
            .map_or("", |it| &snapshot.identities[it].namespace);
        let exempt = |guards: &[&Guard]| {
            let place = |it: &&Guard| {
                (
                    it.object.clone(),
                    it.server.as_ref().map(|_| it.name.clone()),
                )
            };
            Remedy::Exempt(Exemption {
                exempt: match denial.request.is_namespaced() {
                    true => Exempt::Namespace(namespace.to_owned()),
                    false => Exempt::Resource(denial.request.resource()),
                },
                from: guards.iter().map(place).collect(),
            })
        };
        match (self.guard(denial), self.model.rejecter(&denial)) {
            (Some(guard), _) if denial.ground == Ground::Untried => {
                vec![Remedy::Inspect(guard.object.clone())]
            }
            // The pod serves each of these, so the next would refuse in the place of the first.
            (Some(guard), _) if denial.ground == Ground::LastPod => {
                let guards = snapshot.admission.guards.iter();
                let served = guards.filter(|it| it.fails_closed && it.server == guard.server);
                vec![exempt(&Vec::from_iter(served))]
            }
            (Some(guard), _) => vec![exempt(&[guard]), Remedy::SatisfyAdmission],
            (None, Some(Rejecter::Quota(quota))) => {
                let admission = &snapshot.admission;
                let all = admission.by_quotas.get(namespace).into_iter().flatten();
                let all = all.filter_map(|it| admission.rejections[*it].0.by.quota());
                vec![crate::quota::raise(namespace, quota, all)]
            }
            (None, Some(Rejecter::PodSecurity)) => {
                vec![
                    Remedy::LiftPodSecurity(namespace.to_owned()),
                    Remedy::SatisfyAdmission,
                ]
            }
            (None, _) => vec![Remedy::SatisfyAdmission],
        }
    }

    fn down_webhook(&self, guard: &Guard) -> DownWebhook {
        let admission = &self.model.snapshot.admission;
        let all = admission.guards.iter().zip(&self.model.denials.down);
        let alike = all.filter(|(it, down)| {
            down.is_some()
                && it.fails_closed
                && (it.server == guard.server || it.object == guard.object)
        });
        let others = alike.filter(|(it, _)| (&it.object, &it.name) != (&guard.object, &guard.name));
        DownWebhook {
            name: guard.name.clone(),
            configurations: vec![guard.object.clone()],
            service: guard.service().cloned(),
            down_with_it: others
                .map(|(it, _)| (it.object.clone(), it.name.clone()))
                .collect(),
        }
    }

    fn guard(&self, denial: Denial) -> Option<&Guard> {
        denial
            .guard
            .map(|it| &self.model.snapshot.admission.guards[it])
    }

    pub(super) fn rejection(&self, denial: Denial) -> Option<&Rejection> {
        match denial.ground {
            Ground::Answer(id) => Some(&self.model.snapshot.admission.rejections[id].0),
            _ => None,
        }
    }

    fn is_down(&self, denial: Denial) -> bool {
        match denial.ground {
            Ground::Answer(_) => matches!(
                self.model.rejecter(&denial),
                Some(Rejecter::SilentWebhook(_))
            ),
            Ground::NoService
            | Ground::NoReadyPod
            | Ground::SilentElsewhere(_)
            | Ground::LastPod => true,
            Ground::Validation | Ground::Untried => false,
        }
    }
}

fn name_of(guard: &Guard) -> String {
    match guard.server {
        Some(_) => format!("the webhook {}", text::escape_backticks(&guard.name)),
        None => guard.object.to_string(),
    }
}
