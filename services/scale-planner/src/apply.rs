//! Carrying a plan out, so that Cluster API removes the plan's victims and no other Machine.
//!
//! 1. Claim the set: write the plan into an annotation on it, with a nonce that identifies this call.
//! 2. Mark the victims, and unmark the Machines that an earlier plan marked and this one spares.
//! 3. Wait until Cluster API has seen the marks.
//! 4. Check that the claim and the Machines are unchanged, and set the count.
//!
//! Each write is conditional on a resourceVersion, and any conflict starts a new pass with a new read. A rival is
//! another call for the same set. The passes have no limit of their own: the caller's deadline ends them.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use offramp::scale_planner::v1::{ApplyScaleDownRequest, ApplyScaleDownResponse, Plan};
use offramp::{ErrorReason, Failure, text};
use offramp_clusters::{explain, with_timeout};
use offramp_kinds::api::{DO_WHAT_ADMISSION_ASKS, is_refusal, is_stale};
use offramp_kinds::capi::{DELETE_MACHINE, Machine};
use offramp_kinds::is_deleting;
use offramp_kinds::marks::{self, Annotations, Pin, ScaleDownPlan};
use offramp_kinds::refusal::is_missing_right;
use offramp_runtime::off_the_runtime;
use serde_json::json;

use crate::read::{Planner, State, Target};
use crate::{handshake, input::replicas_and_strategy, machines, plan::plan, refusals};

/// A plan is made again when a Machine of another set starts to leave. During a rollout of another set that happens all
/// the time, so after this many replans the scale-down goes ahead regardless.
const MAX_REPLANS_FOR_ROOM: usize = 3;

/// Why a pass did not finish.
enum Setback {
    /// The set or one of its Machines has changed since it was read. The next pass reads them again.
    Conflict,
    /// A Machine of another set has been marked or deleted, and the plan may have counted on it as room.
    LessRoom,
    /// The count has certainly not been written, and another pass would fare no better.
    Rejected(Failure),
    /// Any other failure. If it was the write of the count, that may yet land, so the marks have to stay.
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
            Self::Rejected(
                Failure::new(ErrorReason::ScaleDownRefused, failure.message)
                    .with_remedy(DO_WHAT_ADMISSION_ASKS),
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
    let scale_down = request.scale_down.unwrap_or_default();
    let (replicas, strategy) = replicas_and_strategy(&scale_down)?;
    let target = planner.target_of(&scale_down)?;
    let mut attempt = Attempt {
        nonce: fastrand::u32(..),
        replicas: (!request.mark_only).then_some(replicas),
        replans_if_less_room: true,
    };
    let mut workload = None;
    let mut rejection = None;
    let mut passes_with_rival = 0;
    let mut replans_for_room = 0;
    let mut has_seen_other_plan = false;
    loop {
        let state = target.read().await?;
        let written = state.written_plan();
        let has_rival = written
            .as_ref()
            .is_some_and(|plan| plan.nonce != attempt.nonce);
        has_seen_other_plan |= has_rival;
        let refusal = rejection
            .clone()
            .or_else(|| refusals::find(&state, replicas, request.mark_only))
            .or_else(|| refusals::outdated(&state, replicas, request.if_generation));
        if let Some(refusal) = refusal {
            match remove_own_marks(&target, &state, attempt.nonce).await {
                Err(Setback::Conflict) => continue,
                Ok(()) => return Err(refusal),
                Err(_) => {
                    return Err(with_marks_left(
                        refusal,
                        &state,
                        state.written_plan().unwrap_or_default().machines,
                    ));
                }
            }
        }
        let Some(known) = &workload else {
            // Reading the workload cluster takes long enough for the set to change. So it is read only once, and the
            // next pass reads the set again.
            workload = Some(planner.workload_for_plan(&state).await?);
            continue;
        };
        if !refusals::is_unsettled(&state) {
            // A plan that another call wrote may have been reported to its caller, so its marks stay victims. This
            // call's own marks have been reported to nobody, so a replan for room may choose afresh.
            let keeps_marks = has_seen_other_plan || replans_for_room == 0;
            let input = state.input(known.clone(), written.filter(|_| keeps_marks));
            let planned =
                off_the_runtime(move || Ok(plan(&input, replicas, strategy, Timestamp::now())))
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
                Err(Setback::Failed(failure)) => {
                    let victims = planned.victims.into_iter().map(|it| it.machine).collect();
                    return Err(with_marks_left(failure, &state, victims));
                }
                Err(Setback::Rejected(failure)) => rejection = Some(failure),
                Err(Setback::LessRoom) => {
                    replans_for_room += 1;
                    attempt.replans_if_less_room = replans_for_room < MAX_REPLANS_FOR_ROOM;
                }
                Err(Setback::Conflict) => {}
            }
        }
        // Rivals take the claim from each other, and one finishes only if the other pauses for its whole handshake. So
        // the pause is random, and its upper bound doubles with each pass that meets a rival, up to 12 s.
        passes_with_rival += u32::from(has_rival);
        let longest_pause: u64 = 1500 << passes_with_rival.min(3);
        let pause = fastrand::u64(200..longest_pause);
        tokio::time::sleep(Duration::from_millis(pause)).await;
    }
}

