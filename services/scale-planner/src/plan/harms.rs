//! Whom a removal hurts, and how much that counts.

use std::collections::HashMap;

use offramp::ObjectRef;
use offramp::scale_planner::v1::{Harm, HarmKind};
use offramp_forecast::{Load, Model, NodeId, Reporter, Trouble, TroubleKind};
use offramp_kinds::marks::pace::HOLD;

/// How many harms a plan lists for each victim.
pub(super) const MAX_HARMS: usize = 20;

/// An annotation asks not to disturb the Node or pod. That explicit wish outweighs a few other harms.
const PROTECTED: usize = 16;
/// Nothing recreates the pod, so the harm cannot be undone.
const LOST: usize = 8;
/// A replacement finds no Node, or the drain stops. A person has to act, but nothing is lost.
const STRANDED_OR_BLOCKED: usize = 4;
/// The pod's operator usually lifts its budget by itself, so this only takes time.
const WAITS_FOR_OPERATOR: usize = 1;

pub(super) struct Weight {
    /// The weight of the harms that do not depend on room, and so not on which other Nodes leave.
    pub own: usize,
    pub total: usize,
}

pub(super) fn weigh<'a>(loads: impl IntoIterator<Item = &'a Load>, troubles: &[Trouble]) -> Weight {
    let protected: usize = loads
        .into_iter()
        .map(|load| load.protected.len() * PROTECTED)
        .sum();
    let mut weight = Weight {
        own: protected,
        total: protected,
    };
    for trouble in troubles {
        let Some((_, more)) = as_harm(trouble.kind) else {
            continue;
        };
        weight.total += more;
        if !trouble.kind.is_about_room() {
            weight.own += more;
        }
    }
    weight
}

/// The harm that a trouble does, and its weight. A pod's restart is the ordinary cost of a scale-down, so a trouble
/// that comes only from restarting is no harm.
fn as_harm(kind: TroubleKind) -> Option<(HarmKind, usize)> {
    match kind {
        TroubleKind::Lost | TroubleKind::FailsJob => Some((HarmKind::Lost, LOST)),
        TroubleKind::Stranded(_) => Some((HarmKind::Stranded, STRANDED_OR_BLOCKED)),
        _ if kind.holds_the_drain() => Some((HarmKind::BlocksDrain, STRANDED_OR_BLOCKED)),
        TroubleKind::Refused(_) => Some((HarmKind::BlocksDrain, WAITS_FOR_OPERATOR)),
        _ => None,
    }
}

/// The harms to list for each Node. Where there are too many, the heaviest are kept.
pub(super) fn by_node(
    model: &Model,
    nodes: &[NodeId],
    troubles: &[Trouble],
) -> HashMap<NodeId, Vec<Harm>> {
    let reporter = Reporter::new(model, "");
    let mut heaviest_first: Vec<_> = troubles
        .iter()
        .filter_map(|it| Some((as_harm(it.kind)?, it)))
        .collect();
    heaviest_first.sort_by_key(|((_, weight), trouble)| (std::cmp::Reverse(*weight), trouble.pod));
    let mut harms = HashMap::<NodeId, Vec<Harm>>::new();
    for &node in nodes {
        let protected = model.load(node).protected.into_iter().take(MAX_HARMS);
        let listed = protected.map(|(object, annotation)| {
            harm(HarmKind::Protected, object, format!("it has {annotation}"))
        });
        harms.insert(node, listed.collect());
    }
    for ((kind, _), trouble) in heaviest_first {
        let listed = harms.entry(trouble.node).or_default();
        if listed.len() < MAX_HARMS {
            listed.push(harm(
                kind,
                model.pod_ref(trouble.pod),
                reporter.message(trouble),
            ));
        }
    }
    harms
}

pub(super) fn of_hold(machine: &str) -> Harm {
    let message = format!(
        "it has {HOLD}, so once it is deleted it stays, undrained, until the hold is undone"
    );
    harm(
        HarmKind::Protected,
        ObjectRef::named("Machine", machine),
        message,
    )
}

fn harm(kind: HarmKind, object: ObjectRef, message: String) -> Harm {
    Harm {
        kind: kind.into(),
        object: Some(object),
        message,
    }
}
