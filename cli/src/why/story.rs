//! What a removal's record tells: its steps, what held it, and what was asked for, forced, surged or lost.

use jiff::Timestamp;
use offramp::{ObjectRef, text};
use offramp_kinds::marks::pace;
use offramp_kinds::records::{
    ForcedPod, Loss, RemovalStatus, Request, StepRecord, StoredRef, SurgedPod, Wait,
    waits_that_mattered,
};
use offramp_kinds::time::{self, moment};

use crate::page::Page;
use crate::withdrawals;

const OBJECTS_SHOWN: usize = 5;
const WAITS_SHOWN: usize = 10;

pub(super) fn render(page: &mut Page, record: &RemovalStatus, now: Timestamp) {
    timeline(page, record, now);
    waits(page, record, now);
    let names = |objects: &[StoredRef]| objects.iter().map(name).collect();
    let lost = if record.have_losses_happened() {
        "Lost:    "
    } else {
        "To lose: "
    };
    let unlisted = record.unlisted;
    let lists: [(&str, Vec<String>, u32); 6] = [
        (
            "Surged:  ",
            record.surged.iter().map(surge).collect(),
            unlisted.surged,
        ),
        (
            "Forced:  ",
            record.forced.iter().map(forcing).collect(),
            unlisted.forced,
        ),
        (
            lost,
            record.all_losses().iter().map(loss).collect(),
            unlisted.losses,
        ),
        ("Left:    ", names(&record.left), unlisted.left),
        ("Freed:   ", names(&record.freed), unlisted.freed),
        ("Ignored: ", record.ignored_settings.clone(), 0),
    ];
    page.gap();
    // A later request takes an earlier one back, so none may be left out.
    for (index, asked) in record.requests.iter().enumerate() {
        page.hanging(
            if index == 0 { "Asked:   " } else { "         " },
            &request(asked),
        );
    }
    for (lead, lines, unlisted) in lists {
        let indent = " ".repeat(lead.len());
        for (index, line) in lines.iter().take(OBJECTS_SHOWN).enumerate() {
            page.hanging(if index == 0 { lead } else { &indent }, line);
        }
        let listed = lines.len().saturating_sub(OBJECTS_SHOWN);
        let more = listed + unlisted as usize;
        if unlisted > 0 {
            page.hanging(
                &indent,
                &format!("and {more} more, of which -o yaml lists {listed}"),
            );
        } else if more > 0 {
            page.hanging(&indent, &format!("and {more} more, which -o yaml lists"));
        }
    }
    let mut warnings = withdrawals::Warnings::default();
    for surged in &record.surged {
        let withdrawal = surged.withdrawal.as_ref().map(Into::into);
        if let Some(withdrawal) = withdrawal.filter(|it| warnings.is_due(it)) {
            withdrawals::warn(page, &ObjectRef::from(&surged.pod), &withdrawal);
        }
    }
}

fn timeline(page: &mut Page, record: &RemovalStatus, now: Timestamp) {
    if record.steps.is_empty() {
        return;
    }
    let row = |step: &StepRecord| {
        let end = step.end_time.as_ref().map_or(now, |end| end.0);
        let took = time::elapsed(step.start_time.0, end);
        let took = if took.as_secs() < 60 {
            format!("{:.1}s", took.as_secs_f64())
        } else {
            time::brief(took)
        };
        let outcome = step.outcome.map_or("in progress", |outcome| outcome.name());
        vec![
            step.name.to_string(),
            moment(step.start_time.0),
            took,
            outcome.to_owned(),
        ]
    };
    page.gap();
    let header = ["STEP", "STARTED", "TOOK", "OUTCOME"];
    page.table_with(&header, &record.steps, row, |page, step| {
        if !step.message.is_empty() {
            page.hanging("  ", &step.message);
        }
    });
}

fn waits(page: &mut Page, record: &RemovalStatus, now: Timestamp) {
    let waits = waits_that_mattered(&record.waits, now);
    if waits.is_empty() {
        return;
    }
    let row = |wait: &&Wait| {
        let so_far = if wait.since.is_some() { " so far" } else { "" };
        let lasted = format!("{}{so_far}", time::brief(wait.lasted(now)));
        vec![wait.reason.clone(), lasted, name(&wait.subject)]
    };
    let rows = waits.iter().take(WAITS_SHOWN).map(row);
    page.gap();
    page.table(&["HELD BY", "FOR", "OBJECT"], rows);
}

fn name(object: &StoredRef) -> String {
    ObjectRef::from(object).to_string()
}

fn request(request: &Request) -> String {
    let what = match request.annotation.as_str() {
        pace::FORCED_AT if request.value == Request::REMOVED => {
            "kubectl offramp force --undo".to_owned()
        }
        pace::FORCED_AT => "kubectl offramp force".to_owned(),
        annotation => format!("{annotation}={}", request.value),
    };
    format!("{}  {what}", moment(request.time.0))
}

fn surge(surged: &SurgedPod) -> String {
    let mut outcome = match surged.why.as_str() {
        "" => surged.outcome.clone(),
        why => format!("{}: {why}", surged.outcome),
    };
    if let Some(withdrawal) = surged
        .withdrawal
        .as_ref()
        .filter(|it| it.withdrawn || !it.why.is_empty())
    {
        outcome = format!("{outcome}; {}", withdrawals::brief(&withdrawal.into()));
    }
    format!("{} ({outcome})", name(&surged.pod))
}

fn forcing(forced: &ForcedPod) -> String {
    let doubt = if forced.unconfirmed {
        ", not confirmed"
    } else {
        ""
    };
    let mut line = format!("{} ({}{doubt})", name(&forced.pod), forced.method);
    if !forced.budgets.is_empty() {
        let budgets: Vec<_> = forced.budgets.iter().map(name).collect();
        line += &format!(", past {}", text::capped_list(&budgets, 3));
    }
    if let Some(seconds) = forced.grace_period_seconds {
        line += &format!(", with {seconds}s of grace");
    }
    line
}

fn loss(loss: &Loss) -> String {
    let pod = name(&loss.pod);
    let volumes = text::capped_list(&loss.lost_volumes, 3);
    match (loss.with_instance, loss.lost_for_good) {
        (true, true) => format!("{pod}, which went with the instance, and which nothing recreates"),
        (true, false) if loss.lost_volumes.is_empty() => {
            format!("{pod}, which went with the instance")
        }
        (true, false) => format!("{pod}, which went with the instance, and its emptyDir {volumes}"),
        (false, true) => format!("{pod}, which nothing recreates"),
        (false, false) => format!("the emptyDir {volumes} of {pod}"),
    }
}
