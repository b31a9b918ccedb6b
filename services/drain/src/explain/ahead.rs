//! A blocker that only waits for another needs a person as soon as that one does, and takes its remedy.

use offramp::BlockerReason::*;
use offramp::{Blocker, ObjectRef};
use offramp_kinds::patience;

/// `first_group` has the pods of the order group whose turn it is.
pub(super) fn follow(blockers: Vec<Blocker>, first_group: &[ObjectRef]) -> Vec<Blocker> {
    let lasting = blockers.iter().filter(|it| !it.waiting_can_help);
    let lasting = Vec::from_iter(lasting.cloned());
    let is_first = |object: &ObjectRef| object.kind == "Node" || first_group.contains(object);
    let first = lasting
        .iter()
        .find(|it| it.object.as_ref().is_some_and(is_first));
    let having = |reason| lasting.iter().filter(move |it| it.reason() == reason);
    let follow = |blocker: Blocker| {
        let ahead = match blocker.reason() {
            EarlierPodsFirst | LoadBalancerWait => first,
            // Each pod that comes back looks like progress, and takes another turn at the budget.
            BudgetSpent => {
                having(PodKeepsReturning).find(|it| it.owner.is_some() && it.owner == blocker.owner)
            }
            BudgetHeldByUnhealthyPods => {
                let is_blamed = |pod: &ObjectRef| blocker.causes.contains(pod);
                let stuck = having(PodStuckTerminating)
                    .find(|it| it.object.as_ref().is_some_and(is_blamed));
                // Only that pod's own blocker knows whether a forced deletion would be refused too.
                return match stuck {
                    Some(stuck) => blocker.with_remedy(&stuck.remedy),
                    None => blocker,
                };
            }
            _ => None,
        };
        match ahead {
            Some(ahead) => patience::behind(blocker, ahead),
            None => blocker,
        }
    };
    blockers.into_iter().map(follow).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocker_takes_the_remedy_of_what_it_waits_for_and_of_nothing_else() {
        let object = |name: &str| ObjectRef::new("Pod", "shop", name);
        let of = |owner: &str, blocker: Blocker| Blocker {
            owner: Some(ObjectRef::new("Deployment", "shop", owner)),
            ..blocker
        };
        let spent = Blocker::passing(BudgetSpent, object("b"), "");
        let unhealthy = Blocker::lasting(BudgetHeldByUnhealthyPods, object("b"), "");
        let later = Blocker::passing(EarlierPodsFirst, object("b"), "");
        for (reason, first, blocker, follows) in [
            (PodKeepsReturning, "a", of("web", spent.clone()), true),
            (PodKeepsReturning, "a", of("db", spent), false),
            (
                PodStuckTerminating,
                "a",
                unhealthy.clone().with_causes([object("a")]),
                true,
            ),
            (
                PodStuckTerminating,
                "a",
                unhealthy.with_causes([object("c")]),
                false,
            ),
            (BudgetNeverAllows, "a", later.clone(), true),
            (BudgetNeverAllows, "c", later, false),
        ] {
            let ahead = of(
                "web",
                Blocker::lasting(reason, object("a"), "").with_remedy("Cure it."),
            );
            let after = follow(vec![ahead, blocker.clone()], &[object(first)]).remove(1);
            match follows {
                true => assert!(
                    !after.waiting_can_help && after.remedy == "Cure it.",
                    "{after:?}"
                ),
                false => assert_eq!(after, blocker),
            }
        }
    }
}
