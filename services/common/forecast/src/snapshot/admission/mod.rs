//! What may refuse a request that a move needs, and what the API server answered when it was asked in a rehearsal.

mod cel;
mod guards;
mod requests;

use std::collections::HashMap;

pub(crate) use guards::Guard;
use k8s_openapi::api::core::v1::Service;
use offramp::ObjectRef;
use offramp_disruption::selector;
use offramp_kinds::reference;
use offramp_kinds::refusal::Rejecter;
pub(crate) use requests::Attempt;
pub use requests::Request;

use super::{Selection, Snapshot};

#[derive(Default)]
pub(crate) struct Admission {
    pub guards: Vec<Guard>,
    /// Each Service that a webhook calls, and the selection of its pods if it has a selector.
    pub backends: HashMap<ObjectRef, Option<usize>>,
    /// Every cluster has a Service, so without one the Services have not been read.
    pub has_services: bool,
    /// An index into `rejections`, or None if the request was admitted.
    pub answers: HashMap<(Subject, Request), Option<usize>>,
    /// Each with the guard that it names.
    pub rejections: Vec<(Rejection, Option<usize>)>,
    /// By namespace: the indexes of the rejections by its quotas.
    pub by_quotas: HashMap<String, Vec<usize>>,
}

/// What one dry run stands for. The numbers are indexes into the snapshot's tables.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// The pods of one owner that have this revision. An old ReplicaSet replaces its pods from its own template.
    Revision(usize, Option<String>),
    /// The pods of one identity that have no owner.
    BarePods(usize),
    Node(String),
}

/// A request to send as a dry run.
#[derive(Clone, Debug)]
pub struct Probe {
    pub request: Request,
    /// The Node, or one of the workload's pods.
    pub object: ObjectRef,
    /// For people: what it stands for.
    pub about: ObjectRef,
    pub(crate) subject: Subject,
    /// Those that may be asked about it.
    pub(crate) guards: Vec<usize>,
}

/// The API server's no to a dry run.
#[derive(Debug, PartialEq)]
pub struct Rejection {
    pub by: Rejecter,
    /// For people: the API server's words.
    pub message: String,
    /// A running pod was copied for want of a template, with all that admission had once added to it.
    pub is_of_a_copy: bool,
}

impl Snapshot {
    /// Takes the API server's answer to a probe: None if it admitted the request.
    pub fn add_answer(&mut self, probe: Probe, rejection: Option<Rejection>) {
        let admission = &mut self.admission;
        let index = rejection.map(|rejection| {
            let guard = admission.guard_named(&rejection.by, &probe.guards);
            if let Rejecter::Quota(_) = rejection.by {
                let of_namespace = admission
                    .by_quotas
                    .entry(probe.object.namespace)
                    .or_default();
                of_namespace.push(admission.rejections.len());
            }
            admission.rejections.push((rejection, guard));
            admission.rejections.len() - 1
        });
        admission
            .answers
            .insert((probe.subject, probe.request), index);
    }

    pub(super) fn keep_if_a_webhook_calls(&mut self, service: &Service) {
        self.admission.has_services = true;
        let name = reference(service);
        if self
            .admission
            .guards
            .iter()
            .any(|guard| guard.service() == Some(&name))
        {
            let selection = selector::of_service(service)
                .map(|(_, it)| Selection::in_namespace(&name.namespace, it));
            let selection = selection.map(|it| self.selections.intern(it));
            self.admission.backends.insert(name, selection);
        }
    }
}

impl Admission {
    /// A webhook's name is unique only within its configuration, so the `likely` ones come first. A mutation can bring
    /// others into play.
    fn guard_named(&self, rejecter: &Rejecter, likely: &[usize]) -> Option<usize> {
        let is_it = |id: &usize| {
            let guard = &self.guards[*id];
            match rejecter {
                Rejecter::SilentWebhook(name) => guard.name == *name && guard.fails_closed,
                Rejecter::Webhook(name) => guard.name == *name && guard.server.is_some(),
                Rejecter::Binding(name) => guard.name == *name && guard.server.is_none(),
                Rejecter::PodSecurity | Rejecter::Quota(_) | Rejecter::Other => false,
            }
        };
        let namesakes: Vec<_> = (0..self.guards.len()).filter(is_it).collect();
        let only = namesakes.first().filter(|_| namesakes.len() == 1);
        likely.iter().find(|id| is_it(id)).or(only).copied()
    }
}