/// Marks that stay choose the victims of whoever lowers the count next, so a failure must not be silent about them.
fn with_marks_left(failure: Failure, state: &State, machines: BTreeSet<String>) -> Failure {
    if machines.is_empty() {
        return failure;
    }
    let message = format!(
        "{}. These Machines may still be marked to go next: {}",
        failure.message.trim_end_matches('.'),
        text::capped_list(&Vec::from_iter(machines), 10)
    );
    let clear = marks::clear_plan_command(&state.object, state.pool.spec.replicas);
    let remedy = format!(
        "{} Try again, or if the count is unchanged clear the marks: {clear}",
        failure.remedy
    );
    Failure::new(failure.reason, message).with_remedy(remedy.trim_start())
}

#[derive(Clone, Copy)]
struct Attempt {
    /// Tells this call's claim from a rival's.
    nonce: u32,
    /// None to leave the count alone.
    replicas: Option<usize>,
    /// Whether to give the pass up if a Machine of another set starts to leave during it.
    replans_if_less_room: bool,
}

/// Takes this call's claim and marks off, by carrying out an empty plan. Left in place, the marks would decide the
/// victims of some later scale-down.
///
/// It does nothing if the claim is not this call's, or if the set has more Machines than its count, because Cluster API
/// is then about to pick victims.
async fn remove_own_marks(target: &Target<'_>, state: &State, nonce: u32) -> Result<(), Setback> {
    let has_claim = state.written_plan().is_some_and(|plan| plan.nonce == nonce);
    if !has_claim || refusals::has_surplus(state) {
        return Ok(());
    }
    let attempt = Attempt {
        nonce,
        replicas: None,
        replans_if_less_room: false,
    };
    carry_out(target, state, &Plan::default(), attempt).await
}

