//! Which of the requests that a move needs would be refused, and which a rehearsal should ask about.
//!
//! The API server's answer counts wherever there is one. Otherwise a request is refused if a webhook that fails closed
//! and is down intercepts it, or a policy that is sure to deny it.

use std::collections::{BTreeSet, HashMap, HashSet};

use offramp::ObjectRef;
use offramp_disruption::{Labels, pod};
use offramp_kinds::{capi::DrainBehavior, marks::surge, refusal::Rejecter};

use super::Model;
use crate::snapshot::{Attempt, Guard, Health, Subject};
use crate::trouble::{Denial, Ground};
use crate::{NodeId, PodId, Probe, Request};

const STATEFUL_REVISION: &str = "controller-revision-hash";
static NO_LABELS: Labels = Labels::new();

#[derive(Default)]
pub(crate) struct Denials {
    /// By guard: why it is taken to be down.
    pub down: Vec<Option<Ground>>,
    /// By selection: the webhooks that fail closed, and that those pods serve.
    served: HashMap<usize, Vec<usize>>,
    /// Indexes into `lists`. A pod that nothing refuses has no entry.
    by_pod: HashMap<PodId, usize>,
    lists: Vec<Vec<Denial>>,
    by_node: HashMap<NodeId, Vec<Denial>>,
    /// Of the eviction of its finished pods.
    of_finished: HashMap<NodeId, Vec<Denial>>,
}

