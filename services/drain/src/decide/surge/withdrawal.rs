//! The last step of a surge: the pod leaves its Services, and is evicted once the proxies have had time to notice.
//!
//! A withdrawn pod has left its budget too, so nothing guards its eviction. The withdrawal therefore stands in for the
//! eviction: it is decided on when the eviction would be, and takes the pod's slot in the budget. From then on the pod
//! counts as stopping, and `withdrawn` has what becomes of it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use offramp::ObjectRef;
use offramp::drain::v1;
use offramp_disruption::budget::Budget;
use offramp_disruption::withdrawal::{Container, Exposed};
use offramp_disruption::{Labels, pod};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::withdrawal::{self, Withdrawn};
use offramp_kinds::marks::{self, surge};

use super::SurgeWait;
use crate::decide::{PodRemoval, Situation};
use crate::read::Wanted;

/// What is sent in place of an eviction.
#[derive(Clone, Debug)]
pub(crate) struct Withdrawal {
    pub mark: Withdrawn,
    /// The budget in which to take a slot first.
    pub budget: Option<ObjectRef>,
}

/// What is to be done about a pod's traffic, and what people are told of it.
pub(crate) struct TrafficPlan {
    pub withdrawal: Option<Withdrawal>,
    pub report: v1::Withdrawal,
}

