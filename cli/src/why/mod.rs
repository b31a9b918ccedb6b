//! `why`.

mod cluster;
mod gather;
mod render;

use jiff::Timestamp;
use kube::Resource;
use offramp::{Failure, text};
use offramp_kinds::{Decoded, reference};
use serde_json::json;

use crate::session::{Session, split_kind};
use crate::{Ending, page};

const EXAMPLES: &str = "Examples:
  kubectl offramp why
  kubectl offramp why machine/prod-md-0-x7k2p -n fleet
  kubectl offramp why cluster/prod -n fleet";

/// Say what holds each deleting Machine, whether or not offramp manages it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machine/NAME or cluster/NAME [default: every removal in progress]
    #[arg(value_name = "OBJECT")]
    object: Option<String>,
    /// Accepted for kubectl's sake: without -n, every namespace is searched
    #[arg(short = 'A', long = "all-namespaces")]
    _all_namespaces: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let Some(object) = args.object else {
        let removals = gather::in_progress(session, session.chosen_namespace()?, None).await?;
        session.show(&json!({"removals": removals}), |page, _| {
            render::overview(page, &removals, Timestamp::now())
        })?;
        return Ok(Ending::Done);
    };
    let (kind, name) = split_kind(&object);
    text::check_name("the name", name)?;
    match kind.as_deref() {
        None | Some("machine" | "ma") => {
            let removal = gather::one(session, &session.namespace().await?, name).await?;
            session.show(&removal, |page, removal| {
                render::detail(page, removal, Timestamp::now())
            })?;
        }
        Some("cluster" | "cl") => {
            let cluster = session.cluster(name).await?;
            let teardown = cluster::gather(session, &cluster).await?;
            let removals =
                gather::in_progress(session, Some(&cluster.namespace), Some(&cluster.name)).await?;
            session.show(
                &json!({"cluster": teardown, "removals": removals}),
                |page, _| {
                    cluster::render(page, &teardown, Timestamp::now());
                    page.gap();
                    render::overview(page, &removals, Timestamp::now());
                },
            )?;
        }
        Some(_) => {
            return Err(Failure::invalid(format!(
                "{object:?} is neither machine/NAME nor cluster/NAME"
            ))
            .into());
        }
    }
    Ok(Ending::Done)
}

/// One object that cannot be decoded must not hide the others, so it is named and left out.
fn whole_or_named<K: Resource<DynamicType = ()>>(decoded: Decoded<K>) -> Option<K> {
    let Some(error) = &decoded.error else {
        return Some(decoded.object);
    };
    let warning = format!(
        "{} cannot be decoded, and is left out: {error}",
        reference(&decoded)
    );
    page::warn(&text::printable(&warning));
    None
}
