//! What removing each Machine would cost.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use kube::ResourceExt;
use offramp::scale_planner::v1::{Harm, HarmKind};
use offramp::{ObjectRef, text};
use offramp_disruption::budget::{self, Budget, Verdict};
use offramp_disruption::{class, pod};
use offramp_kinds::capi::{DrainBehavior, Machine};
use offramp_kinds::{is_deleting, is_true, reference};

use super::fit::{self, Amounts, Resources};
use super::packing::Packing;
use crate::snapshot::Workload;

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

pub(super) struct Model<'a> {
    /// In the order of the Machines that it was made from.
    pub costs: Vec<Cost<'a>>,
    /// By name, each with the room that it has left.
    pub nodes: Vec<(&'a Node, Amounts)>,
    /// How many of its pods each budget lets go at a time.
    pub budget_widths: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Cost<'a> {
    pub zone: &'a str,
    pub node: Option<usize>,
    /// Those that are recreated elsewhere.
    pub pods: Vec<Mover<'a>>,
    pub volumes: usize,
    /// Those that do not depend on the other victims.
    pub harms: Vec<Harm>,
}

pub(super) struct Mover<'a> {
    pub pod: &'a Pod,
    pub requests: Amounts,
    pub volumes: Vec<&'a PersistentVolume>,
    pub budget: Option<usize>,
}

/// Finds a pod's budgets without trying every one, by a label that each requires.
struct Budgets<'a> {
    all: Vec<Budget>,
    by_label: HashMap<(&'a str, &'a str, &'a str), Vec<usize>>,
}

impl<'a> Budgets<'a> {
    fn new(workload: &'a Workload) -> Self {
        let mut budgets = Self {
            all: Vec::new(),
            by_label: HashMap::new(),
        };
        for (object, budget) in workload
            .budgets
            .iter()
            .filter_map(|object| Some((object, Budget::new(object)?)))
        {
            let required = object
                .spec
                .iter()
                .filter_map(|spec| {
                    spec.selector
                        .as_ref()?
                        .match_labels
                        .as_ref()?
                        .first_key_value()
                })
                .next();
            let (key, value) = required.map_or(("", ""), |(key, value)| (key, value));
            budgets
                .by_label
                .entry((
                    object.metadata.namespace.as_deref().unwrap_or_default(),
                    key,
                    value,
                ))
                .or_default()
                .push(budgets.all.len());
            budgets.all.push(budget);
        }
        budgets
    }

    fn selecting(&self, pod: &'a Pod) -> Vec<usize> {
        let labels = pod
            .labels()
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .chain([("", "")]);
        let candidates = labels
            .filter_map(|(key, value)| self.by_label.get(&(pod::namespace(pod), key, value)))
            .flatten();
        candidates
            .copied()
            .filter(|at| self.all[*at].selects(pod))
            .collect()
    }
}

impl<'a> Model<'a> {
    pub(super) fn new(machines: &[&'a Machine], workload: &'a Workload) -> Self {
        let resources = Resources::among(&workload.nodes);
        let mut nodes: Vec<_> = workload
            .nodes
            .iter()
            .map(|node| (node, resources.allocatable(node)))
            .collect();
        nodes.sort_by_key(|(node, _)| &node.metadata.name);
        let node_index: HashMap<&str, usize> = nodes
            .iter()
            .enumerate()
            .filter_map(|(at, (node, _))| Some((node.metadata.name.as_deref()?, at)))
            .collect();
        let mut costs: Vec<_> = machines
            .iter()
            .map(|machine| {
                Cost::of_node(
                    machine,
                    machine
                        .node_name()
                        .and_then(|name| node_index.get(name).copied()),
                    &nodes,
                )
            })
            .collect();
        let cost_index: HashMap<usize, usize> = costs
            .iter()
            .enumerate()
            .filter_map(|(at, cost)| Some((cost.node?, at)))
            .collect();

        let budgets = Budgets::new(workload);
        let claimed = |volume: &'a PersistentVolume| {
            let claim = volume.spec.as_ref()?.claim_ref.as_ref()?;
            Some(((claim.namespace.as_deref()?, claim.name.clone()?), volume))
        };
        let volumes: HashMap<(&str, String), &PersistentVolume> =
            workload.volumes.iter().filter_map(claimed).collect();
        for pod in workload.pods.iter().filter(|pod| !pod::is_finished(pod)) {
            let Some(&node) = pod
                .spec
                .as_ref()
                .and_then(|spec| node_index.get(spec.node_name.as_deref()?))
            else {
                continue;
            };
            let requests = resources.requests(pod);
            fit::subtract(&mut nodes[node].1, &requests);
            if let Some(cost) = cost_index
                .get(&node)
                .map(|at| &mut costs[*at])
                .filter(|_| !is_deleting(pod))
            {
                let mounted = pod::named_claims(pod)
                    .filter_map(|claim| volumes.get(&(pod::namespace(pod), claim)).copied())
                    .collect();
                cost.add(
                    Mover {
                        pod,
                        requests,
                        volumes: mounted,
                        budget: None,
                    },
                    &budgets,
                    workload,
                );
            }
        }
        costs.iter_mut().for_each(|cost| {
            cost.pods
                .sort_by_key(|mover| (&mover.pod.metadata.namespace, &mover.pod.metadata.name))
        });
        let budget_widths = budgets
            .all
            .iter()
            .map(|budget| {
                usize::try_from(budget.expected.saturating_sub(budget.desired))
                    .unwrap_or(0)
                    .max(1)
            })
            .collect();
        Self {
            costs,
            nodes,
            budget_widths,
        }
    }

