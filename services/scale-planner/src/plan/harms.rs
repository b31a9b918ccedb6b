//! Whom a removal hurts, and how much that counts.

use std::collections::HashMap;

use offramp::ObjectRef;
use offramp::scale_planner::v1::{Harm, HarmKind};
use offramp_forecast::{Load, Model, NodeId, Reporter, Trouble, TroubleKind};

const MAX_HARMS: usize = 20;

/// Somebody has asked in so many words, and that outranks a few harms that nobody has spoken of.
const PROTECTED: usize = 16;
/// It cannot be undone.
const LOST: usize = 8;
/// A person has to act, and then all is as before.
const STRANDED_OR_BLOCKED: usize = 4;
/// Its operator lifts the budget, as a rule, so this only takes time.
const WAITS_FOR_OPERATOR: usize = 1;

pub(super) struct Weight {
    /// Of the harms that do not depend on room.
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

/// A restart is the ordinary cost of a scale-down, and no harm.
fn as_harm(kind: TroubleKind) -> Option<(HarmKind, usize)> {
    match kind {
        TroubleKind::Lost => Some((HarmKind::Lost, LOST)),
        TroubleKind::Stranded(_) => Some((HarmKind::Stranded, STRANDED_OR_BLOCKED)),
        TroubleKind::HeldByOperator(_) => Some((HarmKind::BlocksDrain, WAITS_FOR_OPERATOR)),
        _ if kind.holds_the_drain() => Some((HarmKind::BlocksDrain, STRANDED_OR_BLOCKED)),
        _ => None,
    }
}

/// Where there are too many to list, the heaviest are kept.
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

fn harm(kind: HarmKind, object: ObjectRef, message: String) -> Harm {
    Harm {
        kind: kind.into(),
        object: Some(object),
        message,
    }
}
