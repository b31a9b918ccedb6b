//! `hold`: sets or removes the annotation that tells the orchestrator to stop a Machine's removal.

use offramp_kinds::marks::{self, pace};
use offramp_kinds::{is_deleting, kubectl, reference};
use serde_json::json;

use crate::Ending;
use crate::session::Session;

const EXAMPLES: &str = "Examples:
  kubectl offramp hold machine/prod-md-0-x7k2p -n fleet --reason 'restoring its database'
  kubectl offramp hold machine/prod-md-0-x7k2p -n fleet --undo";

/// Stop evicting one Machine's pods, and keep the Machine, until --undo
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machine/NAME or node/NAME
    #[arg(required = true, num_args = 1..=2)]
    target: Vec<String>,
    /// Why, for whoever finds the hold
    #[arg(long, value_name = "TEXT", conflicts_with = "undo", value_parser = parse_reason)]
    reason: Option<String>,
    /// Let the removal go on
    #[arg(long)]
    undo: bool,
}

/// The reason is the annotation's value, and the value `false` holds nothing.
fn parse_reason(text: &str) -> Result<String, String> {
    match text.trim() {
        reason if reason.len() > pace::MAX_REASON_BYTES => {
            Err(format!("it has over {} bytes", pace::MAX_REASON_BYTES))
        }
        reason if reason.eq_ignore_ascii_case("false") => {
            Err("to lift a hold, use --undo".to_owned())
        }
        reason => Ok(reason.to_owned()),
    }
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let machine = super::read(&args.target, session).await?;
    let name = reference(&machine);
    let reason = args.reason.as_deref().or(pace::hold_reason(&machine));
    let outcome = if args.undo {
        super::annotate(&machine, vec![(pace::HOLD, None)], session).await?;
        match pace::is_held(&machine) {
            true => format!("{name} is no longer held."),
            false => format!("{name} was not held."),
        }
    } else {
        anyhow::ensure!(
            marks::has_hook(&machine),
            "{name} cannot be held, because offramp's hook is not on it: offramp does not manage it, or has already let it go"
        );
        let value = reason.unwrap_or("true").to_owned();
        super::annotate(&machine, vec![(pace::HOLD, Some(value))], session).await?;
        let effect = match is_deleting(&machine) {
            true => "No more pods are evicted, and a cordon stays.",
            false => "If it is deleted, its drain does not begin.",
        };
        let undo = kubectl::offramp("hold", &name, &["--undo"]);
        format!("{name} is held. {effect} To undo that: {undo}")
    };
    let answer = json!({"machine": name, "held": !args.undo, "reason": reason});
    session.show(&answer, |page, _| page.remedy("", &outcome))?;
    Ok(Ending::Done)
}
