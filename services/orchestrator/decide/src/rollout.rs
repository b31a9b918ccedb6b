//! Which of a MachineDeployment's outdated Machines may be drained before Cluster API deletes them.
//!
//! Cluster API deletes old Machines in waves, each of which waits for the last one's instances to end. So it mostly
//! has fewer out than the new Machines would allow. A Machine is *covered* if the pool keeps its minimum without it.
//!
//! Cluster API counts a drained Machine as available. If it deleted another, the pool would have too few. So only the
//! set that it shrinks next is drained ahead, each Machine is first marked to go next, and the Machines are chosen in
//! the set's own order: a deletion that was decided before the mark showed then takes the same one.

use std::cmp::Reverse;
use std::sync::Arc;

use kube::ResourceExt;
use offramp_kinds::capi::{self, Cluster, Machine, MachineDeployment, MachineSet, Pool};
use offramp_kinds::marks::{self, Mode, ahead, pace};
use offramp_kinds::{Decoded, creation_time, is_deleting, owner_name, reference};

/// On a MachineSet whose Machines are updated in place, and so are never deleted.
const MOVES_MACHINES: &str =
    "in-place-updates.internal.cluster.x-k8s.io/move-machines-to-machineset";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verdict {
    Drain,
    /// It is covered, but no drain may begin just now. One that has begun goes on.
    #[default]
    Wait,
    /// With the reason, for people.
    GiveBack(&'static str),
}

/// What a covered Machine's drain counts on.
#[derive(Clone, Debug, Default)]
pub struct Margin {
    /// Of the Machines that count as available.
    pub nodes: Vec<String>,
    /// How many of them may be out of service, besides its own and those that are covered before it.
    pub to_spare: usize,
}

#[derive(Default)]
pub struct Plan {
    covered: Vec<String>,
    nodes: Vec<String>,
    spare: usize,
    /// More Machines are marked, or are to be, than the pool can spare. Or Cluster API has yet to act on a change.
    must_wait: bool,
    /// Why no Machine is covered, where one reason holds for all.
    why_none: Option<&'static str>,
}

impl Plan {
    /// `sets` and `machines` are the MachineDeployment's.
    pub fn new(
        cluster: &Decoded<Cluster>,
        pool: &Decoded<MachineDeployment>,
        sets: &[Arc<Decoded<MachineSet>>],
        machines: &[Arc<Decoded<Machine>>],
    ) -> Self {
        if let Some(why) = why_not_at_all(cluster, pool, sets) {
            return Self::none(why);
        }
        let Ok(limits) = capi::rollout_limits(&reference(pool), pool) else {
            return Self::none("the MachineDeployment's strategy cannot be understood");
        };
        let live: Vec<&Decoded<Machine>> = machines
            .iter()
            .map(|it| &**it)
            .filter(|it| !is_deleting(*it))
            .collect();
        let members = |set: &Pool| {
            let is_its_own = |it: &&Decoded<Machine>| {
                owner_name(&it.metadata, "MachineSet") == set.metadata.name.as_deref()
            };
            Vec::from_iter(live.iter().copied().filter(is_its_own))
        };
        // Machines say that they are outdated even if Cluster API cannot begin the rollout. A later revision shows that it has.
        let outdated = sets.iter().filter(|set| {
            set.revision() != pool.revision() && members(set).iter().any(|it| it.is_outdated())
        });
        let Some(oldest) = outdated.min_by_key(|set| (creation_time(&***set), set.name_any()))
        else {
            return Self::none("the Machine is no longer outdated");
        };

        // The other sets' pending deletions, and Machines that somebody else has marked, may go in the place of ours.
        let others = sets
            .iter()
            .filter(|set| set.name_any() != oldest.name_any());
        let surplus = others.map(|set| {
            members(set)
                .len()
                .saturating_sub(set.spec.replicas.max(0) as usize)
        });
        let staying = Vec::from_iter(
            live.iter()
                .filter(|it| it.is_available() && !has_others_mark(it)),
        );
        let minimum = limits.replicas.saturating_sub(limits.max_unavailable) as usize;
        let spare = staying
            .len()
            .saturating_sub(minimum + surplus.sum::<usize>());

        let mut candidates = members(oldest);
        candidates.retain(|it| {
            it.error.is_none()
                && it.is_outdated()
                && it.is_available()
                && may_be_drained(it, cluster)
        });
        sort_as_deleted(&mut candidates, oldest);
        let covered = Vec::from_iter(candidates.iter().take(spare).map(|it| it.name_any()));
        let is_still_out = |it: &&&Decoded<Machine>| {
            ahead::is_marked(it) && it.is_available() && !covered.contains(&it.name_any())
        };
        Self {
            must_wait: covered.len() + live.iter().filter(is_still_out).count() > spare
                || !pool.is_observed(),
            nodes: staying
                .iter()
                .filter_map(|it| Some(it.node_name()?.to_owned()))
                .collect(),
            spare,
            covered,
            why_none: None,
        }
    }

    pub fn none(why: &'static str) -> Self {
        Self {
            why_none: Some(why),
            ..Self::default()
        }
    }

    pub fn margin(&self, machine: &Machine) -> Margin {
        let ahead_of_it = self
            .covered
            .iter()
            .take_while(|it| **it != machine.name_any())
            .count();
        Margin {
            nodes: self.nodes.clone(),
            to_spare: self.spare.saturating_sub(ahead_of_it + 1),
        }
    }

    pub fn verdict(&self, machine: &Machine) -> Verdict {
        match self.covered.contains(&machine.name_any()) {
            true if self.must_wait => Verdict::Wait,
            true => Verdict::Drain,
            false => Verdict::GiveBack(match self.why_none {
                Some(why) => why,
                None if !machine.is_outdated() => "the Machine is no longer outdated",
                None if pace::is_held(machine) => "the Machine is held",
                None => "the Machine is no longer one that the pool can spare and that goes next",
            }),
        }
    }
}

fn why_not_at_all(
    cluster: &Decoded<Cluster>,
    pool: &Decoded<MachineDeployment>,
    sets: &[Arc<Decoded<MachineSet>>],
) -> Option<&'static str> {
    let all = || sets.iter().map(|set| &set.0).chain([&pool.0]);
    let is_unreadable =
        cluster.error.is_some() || pool.error.is_some() || sets.iter().any(|it| it.error.is_some());
    Some(if marks::cluster_mode(cluster) != Some(Mode::Manage) {
        "offramp no longer manages the Cluster"
    } else if !ahead::is_on(cluster, pool) {
        "draining ahead is turned off"
    } else if cluster.spec.paused || all().any(Pool::is_paused) {
        "the rollout is paused"
    } else if is_deleting(cluster) || is_deleting(pool) {
        "the whole pool is being deleted"
    } else if is_unreadable {
        "the Cluster, the MachineDeployment or a MachineSet cannot be decoded"
    } else if all().any(Pool::is_autoscaled) {
        // Its mark would tie with ours, and Cluster API could delete a Machine that it has not drained.
        "an autoscaler owns the pool"
    } else if pool.is_replaced_by_hand() || all().any(|it| it.annotation(MOVES_MACHINES).is_some())
    {
        "Cluster API does not delete the pool's outdated Machines"
    } else {
        return None;
    })
}