    /// For each victim, whom the whole set hurts there.
    pub(super) fn harms(&self, victims: &[usize]) -> BTreeMap<usize, Vec<Harm>> {
        let mut harms: BTreeMap<_, _> = victims
            .iter()
            .map(|at| (*at, self.costs[*at].harms.clone()))
            .collect();
        for (at, mover) in Packing::new(self).remove(victims).stranded {
            harms.entry(at).or_default().push(harm(
                HarmKind::Stranded,
                reference(mover.pod),
                "it fits on no Node that remains".to_owned(),
            ));
        }
        harms.values_mut().for_each(|harms| {
            harms.sort_by_cached_key(|harm| {
                (harm.kind, harm.object.as_ref().map(ObjectRef::to_string))
            })
        });
        harms
    }
}

impl<'a> Cost<'a> {
    fn of_node(machine: &'a Machine, index: Option<usize>, nodes: &[(&'a Node, Amounts)]) -> Self {
        let node = index.map(|at| nodes[at].0);
        let labelled = node
            .and_then(|node| node.labels().get(fit::ZONE))
            .filter(|_| machine.spec.failure_domain.is_empty());
        let protections = node
            .into_iter()
            .flat_map(|node| [SCALE_DOWN_DISABLED, DO_NOT_DISRUPT].map(|key| (node, key)));
        let harms = protections
            .filter(|(node, key)| is_true(*node, key))
            .map(|(node, key)| {
                harm(
                    HarmKind::Protected,
                    reference(node),
                    format!("it has {key}"),
                )
            });
        Self {
            zone: labelled.unwrap_or(&machine.spec.failure_domain),
            node: index,
            harms: harms.collect(),
            ..Self::default()
        }
    }

    fn add(&mut self, mut mover: Mover<'a>, budgets: &Budgets<'a>, workload: &Workload) {
        let pod = mover.pod;
        if class::classify(pod, &workload.surroundings).behavior == DrainBehavior::Skip {
            return;
        }
        let mut hurt = |kind, message| self.harms.push(harm(kind, reference(pod), message));
        let annotation = |key| {
            pod.annotations()
                .get(key)
                .map(|value| value.trim().to_lowercase())
        };
        if annotation(SAFE_TO_EVICT).is_some_and(|safe| safe == "false") {
            hurt(
                HarmKind::Protected,
                format!("it has {SAFE_TO_EVICT}: false"),
            );
        }
        // Karpenter also takes a duration here, which is treated as still running.
        if annotation(DO_NOT_DISRUPT).is_some_and(|value| value != "false") {
            hurt(HarmKind::Protected, format!("it has {DO_NOT_DISRUPT}"));
        }
        let selecting = budgets.selecting(pod);
        match budget::verdict(pod, selecting.iter().map(|at| &budgets.all[*at])) {
            Verdict::Refused(budget) if budget.never_allows() => hurt(
                HarmKind::BlocksDrain,
                format!("{} can never allow its eviction", budget.object),
            ),
            Verdict::Ambiguous(several) => hurt(
                HarmKind::BlocksDrain,
                format!("{} select it", text::count(several.len(), "budget")),
            ),
            Verdict::Allowed(_) | Verdict::Refused(_) => mover.budget = selecting.first().copied(),
            Verdict::Free => {}
        }
        if pod::controller(pod).is_none() {
            return hurt(HarmKind::Lost, "nothing would recreate it".to_owned());
        }
        self.volumes += mover.volumes.len();
        self.pods.push(mover);
    }
}

fn harm(kind: HarmKind, object: ObjectRef, message: String) -> Harm {
    Harm {
        kind: kind.into(),
        object: Some(object),
        message,
    }
}