/// One pass through the steps at the top of this module. `state` is what `planned` was made from.
async fn carry_out(
    target: &Target<'_>,
    state: &State,
    planned: &Plan,
    attempt: Attempt,
) -> Result<(), Setback> {
    let Attempt {
        nonce,
        replicas,
        replans_if_less_room,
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
    // The Machines that are no victims now, but that an earlier plan has marked or may be about to mark.
    let spared: Vec<_> = others
        .into_iter()
        .filter(|it| {
            before.machines.contains(&it.name_any()) || marks::scale_down_marks(it).next().is_some()
        })
        .collect();
    let new_count =
        replicas.filter(|replicas| *replicas != refusals::desired_replicas(&state.pool));
    if victims.is_empty() && spared.is_empty() && new_count.is_none() && before.id.is_empty() {
        return Ok(());
    }

    // From this write on, a rival that read the set earlier conflicts when it writes its count.
    let id = format!("{}{:016x}", marks::PLAN_ID_PREFIX, fastrand::u64(..));
    let claim = ScaleDownPlan {
        id: if before.id.is_empty() { id } else { before.id },
        nonce,
        machines: names(victims.iter().chain(&spared).copied()),
    };
    target
        .patch_pool(claim_patch(
            state.pool.metadata.resource_version.clone(),
            Some(&claim),
        ))
        .await?;

    for machine in &spared {
        spare(target, machine, &claim.id).await?;
    }
    for machine in &victims {
        let needs_mark = match marks::plan_mark(machine) {
            Some(mark) => mark != claim.id,
            // A person's mark is left as it is.
            None => !machine.annotations().contains_key(DELETE_MACHINE),
        };
        if needs_mark {
            let mark = vec![(DELETE_MACHINE, Some(claim.id.clone()))];
            annotate(target, machine, mark).await?;
        }
    }
    if !named.is_empty() {
        let has_seen_marks = handshake::capi_catches_up(target, state, &named).await?;
        if !has_seen_marks {
            return Err(Setback::Rejected(unconfirmed(state)));
        }
    }

    let now = target.read().await?;
    if now.written_plan().as_ref() != Some(&claim)
        || !takes_the_same_machines(state, &now, &named, &spared)
    {
        return Err(Setback::Conflict);
    }
    // Two sets that are scaled down at once could each count on the other's victims as room. Each marks its victims
    // before it makes this check, so at least one of them sees the other's marks.
    let has_less_room = !state
        .staying_elsewhere()
        .is_subset(&now.staying_elsewhere());
    if replans_if_less_room && has_less_room && !victims.is_empty() && !planned.blind() {
        return Err(Setback::LessRoom);
    }
    // A mark counts only while its plan is on the set. So if somebody else is to lower the count, the plan stays there.
    // Otherwise this last write removes it.
    let kept = ScaleDownPlan {
        machines: names(victims.iter().copied()),
        ..claim
    };
    let keeps_plan = replicas.is_none() && !victims.is_empty();
    let mut patch = claim_patch(
        now.pool.metadata.resource_version,
        keeps_plan.then_some(&kept),
    );
    if let Some(replicas) = new_count {
        patch["spec"] = json!({"replicas": replicas});
    }
    target.patch_pool(patch).await?;
    tracing::info!(set = %state.object, recount = ?new_count, victims = ?named, "applied a scale-down");
    Ok(())
}

fn unconfirmed(state: &State) -> Failure {
    let set = &state.object;
    let patience = handshake::PATIENCE;
    let message = format!(
        "Cluster API has not confirmed in {patience:?} that it sees the marks, so {set} is unchanged."
    );
    Failure::new(ErrorReason::ApiError, message).with_remedy(
        "Check that Cluster API's controller is running and keeping up, then try again.",
    )
}

/// A patch that writes the plan on the set, or removes it for None, if the set still has this resourceVersion.
fn claim_patch(version: Option<String>, plan: Option<&ScaleDownPlan>) -> serde_json::Value {
    let plan = plan.map(|plan| json!(plan).to_string());
    json!({"metadata": {"resourceVersion": version, "annotations": {marks::SCALE_DOWN_PLAN: plan}}})
}

/// Whether Cluster API would still take exactly the victims. A Machine that has begun deleting, or been marked, since
/// the plan was made would take a victim's place.
fn takes_the_same_machines(
    planned: &State,
    now: &State,
    victims: &BTreeSet<&str>,
    spared: &[&Machine],
) -> bool {
    let goes_first = |machine: &&Machine| machines::is_leaving(machine);
    let is_expected = |it: &&Machine| {
        victims.contains(it.name_any().as_str()) || (goes_first(it) && !was_unmarked(it, spared))
    };
    let deleting = |state: &State| names(state.machines.iter().filter(|it| is_deleting(*it)));
    now.pool.metadata.generation == planned.pool.metadata.generation
        && names(&now.machines) == names(&planned.machines)
        && deleting(now) == deleting(planned)
        && names(now.machines.iter().filter(goes_first))
            == names(planned.machines.iter().filter(is_expected))
}

/// Whether this pass has removed the Machine's mark. It removes only offramp's marks, never a person's.
fn was_unmarked(machine: &Machine, spared: &[&Machine]) -> bool {
    marks::plan_mark(machine).is_some()
        && spared
            .iter()
            .any(|other| other.metadata.uid == machine.metadata.uid)
}

fn names<'a>(machines: impl IntoIterator<Item = &'a Machine>) -> BTreeSet<String> {
    machines.into_iter().map(Machine::name_any).collect()
}

/// Removes offramp's mark from the Machine, if it has one, and changes its resourceVersion either way.
///
/// A rival may be about to mark this Machine, under the version that it read. Setting and removing the `SPARED`
/// annotation makes that write conflict.
async fn spare(target: &Target<'_>, machine: &Machine, id: &str) -> Result<(), Setback> {
    let unmark = marks::plan_mark(machine).map(|_| (DELETE_MACHINE, None));
    let mut changes = Vec::from_iter(unmark);
    changes.push((marks::SPARED, Some(id.to_owned())));
    let touched = annotate(target, machine, changes).await?;
    annotate(target, &touched, vec![(marks::SPARED, None)]).await?;
    Ok(())
}

async fn annotate(
    target: &Target<'_>,
    machine: &Machine,
    changes: Annotations,
) -> Result<Machine, Setback> {
    let patch = marks::annotation_patch(machine, changes, Pin::Version);
    let (name, params) = (machine.name_any(), marks::patch_params());
    Ok(with_timeout(target.api().patch(&name, &params, &patch)).await?)
}