fn has_others_mark(machine: &Machine) -> bool {
    machine.annotations().contains_key(capi::DELETE_MACHINE) && !ahead::is_marked(machine)
}

/// Another pre-drain hook asks for something to be done before any drain, and acts only once the Machine is deleted.
fn may_be_drained(machine: &Machine, cluster: &Cluster) -> bool {
    marks::has_hook(machine)
        && machine.node_name().is_some()
        && !machine.spec.provider_id.is_empty()
        && !pace::is_held(machine)
        && !machine.is_paused(cluster)
        && !has_others_mark(machine)
        && machine.foreign_hooks(capi::PRE_DRAIN_HOOKS).is_empty()
        && !machine.annotations().contains_key(capi::EXCLUDE_DRAIN)
}

/// Marked Machines go first, by name. The others go by the set's own order, and then by name.
fn sort_as_deleted(machines: &mut [&Decoded<Machine>], set: &Pool) {
    machines.sort_by_cached_key(|machine| {
        let is_unmarked = !ahead::is_marked(machine);
        let created_under = |order| {
            creation_time(*machine).filter(|_| is_unmarked && set.spec.deletion.order == order)
        };
        (
            is_unmarked,
            created_under("Oldest"),
            Reverse(created_under("Newest")),
            machine.name_any(),
        )
    });
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";

    /// Three old Machines `a` to `c`, each newer than the last, and two of three new ones that are available.
    fn objects() -> Value {
        let machine = |name: &str, set: &str, minute: u32, available: &str| {
            let up_to_date = if set == "new" { "True" } else { "False" };
            json!({
                "metadata": {
                    "name": name, "annotations": {marks::HOOK: ""}, "creationTimestamp": format!("2026-01-01T00:0{minute}:00Z"),
                    "ownerReferences": [{"apiVersion": capi::API_VERSION, "kind": "MachineSet", "name": set, "uid": set}],
                },
                "spec": {"providerID": name},
                "status": {
                    "nodeRef": {"name": name},
                    "conditions": [{"type": "Available", "status": available}, {"type": "UpToDate", "status": up_to_date}],
                },
            })
        };
        let set = |name: &str, year: u32| {
            let created = format!("{year}-01-01T00:00:00Z");
            let metadata = json!({"name": name, "creationTimestamp": created, "annotations": {REVISION: name}});
            json!({"metadata": metadata, "spec": {"replicas": 3}})
        };
        json!({
            "cluster": {"metadata": {"labels": {marks::MODE: "manage"}, "annotations": {ahead::DRAIN_AHEAD: "true"}}},
            "pool": {"metadata": {"annotations": {REVISION: "new"}}, "spec": {"replicas": 3}},
            "sets": {"old": set("old", 2025), "new": set("new", 2026), "older": set("older", 2024)},
            "a": machine("a", "old", 1, "True"), "b": machine("b", "old", 2, "True"), "c": machine("c", "old", 3, "True"),
            "x": machine("x", "new", 4, "True"), "y": machine("y", "new", 4, "True"), "z": machine("z", "new", 4, "False"),
        })
    }

    #[test]
    fn only_covered_machines_of_the_oldest_set_are_drained() {
        let (mark, unavailable) = (json!(ahead::MARK), json!("False"));
        let annotation = |object: &str, key: &str| format!("{object}|metadata|annotations|{key}");
        let marked = |machine| (annotation(machine, capi::DELETE_MACHINE), mark.clone());
        let set = |path: &str, value: Value| (path.to_owned(), value);
        let y_fails = set("y|status|conditions|0|status", unavailable);
        // The changes, and the Machines that are drained. Those that wait are in capitals.
        let cases = [
            (vec![], "ab"),
            (vec![(annotation("pool", REVISION), json!("old"))], ""),
            (vec![set("pool|metadata|generation", json!(2))], "AB"),
            (vec![y_fails.clone()], "a"),
            (vec![set("pool|spec|replicas", json!(5))], ""),
            (
                vec![set(
                    "pool|spec|rollout|strategy|rollingUpdate|maxUnavailable",
                    json!("34%"),
                )],
                "abc",
            ),
            (
                vec![set(
                    "a|metadata|deletionTimestamp",
                    json!("2026-01-01T00:00:00Z"),
                )],
                "b",
            ),
            (
                vec![set("sets|old|spec|deletion|order", json!("Newest"))],
                "bc",
            ),
            (vec![marked("c")], "ac"),
            (vec![marked("a"), marked("b"), y_fails], "A"),
            (
                vec![(annotation("c", capi::DELETE_MACHINE), json!("yes"))],
                "a",
            ),
            (vec![set("sets|new|spec|replicas", json!(2))], "a"),
            (
                vec![set("c|metadata|ownerReferences|0|name", json!("older"))],
                "c",
            ),
            (vec![(annotation("a", pace::HOLD), json!("true"))], "bc"),
            (
                vec![(
                    annotation("a", &format!("{}/other", capi::PRE_DRAIN_HOOKS)),
                    json!(""),
                )],
                "bc",
            ),
            (
                vec![(annotation("a", capi::EXCLUDE_DRAIN), json!(""))],
                "bc",
            ),
            (
                vec![(annotation("pool", capi::AUTOSCALER_MINIMUM), json!("1"))],
                "",
            ),
            (
                vec![(annotation("sets|old", MOVES_MACHINES), json!("new"))],
                "",
            ),
            (
                vec![(annotation("pool", ahead::DRAIN_AHEAD), json!("false"))],
                "",
            ),
            (
                vec![(annotation("cluster", marks::RELEASED), json!("true"))],
                "",
            ),
            (vec![set("pool|spec|paused", json!(true))], ""),
            (vec![set("cluster|spec|paused", json!(true))], ""),
            (
                vec![set("pool|spec|rollout|strategy|type", json!("OnDelete"))],
                "",
            ),
        ];
        for (changes, expected) in cases {
            let mut objects = objects();
            for (path, value) in &changes {
                let field =
                    path.split('|')
                        .fold(&mut objects, |it, key| match key.parse::<usize>() {
                            Ok(index) => &mut it[index],
                            Err(_) => &mut it[key],
                        });
                *field = value.clone();
            }
            let sets = Vec::from_iter(
                objects["sets"]
                    .as_object()
                    .unwrap()
                    .values()
                    .map(|it| Arc::new(from_value(it.clone()).unwrap())),
            );
            let machines = ["a", "b", "c", "x", "y", "z"]
                .map(|it| Arc::new(from_value(objects[it].clone()).unwrap()));
            let (cluster, pool) = (
                from_value(objects["cluster"].clone()),
                from_value(objects["pool"].clone()),
            );
            let plan = Plan::new(&cluster.unwrap(), &pool.unwrap(), &sets, &machines);
            let shown = machines.iter().map(|it| match plan.verdict(it) {
                Verdict::Drain => it.name_any(),
                Verdict::Wait => it.name_any().to_uppercase(),
                Verdict::GiveBack(_) => String::new(),
            });
            assert_eq!(shown.collect::<String>(), expected, "{changes:?}");
        }
    }
}
