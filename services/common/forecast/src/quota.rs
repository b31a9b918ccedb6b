//! What a ResourceQuota's refusal of one more pod means for a move, and what cures it.

use offramp::ObjectRef;
use offramp_disruption::remedies::Remedy;
use offramp_kinds::refusal::Quota;

use crate::resources::{self, Quantities};

/// For each resource that is exceeded: its name, and the amounts requested, used and allowed.
fn amounts(quota: &Quota) -> impl Iterator<Item = (String, [i64; 3])> {
    let [requested, used, limited] =
        [&quota.requested, &quota.used, &quota.limited].map(|it| resources::parse(Some(it)));
    requested.into_iter().map(move |(name, requested)| {
        let [used, limit] = [&used, &limited].map(|it| it.get(&name).copied().unwrap_or(0));
        (name, [requested, used, limit])
    })
}

/// An eviction would free the share that the replacement needs.
pub fn is_only_full(quota: &Quota) -> bool {
    amounts(quota).all(|(_, [requested, used, limit])| used.max(requested) <= limit)
}

/// `refusals` are those of all the namespace's workloads, `own` among them. The new limits have room for a pod of each,
/// so that every workload gets the same command, and none undoes another's.
pub fn raise<'a>(
    namespace: &str,
    own: &Quota,
    refusals: impl Iterator<Item = &'a Quota>,
) -> Remedy {
    let (mut in_use, mut limits) = (Quantities::new(), Quantities::new());
    for (name, [requested, used, _]) in refusals.filter(|it| it.name == own.name).flat_map(amounts)
    {
        let most = in_use.entry(name.clone()).or_default();
        let limit = limits.entry(name).or_default();
        *limit = limit
            .saturating_add(requested)
            .saturating_add((used - *most).max(0));
        *most = used.max(*most);
    }
    Remedy::RaiseQuota(
        ObjectRef::new("ResourceQuota", namespace, &own.name),
        limits,
    )
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

    use super::*;

    fn refusal(name: &str, amounts: [&str; 3]) -> Quota {
        let [requested, used, limited] =
            amounts.map(|it| [("cpu".to_owned(), Quantity(it.to_owned()))].into());
        Quota {
            name: name.to_owned(),
            requested,
            used,
            limited,
        }
    }

    #[test]
    fn the_workloads_of_one_quota_get_one_command_with_room_for_them_all() {
        let all = [
            refusal("q", ["1", "1100m", "1"]),
            refusal("q", ["100m", "1100m", "1"]),
            refusal("other", ["5", "9", "9"]),
        ];
        for own in &all[..2] {
            let commands = raise("shop", own, all.iter()).commands();
            assert!(commands[0].contains(r#"{"cpu":"2200m"}"#), "{commands:?}");
        }
        assert_eq!(all.each_ref().map(is_only_full), [false, false, true]);
    }
}
