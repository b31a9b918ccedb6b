//! `hold`: sets or removes the annotation that tells the orchestrator to stop a Machine's removal.

use offramp_kinds::marks::{self, pace};
use offramp_kinds::{is_deleting, kubectl, reference};
use serde_json::json;

use crate::Ending;
use crate::session::Session;

const EXAMPLES: &str = "Examples:
  kubectl offramp hold machine/prod-md-0-x7k2p -n fleet
  kubectl offramp hold machine/prod-md-0-x7k2p -n fleet --undo";

/// Stop evicting one Machine's pods, and keep the Machine, until --undo
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machine/NAME or NS/NAME
    #[arg(value_name = "MACHINE", required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// Let the removal go on
    #[arg(long)]
    undo: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let machine = super::read(&args.object, session).await?;
    let name = reference(&machine);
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
        super::annotate(
            &machine,
            vec![(pace::HOLD, Some("true".to_owned()))],
            session,
        )
        .await?;
        let effect = match is_deleting(&machine) {
            true => "No more pods are evicted, and a cordon stays.",
            false => "If it is deleted, its drain does not begin.",
        };
        let undo = kubectl::offramp("hold", &name, &["--undo"]);
        format!("{name} is held. {effect} To undo that: {undo}")
    };
    let answer = json!({"machine": name, "held": !args.undo});
    session.show(&answer, |page, _| page.remedy("", &outcome))?;
    Ok(Ending::Done)
}
