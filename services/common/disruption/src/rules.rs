//! The MachineDrainRules that apply to one Machine.

use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use offramp::{ErrorReason, Failure};
use offramp_kinds::capi::{DrainBehavior, MachineDrainRule};
use offramp_kinds::reference;

use crate::{Labels, selector};

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub behavior: DrainBehavior,
    pub order: i32,
    /// Pod and namespace selectors. One matching pair is enough, and an empty list matches every pod.
    pods: Vec<(Selector, Selector)>,
}

/// In name order. The first match wins.
#[derive(Clone, Debug, Default)]
pub struct Rules(Vec<Rule>);

impl Rules {
    /// As in Cluster API, one invalid selector in any rule of the namespace stops the drain.
    pub fn for_machine(
        all: &[MachineDrainRule],
        machine: &Labels,
        cluster: &Labels,
    ) -> Result<Self, Failure> {
        let mut rules = Vec::new();
        for rule in all {
            let parse_pair = |first, second| {
                selector::from_object(first)
                    .and_then(|first| Ok((first, selector::from_object(second)?)))
                    .map_err(|problem| {
                        let rule = reference(rule);
                        Failure::new(
                            ErrorReason::InvalidConfiguration,
                            format!("{rule} has an invalid selector: {problem}"),
                        )
                        .with_remedy(format!("Correct or delete {rule}."))
                    })
            };
            let spec = &rule.spec;
            let machines = spec
                .machines
                .iter()
                .map(|entry| parse_pair(entry.selector.as_ref(), entry.cluster_selector.as_ref()));
            let pods = spec.pods.iter().map(|entry| {
                parse_pair(entry.selector.as_ref(), entry.namespace_selector.as_ref())
            });
            let machines = machines.collect::<Result<Vec<_>, _>>()?;
            let pods = pods.collect::<Result<_, _>>()?;
            if any_matches(&machines, machine, cluster) {
                rules.push(Rule {
                    name: rule.name_any(),
                    behavior: spec.drain.behavior,
                    order: spec.drain.order,
                    pods,
                });
            }
        }
        rules.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self(rules))
    }

    pub fn need_namespace_labels(&self) -> bool {
        self.0
            .iter()
            .flat_map(|rule| &rule.pods)
            .any(|(_, namespace)| !namespace.selects_all())
    }

    pub fn first_match(&self, pod: &Labels, namespace: &Labels) -> Option<&Rule> {
        self.0
            .iter()
            .find(|rule| any_matches(&rule.pods, pod, namespace))
    }
}

/// Each pair selects an object (`inner`) and what contains it (`outer`): a pod and its namespace, or a Machine and
/// its Cluster.
fn any_matches(pairs: &[(Selector, Selector)], inner: &Labels, outer: &Labels) -> bool {
    pairs.is_empty()
        || pairs
            .iter()
            .any(|(first, second)| first.matches(inner) && second.matches(outer))
}