impl Model<'_> {
    /// Fills in `denials`, from the rest of the model and from the Nodes and identities of finished pods.
    pub(super) fn with_denials(mut self, finished: &BTreeSet<(NodeId, usize)>) -> Self {
        let admission = &self.snapshot.admission;
        if admission.guards.is_empty() && admission.rejections.is_empty() {
            return self;
        }
        let down: Vec<_> = admission
            .guards
            .iter()
            .map(|it| self.why_down(it))
            .collect();
        let mut denials = Denials::default();
        for (id, guard) in admission.guards.iter().enumerate() {
            if let Some(selection) = self.backends(guard).filter(|_| guard.fails_closed) {
                denials.served.entry(selection).or_default().push(id);
            }
        }
        // Replicas fare alike, so each kind of pod is judged once.
        let mut judged = HashMap::new();
        for node in 0..self.node_count() {
            let subject = Subject::Node(self.node_name(node).to_owned());
            let requests = self.requests_of_node(node);
            let found = self.judge(
                &subject,
                requests.map(|it| self.node_attempt(it, node)),
                &down,
            );
            denials
                .by_node
                .extend((!found.is_empty()).then_some((node, found)));
            for pod in self.leavers(node) {
                let trimmed = self.pods[pod].trimmed;
                let key = (trimmed.identity, trimmed.owner, self.requests_of_pod(pod));
                let list = *judged.entry(key).or_insert_with_key(|(_, _, requests)| {
                    let attempts = requests
                        .iter()
                        .map(|it| self.attempt(*it, trimmed.identity));
                    denials
                        .lists
                        .push(self.judge(&self.subject(pod), attempts, &down));
                    denials.lists.len() - 1
                });
                denials
                    .by_pod
                    .extend((!denials.lists[list].is_empty()).then_some((pod, list)));
            }
        }
        for &(node, identity) in finished {
            let eviction = [self.attempt(Request::Eviction, identity)].into_iter();
            let found = self.judge(&Subject::BarePods(identity), eviction, &down);
            denials.of_finished.entry(node).or_default().extend(found);
        }
        self.denials = Denials { down, ..denials };
        self
    }

    /// The dry runs that a rehearsal of these Nodes sends: one creation for each workload, and any other request only
    /// where a webhook or policy may have a say in it.
    ///
    /// Most refusals hold for a whole namespace. So in case time runs out, the namespaces take turns.
    pub fn probes(&self, nodes: &[NodeId]) -> Vec<Probe> {
        let mut probes = Vec::new();
        let mut add = |attempt: Attempt, subject: &Subject, object: ObjectRef, about: ObjectRef| {
            let guards = self.snapshot.admission.guards.iter().enumerate();
            let guards = guards.filter(|(_, it)| it.intercepts(&attempt) != Some(false));
            let guards: Vec<_> = guards.map(|(id, _)| id).collect();
            let request = attempt.request;
            if request == Request::Creation || (request.can_be_rehearsed() && !guards.is_empty()) {
                let subject = subject.clone();
                probes.push(Probe {
                    request,
                    object,
                    about,
                    subject,
                    guards,
                });
            }
        };
        let mut seen = HashSet::new();
        for &node in nodes {
            let object = ObjectRef::named("Node", self.node_name(node));
            let subject = Subject::Node(object.name.clone());
            for request in self.requests_of_node(node) {
                add(
                    self.node_attempt(request, node),
                    &subject,
                    object.clone(),
                    object.clone(),
                );
            }
            for pod in self.leavers(node) {
                let subject = self.subject(pod);
                for request in self.requests_of_pod(pod) {
                    if seen.insert((subject.clone(), request)) {
                        let about = self
                            .owner(pod)
                            .map_or_else(|| self.pod_ref(pod), |it| it.workload.clone());
                        add(
                            self.attempt(request, self.pods[pod].trimmed.identity),
                            &subject,
                            self.pod_ref(pod),
                            about,
                        );
                    }
                }
            }
        }
        let mut turns = HashMap::<_, usize>::new();
        let with_turn = |probe: Probe| {
            let turn = turns
                .entry((probe.object.namespace.clone(), probe.request))
                .or_default();
            *turn += 1;
            (*turn, probe)
        };
        let mut probes: Vec<_> = probes.into_iter().map(with_turn).collect();
        probes.sort_by_key(|(turn, probe)| (*turn, probe.request != Request::Creation));
        probes.into_iter().map(|(_, probe)| probe).collect()
    }

    /// What would keep the pod from leaving, or its replacement from serving.
    pub(crate) fn denials_of_move(&self, pod: PodId) -> impl Iterator<Item = Denial> {
        let is_job = self.owner(pod).is_some_and(|it| it.workload.kind == "Job");
        let own = self
            .denials_of(pod)
            .filter(move |it| !self.is_only_full(it) && (is_job || it.request != Request::Update));
        let node = self.pods[pod].home.into_iter();
        own.chain(node.flat_map(|node| self.denials_of_node(node)))
    }

    /// Those that the move of no running pod on the Node shows.
    pub(crate) fn other_denials(&self, node: NodeId) -> impl Iterator<Item = Denial> {
        let moves = self.leavers(node).flat_map(|pod| self.denials_of_move(pod));
        let shown: HashSet<_> = moves.map(|it| (it.request, it.guard)).collect();
        let of_finished = self.denials.of_finished.get(&node).into_iter().flatten();
        let all = self.denials_of_node(node).chain(of_finished.copied());
        all.filter(move |it| !shown.contains(&(it.request, it.guard)))
    }

    fn denials_of_node(&self, node: NodeId) -> impl Iterator<Item = Denial> {
        self.denials
            .by_node
            .get(&node)
            .into_iter()
            .flatten()
            .copied()
    }

    /// Why the workload cannot get one more pod, by a surge or as an added replica.
    pub(crate) fn why_no_extra_pod(&self, pod: PodId) -> Option<String> {
        self.why_refused(pod, &[Request::Creation, Request::Binding, Request::Status])
    }

    /// A surge also has to change the pod that it replaces.
    pub(super) fn why_no_surge(&self, pod: PodId) -> Option<String> {
        self.why_no_extra_pod(pod)
            .or_else(|| self.why_refused(pod, &[Request::Update]))
    }

    /// The pod is the last healthy one of this selection. Requests that fail while its webhook is down are sent again, so
    /// that blocks only if the webhook cannot come back: it intercepts its own replacement, or nothing replaces it.
    pub(crate) fn denial_of_return(&self, selection: usize, pod: PodId) -> Option<Denial> {
        use Request::*;
        let served = self.denials.served.get(&selection)?;
        let owner = self.owner(pod);
        let waits_for_deletion = owner.is_some_and(|it| it.workload.kind == "StatefulSet");
        let is_needed = |request: &Request| match request {
            _ if owner.is_none() => true,
            Deletion => waits_for_deletion,
            Eviction | Update | BudgetStatus => false,
            _ => true,
        };
        let requests: Vec<_> = self
            .requests_of_pod(pod)
            .into_iter()
            .filter(is_needed)
            .collect();
        let identity = self.pods[pod].trimmed.identity;
        let mut found = Vec::new();
        for &id in served {
            let guard = &self.snapshot.admission.guards[id];
            let denial = |request, is_sure| Denial {
                request,
                guard: Some(id),
                ground: Ground::LastPod,
                identity: Some(identity),
                is_sure,
                blocks: is_sure,
            };
            for &request in &requests {
                let intercepts = guard.intercepts(&self.attempt(request, identity));
                found.extend(
                    (intercepts != Some(false)).then(|| denial(request, intercepts.is_some())),
                );
            }
            found.extend(
                guard
                    .requests
                    .first()
                    .filter(|_| owner.is_none())
                    .map(|it| denial(*it, false)),
            );
        }
        found.into_iter().min_by_key(|it| !it.is_sure)
    }

    fn denials_of(&self, pod: PodId) -> impl Iterator<Item = Denial> {
        let list = self.denials.by_pod.get(&pod).into_iter();
        list.flat_map(|it| &self.denials.lists[*it]).copied()
    }

    fn why_refused(&self, pod: PodId, requests: &[Request]) -> Option<String> {
        let denial = self
            .denials_of(pod)
            .find(|it| it.blocks && requests.contains(&it.request))?;
        Some(match self.rejecter(&denial) {
            Some(Rejecter::Quota(quota)) => format!(
                "the ResourceQuota {} has no room for an extra pod",
                quota.name
            ),
            _ => format!("the API server refuses {}", denial.request.words()),
        })
    }

    /// None if the pod's replacement was not rehearsed, and otherwise what refuses its creation, if anything does.
    pub(crate) fn rehearsed_creation(&self, pod: PodId) -> Option<Option<Denial>> {
        self.snapshot
            .admission
            .answers
            .get(&(self.subject(pod), Request::Creation))?;
        let is_it =
            |it: &Denial| it.request == Request::Creation && matches!(it.ground, Ground::Answer(_));
        Some(self.denials_of(pod).find(is_it))
    }

    pub(crate) fn rejecter(&self, denial: &Denial) -> Option<&Rejecter> {
        match denial.ground {
            Ground::Answer(id) => Some(&self.snapshot.admission.rejections[id].0.by),
            _ => None,
        }
    }

    /// An eviction frees the share of the quota that the replacement needs.
    pub(crate) fn is_only_full(&self, denial: &Denial) -> bool {
        matches!(self.rejecter(denial), Some(Rejecter::Quota(quota)) if crate::quota::is_only_full(quota))
    }

    fn judge<'a>(
        &self,
        subject: &Subject,
        attempts: impl Iterator<Item = Attempt<'a>>,
        down: &[Option<Ground>],
    ) -> Vec<Denial> {
        let admission = &self.snapshot.admission;
        let mut denials = Vec::new();
        for attempt in attempts {
            let Attempt {
                request, identity, ..
            } = attempt;
            let answer = admission.answers.get(&(subject.clone(), request)).copied();
            let rejected = answer.flatten().map(|id| Denial {
                request,
                guard: admission.rejections[id].1,
                ground: Ground::Answer(id),
                identity,
                is_sure: true,
                blocks: true,
            });
            denials.extend(rejected);
            // The API server stops at the first refusal, and asks the quota last.
            let has_passed_all = answer.is_some()
                && rejected.is_none_or(|it| matches!(self.rejecter(&it), Some(Rejecter::Quota(_))));
            for (id, guard) in admission.guards.iter().enumerate() {
                let intercepts = guard.intercepts(&attempt);
                let may_differ = guard.looks_at_caller && !request.is_the_drains();
                let is_settled = (has_passed_all && !may_differ)
                    || rejected.is_some_and(|it| it.guard == Some(id));
                let is_skipped = down[id].is_some() && !guard.fails_closed;
                if intercepts == Some(false) || is_settled || is_skipped {
                    continue;
                }
                let ground = down[id].or(match guard.admits(&attempt) {
                    Some(false) => Some(Ground::Validation),
                    None if self.is_untried(guard, request) => Some(Ground::Untried),
                    _ => None,
                });
                let is_sure = intercepts.is_some();
                let blocks = ground != Some(Ground::Untried) && (is_sure || !has_passed_all);
                denials.extend(ground.map(|ground| Denial {
                    request,
                    guard: Some(id),
                    ground,
                    identity,
                    is_sure,
                    blocks,
                }));
            }
        }
        denials.sort_by_key(|it| (!it.is_sure, !matches!(it.ground, Ground::Answer(_))));
        denials
    }

    /// Whether the guard is worth a warning although nothing speaks against it. Any guard of evictions is. So is a
    /// webhook that fails closed, if neither its pods nor a dry run can show whether it is up.
    fn is_untried(&self, guard: &Guard, request: Request) -> bool {
        let is_hidden = self.backends(guard).is_none()
            && !guard.requests.iter().any(|it| it.can_be_rehearsed());
        request == Request::Eviction || (guard.fails_closed && is_hidden)
    }

    fn backends(&self, guard: &Guard) -> Option<usize> {
        *self.snapshot.admission.backends.get(guard.service()?)?
    }

    fn why_down(&self, guard: &Guard) -> Option<Ground> {
        let admission = &self.snapshot.admission;
        if admission.has_services
            && guard
                .service()
                .is_some_and(|it| !admission.backends.contains_key(it))
        {
            return Some(Ground::NoService);
        }
        let is_healthy = |pod: &PodId| self.pods[*pod].trimmed.health == Health::Healthy;
        if self
            .backends(guard)
            .is_some_and(|it| !self.memberships.members[it].iter().any(is_healthy))
        {
            return Some(Ground::NoReadyPod);
        }
        let silent = admission.rejections.iter().position(|(rejection, named)| {
            matches!(rejection.by, Rejecter::SilentWebhook(_))
                && named.is_some_and(|it| admission.guards[it].server == guard.server)
        });
        silent.map(Ground::SilentElsewhere)
    }

    fn requests_of_node(&self, node: NodeId) -> impl Iterator<Item = Request> + use<> {
        let cordon = pod::cordon_taint();
        let is_open = !self.nodes[node]
            .taints
            .iter()
            .any(|it| it.key == cordon.key);
        let is_rollout = self.nodes.len() > self.node_count();
        is_open
            .then_some(Request::Cordon)
            .into_iter()
            .chain(is_rollout.then_some(Request::Join))
    }

    fn requests_of_pod(&self, pod: PodId) -> Vec<Request> {
        use Request::*;
        let it = &self.pods[pod];
        let kind = self.owner(pod).map(|owner| owner.workload.kind.as_str());
        let is_live = !it.trimmed.health.has_ended();
        let is_evicted = is_live && it.class.behavior == DrainBehavior::Drain;
        let is_awaited = is_live
            && !it.goes_undrained
            && it.home.is_some_and(|home| !self.nodes[home].is_unreachable);
        let is_replaced = is_evicted && kind.is_some() && !it.trimmed.is_isolated;
        let needs = [
            (Creation, is_replaced),
            (Binding, is_replaced),
            (Status, is_replaced || is_awaited),
            (Eviction, is_evicted && !it.goes_undrained),
            (Deletion, is_evicted && is_awaited),
            (
                Update,
                is_evicted && is_awaited && matches!(kind, Some("Job" | "Deployment")),
            ),
            (
                BudgetStatus,
                is_replaced && self.budgets_of(pod).next().is_some(),
            ),
        ];
        let of_volumes =
            Request::OF_VOLUMES.map(|request| (request, is_evicted && !it.volumes.is_empty()));
        let needs = needs.into_iter().chain(of_volumes);
        needs
            .filter_map(|(request, is_needed)| is_needed.then_some(request))
            .collect()
    }

    fn subject(&self, pod: PodId) -> Subject {
        let (trimmed, labels) = (self.pods[pod].trimmed, &self.identity(pod).labels);
        let revision = labels
            .get(surge::HASH_LABEL)
            .or(labels.get(STATEFUL_REVISION));
        match trimmed.owner {
            Some(owner) => Subject::Revision(owner, revision.cloned()),
            None => Subject::BarePods(trimmed.identity),
        }
    }

    fn node_attempt(&self, request: Request, node: NodeId) -> Attempt<'_> {
        Attempt {
            request,
            identity: None,
            namespace: None,
            name: (request == Request::Cordon).then(|| self.node_name(node)),
            labels: Some(&self.nodes[node].labels),
        }
    }

    fn attempt(&self, request: Request, id: usize) -> Attempt<'_> {
        use Request::*;
        let identity = &self.snapshot.identities[id];
        let namespace_labels = self.snapshot.namespace_labels.get(&identity.namespace);
        let namespace = (
            identity.namespace.as_str(),
            namespace_labels.unwrap_or(&NO_LABELS),
        );
        Attempt {
            request,
            identity: Some(id),
            namespace: request.is_namespaced().then_some(namespace),
            name: None,
            labels: match request {
                Creation | Deletion | Update | Status => Some(&identity.labels),
                Cordon | Join | NodeStatus | BudgetStatus => None,
                // An object selector sees the Eviction, Binding or VolumeAttachment, and not the pod.
                _ => Some(&NO_LABELS),
            },
        }
    }
}
