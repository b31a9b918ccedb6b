//! Carrying a plan out: claim the set, mark the victims, wait until Cluster API has seen the marks, then set the
//! count. Any conflict starts it over.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::scale_planner::v1::{ApplyScaleDownRequest, ApplyScaleDownResponse, Plan};
use offramp::{ErrorReason, Failure};
use offramp_clusters::{explain, with_timeout};
use offramp_kinds::api::{is_missing_right, is_refusal, is_stale};
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, Annotations, Pin, ScaleDownPlan};
use offramp_runtime::off_the_runtime;
use serde_json::json;

use crate::read::{self, State, Target};
use crate::{Planner, handshake, machines, plan, refusals, terms};

/// A rollout elsewhere in the Cluster brings new departures all the time, and must not hold a scale-down for ever.
const MAX_REPLANS_FOR_ROOM: usize = 3;

enum Setback {
    Conflict,
    /// A Machine of another set has been marked or deleted, and the plan may have counted on it as room.
    LessRoom,
    /// The count has certainly not been written, and another pass would fare no better.
    Rejected(Failure),
    /// The write may yet land, so the marks have to stay.
    Failed(Failure),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<kube::Error> for Setback {
    fn from(error: kube::Error) -> Self {
        let failure = explain("writing the scale-down", &error);
        if is_stale(&error) {
            Self::Conflict
        } else if matches!(&error, kube::Error::Api(status) if is_missing_right(status)) {
            Self::Rejected(failure)
        } else if is_refusal(&error) {
            let remedy =
                "Do what the message asks, or check the admission policy or webhook that it names.";
            Self::Rejected(
                Failure::new(ErrorReason::ScaleDownRefused, failure.message).with_remedy(remedy),
            )
        } else {
            Self::Failed(failure)
        }
    }
}

pub(crate) async fn apply(
    planner: &Planner,
    request: ApplyScaleDownRequest,
) -> Result<ApplyScaleDownResponse, Failure> {
    let wish = request.scale_down.unwrap_or_default();
    let (replicas, strategy) = terms(&wish)?;
    let target = Target::new(
        &planner.workloads,
        wish.cluster.as_ref(),
        &wish.kind,
        &wish.name,
    )?;
    let mut attempt = Attempt {
        nonce: fastrand::u32(..),
        replicas: Some(replicas).filter(|_| !request.mark_only),
        minds_room: true,
    };
    let mut workload = None;
    let mut rejection = None;
    let mut rivalries = 0;
    let mut replans_for_room = 0;
    let mut found_a_plan = false;
    loop {
        let state = target.read().await?;
        let written = state.written_plan();
        let has_rival = written
            .as_ref()
            .is_some_and(|plan| plan.nonce != attempt.nonce);
        found_a_plan |= has_rival;
        let refusal = rejection
            .clone()
            .or_else(|| refusals::find(&state, replicas, request.mark_only))
            .or_else(|| refusals::outdated(&state, replicas, request.if_generation));
        if let Some(refusal) = refusal {
            match remove_own_marks(&target, &state, attempt.nonce).await {
                Err(Setback::Conflict) => continue,
                _ => return Err(refusal),
            }
        }
        let Some(known) = &workload else {
            // This takes long enough for the set to change, so it is read once, and the set again after it.
            workload =
                Some(read::workload_for_plan(&planner.workloads, &planner.memory, &state).await?);
            continue;
        };
        if !refusals::is_unsettled(&state) {
            // Marks that somebody else has been told of stand. This call's own may yet give way to a better choice.
            let standing = written.filter(|_| found_a_plan || replans_for_room == 0);
            let snapshot = state.snapshot(
                known.clone(),
                standing.as_ref().map(|plan| plan.id.as_str()),
            );
            let planned =
                off_the_runtime(move || Ok(plan(&snapshot, replicas, strategy, Timestamp::now())))
                    .await?;
            let refusal = refusals::for_harm(&planned).filter(|_| request.fail_on_harm);
            let outcome = match refusal {
                Some(_) => remove_own_marks(&target, &state, attempt.nonce).await,
                None => carry_out(&target, &state, &planned, attempt).await,
            };
            match outcome {
                Ok(()) => {
                    return Ok(ApplyScaleDownResponse {
                        plan: Some(planned),
                        refusal: refusal.unwrap_or_default(),
                    });
                }
                Err(Setback::Failed(failure)) => return Err(failure),
                Err(Setback::Rejected(failure)) => rejection = Some(failure),
                Err(Setback::LessRoom) => {
                    replans_for_room += 1;
                    attempt.minds_room = replans_for_room < MAX_REPLANS_FOR_ROOM;
                }
                Err(Setback::Conflict) => {}
            }
        }
        // Rivals take the claim from each other until one stays away for the other's whole handshake.
        rivalries += u32::from(has_rival);
        let pause = fastrand::u64(200..1500 << rivalries.min(3));
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
}

#[derive(Clone, Copy)]
struct Attempt {
    /// Tells this call's claim from a rival's.
    nonce: u32,
    /// None to leave the count alone.
    replicas: Option<usize>,
    minds_room: bool,
}

/// Marks from an earlier pass of this call would decide some later scale-down.
async fn remove_own_marks(target: &Target<'_>, state: &State, nonce: u32) -> Result<(), Setback> {
    let has_claim = state.written_plan().is_some_and(|plan| plan.nonce == nonce);
    if !has_claim || refusals::has_surplus(state) {
        return Ok(());
    }
    let attempt = Attempt {
        nonce,
        replicas: None,
        minds_room: false,
    };
    carry_out(target, state, &Plan::default(), attempt).await
}

async fn carry_out(
    target: &Target<'_>,
    state: &State,
    planned: &Plan,
    attempt: Attempt,
) -> Result<(), Setback> {
    let Attempt {
        nonce,
        replicas,
        minds_room,
    } = attempt;
    let named: BTreeSet<&str> = planned
        .victims
        .iter()
        .map(|victim| victim.machine.as_str())
        .collect();
    let (victims, others): (Vec<&Machine>, Vec<&Machine>) = state
        .machines
        .iter()
        .filter(|machine| !is_deleting(*machine))
        .partition(|machine| named.contains(machine.name_any().as_str()));
    let before = state.written_plan().unwrap_or_default();
    let spared: Vec<_> = others
        .into_iter()
        .filter(|it| {
            before.machines.contains(&it.name_any()) || marks::scale_down_marks(it).next().is_some()
        })
        .collect();
    let recount = replicas.filter(|replicas| *replicas != refusals::count(&state.pool));
    if victims.is_empty() && spared.is_empty() && recount.is_none() && before.id.is_empty() {
        return Ok(());
    }

    // A rival that read the set before this write now conflicts on its own count.
    let id = format!("{}{:016x}", marks::PLAN_ID_PREFIX, fastrand::u64(..));
    let claim = ScaleDownPlan {
        id: if before.id.is_empty() { id } else { before.id },
        nonce,
        machines: names(victims.iter().chain(&spared).copied()),
    };
    target
        .patch_pool(claiming(
            state.pool.metadata.resource_version.clone(),
            Some(&claim),
        ))
        .await?;

    for machine in &spared {
        spare(target, machine, &claim.id).await?;
    }
    for machine in &victims {
        if marks::plan_mark(machine).map_or(
            !machine.annotations().contains_key(DELETE_MACHINE),
            |mark| mark != claim.id,
        ) {
            annotate(
                target,
                machine,
                vec![(DELETE_MACHINE, Some(claim.id.clone()))],
            )
            .await?;
        }
    }
    if !named.is_empty() && !handshake::capi_catches_up(target, state, &named).await? {
        return Err(Setback::Rejected(unconfirmed(state)));
    }

    let now = target.read().await?;
    if now.written_plan().as_ref() != Some(&claim)
        || !takes_the_same_machines(state, &now, &named, &spared)
    {
        return Err(Setback::Conflict);
    }
    // Two sets that are scaled down at once each mark before they look, so at least one sees the other.
    let has_less_room = !state
        .staying_elsewhere()
        .is_subset(&now.staying_elsewhere());
    if minds_room && has_less_room && !victims.is_empty() && !planned.blind() {
        return Err(Setback::LessRoom);
    }
    // While marks wait for somebody else to lower the count, the plan stays on the set to vouch for them.
    let kept = ScaleDownPlan {
        machines: names(victims.iter().copied()),
        ..claim
    };
    let mut patch = claiming(
        now.pool.metadata.resource_version,
        Some(&kept).filter(|_| replicas.is_none() && !victims.is_empty()),
    );
    if let Some(replicas) = recount {
        patch["spec"] = json!({"replicas": replicas});
    }
    target.patch_pool(patch).await?;
    tracing::info!(set = %state.object, ?recount, victims = ?named, "applied a scale-down");
    Ok(())
}

fn unconfirmed(state: &State) -> Failure {
    let (set, patience) = (&state.object, handshake::PATIENCE);
    let message = format!(
        "Cluster API has not confirmed in {patience:?} that it sees the marks, so {set} is unchanged."
    );
    Failure::new(ErrorReason::ApiError, message).with_remedy(
        "Check that Cluster API's controller is running and keeping up, then try again.",
    )
}

fn claiming(version: Option<String>, plan: Option<&ScaleDownPlan>) -> serde_json::Value {
    let plan = plan.map(|plan| json!(plan).to_string());
    json!({"metadata": {"resourceVersion": version, "annotations": {marks::SCALE_DOWN_PLAN: plan}}})
}

/// A Machine that has begun deleting, or been marked, since the plan was made would take a victim's place.
fn takes_the_same_machines(
    planned: &State,
    now: &State,
    victims: &BTreeSet<&str>,
    spared: &[&Machine],
) -> bool {
    let goes_first = |machine: &&Machine| machines::is_leaving(machine);
    let is_expected = |it: &&Machine| {
        victims.contains(it.name_any().as_str()) || (goes_first(it) && !spared_here(it, spared))
    };
    let leaving = |state: &State| {
        names(
            state
                .machines
                .iter()
                .filter(|machine| is_deleting(*machine)),
        )
    };
    now.pool.metadata.generation == planned.pool.metadata.generation
        && names(&now.machines) == names(&planned.machines)
        && leaving(now) == leaving(planned)
        && names(now.machines.iter().filter(goes_first))
            == names(planned.machines.iter().filter(is_expected))
}

/// It was ours to unmark. A person's mark stays.
fn spared_here(machine: &Machine, spared: &[&Machine]) -> bool {
    marks::plan_mark(machine).is_some()
        && spared
            .iter()
            .any(|other| other.metadata.uid == machine.metadata.uid)
}

fn names<M: std::borrow::Borrow<Machine>>(
    machines: impl IntoIterator<Item = M>,
) -> BTreeSet<String> {
    machines
        .into_iter()
        .map(|machine| machine.borrow().name_any())
        .collect()
}

/// A rival may be about to mark this Machine, under the version that it read. Changing it makes that fail.
async fn spare(target: &Target<'_>, machine: &Machine, id: &str) -> Result<(), Setback> {
    let unmark = marks::plan_mark(machine).map(|_| (DELETE_MACHINE, None));
    let touched = annotate(
        target,
        machine,
        unmark
            .into_iter()
            .chain([(marks::SPARED, Some(id.to_owned()))])
            .collect(),
    )
    .await?;
    annotate(target, &touched, vec![(marks::SPARED, None)])
        .await
        .map(drop)
}

async fn annotate(
    target: &Target<'_>,
    machine: &Machine,
    changes: Annotations,
) -> Result<Machine, Setback> {
    let patch = marks::annotation_patch(machine, changes, Pin::Version);
    Ok(with_timeout(target.api::<Machine>().patch(
        &machine.name_any(),
        &marks::patch_params(),
        &patch,
    ))
    .await?)
}