impl Situation<'_> {
    /// Turns the eviction of an isolated pod into its withdrawal, or notes why not. `objection` is the caller's reason
    /// against one.
    pub(in crate::decide) fn withdraw_first(
        &self,
        mut removal: PodRemoval,
        objection: Option<&str>,
    ) -> Result<Option<PodRemoval>, SurgeWait> {
        let pod = &*removal.pod;
        let is_new_eviction = !removal.is_forced() && !self.is_being_removed(pod);
        if !is_new_eviction || !surge::is_isolated(pod) || is_deleting(pod) {
            return Ok(Some(removal));
        }
        if let Some(mark) = Withdrawn::of(pod) {
            removal.traffic = self.report_of_cut_wait(pod, &mark);
            return Ok(Some(removal));
        }
        // A pod whose slot is taken can be evicted only once it has left the budget.
        let objection = objection.filter(|_| self.budget_with_slot(pod).is_none());
        let plan = self
            .plan_traffic(pod, objection)
            .ok_or(SurgeWait::Reading(None))?;
        // A signal would evict the pod if its budget has just opened. And no webhook listens where a pod may be withdrawn.
        if removal.is_signal && plan.withdrawal.is_some() {
            return Ok(None);
        }
        if plan.withdrawal.is_some() && self.memory.withdrawals.awaits_watch(pod, self.now) {
            return Err(SurgeWait::Patching);
        }
        (removal.withdrawal, removal.traffic) = (plan.withdrawal, Some(plan.report));
        Ok(Some(removal))
    }

    /// None while a read is under way. One that fails holds up no eviction.
    pub(crate) fn plan_traffic(&self, pod: &Pod, objection: Option<&str>) -> Option<TrafficPlan> {
        let left_in = |why: &str, remedy: Option<String>| TrafficPlan {
            withdrawal: None,
            report: v1::Withdrawal {
                withdrawn: false,
                why: why.to_owned(),
                requests_may_fail: remedy.is_some(),
                remedy: remedy.unwrap_or_default(),
            },
        };
        if !pod::is_ready(pod) || self.is_node_lost() {
            return Some(left_in("it is not serving", None));
        }
        let routes = match (
            self.observed.details.routes.get(pod::namespace(pod)),
            objection,
        ) {
            (Some(Ok(routes)), _) => routes,
            (Some(Err(failure)), _) => return Some(left_in(&failure.message, Some(String::new()))),
            (None, _) => return objection.map(|why| left_in(why, Some(String::new()))),
        };
        let (wait, ignored) = self.withdraw_wait(pod);
        let exposed = match Exposed::find(pod.labels(), &self.containers_of(pod), routes, wait) {
            Ok(exposed) => exposed,
            Err(why) => return Some(left_in(why, None)),
        };
        let labels = match objection {
            Some(why) => Err(why.to_owned()),
            None => self.labels_to_remove(pod, &exposed)?,
        };
        Some(match labels {
            Ok(labels) => TrafficPlan {
                withdrawal: Some(Withdrawal {
                    mark: Withdrawn {
                        labels,
                        time: self.now,
                    },
                    budget: self.budgets_of(pod).next().map(|it| it.object.clone()),
                }),
                report: v1::Withdrawal {
                    why: ignored.unwrap_or_default(),
                    ..v1::Withdrawal::default()
                },
            },
            Err(why) => {
                let remedy = exposed.remedy(pod::workload(pod).as_ref(), pod::grace_period(pod));
                left_in(
                    &Vec::from_iter([why].into_iter().chain(ignored)).join("; "),
                    Some(self.policy.reader().offer(&[remedy])),
                )
            }
        })
    }

    fn labels_to_remove(&self, pod: &Pod, exposed: &Exposed) -> Option<Result<Labels, String>> {
        if let Some(why) = exposed
            .check()
            .err()
            .or(self.memory.withdrawals.why_not_again(pod))
        {
            return Some(Err(why));
        }
        let namespace = pod::namespace(pod);
        let budgets = self.observed.budgets.iter();
        let budgets = Vec::from_iter(budgets.filter(|it| it.object.namespace == namespace));
        Some(match self.observed.details.label_rules.get(namespace)? {
            Ok(rules) => exposed.labels_to_remove(&budgets, rules),
            Err(failure) => Err(failure.message.clone()),
        })
    }

    /// A view keeps no containers of pods, so these are the template's.
    fn containers_of(&self, pod: &Pod) -> Vec<Container> {
        let spec = self
            .deployment_of(pod)
            .ok()
            .and_then(|it| it.spec.as_ref()?.template.spec.as_ref());
        spec.iter()
            .flat_map(|it| &it.containers)
            .map(Container::from)
            .collect()
    }

    /// With what is wrong with the Deployment's annotation, if that is ignored.
    pub(super) fn withdraw_wait(&self, pod: &Pod) -> (Duration, Option<String>) {
        let (usual, deployment) = (
            self.policy.surge.withdraw_wait,
            self.deployment_of(pod).ok(),
        );
        match deployment.map_or(Ok(None), |it| marks::duration(&**it, withdrawal::WAIT)) {
            Ok(own) => (own.unwrap_or(usual), None),
            Err(invalid) => (
                usual,
                Some(format!(
                    "its Deployment's annotation is ignored: {}",
                    invalid.message
                )),
            ),
        }
    }

    fn budgets_of(&self, pod: &Pod) -> impl Iterator<Item = &Budget> {
        self.observed.budgets.iter().filter(|it| it.selects(pod))
    }

    pub(super) fn budget_with_slot(&self, pod: &Pod) -> Option<&Budget> {
        let mut budgets = self.budgets_of(pod);
        budgets
            .next()
            .filter(|it| it.has_slot_for(pod) && budgets.next().is_none())
    }

    /// A drain may have been stopped between taking a pod's slot and withdrawing it. Its budget then holds it no longer.
    pub(in crate::decide) fn may_use_own_slot(&self, pod: &Pod) -> bool {
        surge::is_isolated(pod)
            && self.budget_with_slot(pod).is_some()
            && self
                .plan_traffic(pod, None)
                .is_some_and(|it| it.withdrawal.is_some())
    }

    /// The policies take lists of the whole cluster, so they are read only for a pod that needs a withdrawal.
    pub(crate) fn wanted_to_withdraw(&self, pod: &Pod) -> Vec<Wanted> {
        let namespace = pod::namespace(pod);
        let mut wanted = vec![Wanted::Routes(namespace.to_owned())];
        if let Some(Ok(routes)) = self.observed.details.routes.get(namespace)
            && Exposed::find(
                pod.labels(),
                &self.containers_of(pod),
                routes,
                self.withdraw_wait(pod).0,
            )
            .is_ok()
        {
            wanted.push(Wanted::LabelRules(namespace.to_owned()));
        }
        wanted
    }
}
