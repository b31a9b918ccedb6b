//! `why`: says what holds every deleting Machine, or any one target.
//!
//! Each form opens its sources once, and gives `watch::follow` a function that builds the answer from them.

mod cluster;
mod group;
mod machine;
mod maintenance;
pub(crate) mod network;
mod render;
mod rollout;
mod rollout_end;
mod story;

use jiff::Timestamp;
use offramp::Blocker;
use serde::Serialize;

use crate::Ending;
use crate::maintenances::{self, MaintenanceView};
use crate::page::Page;
use crate::removals::{self, NodePreviews, Records, RemovalView, Sources, is_deleting_or_held};
use crate::session::Session;
use crate::source::absent_if;
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts, Follow};

const EXAMPLES: &str = "Examples:
  kubectl offramp why
  kubectl offramp why machine/prod-md-0-x7k2p
  kubectl offramp why machinedeployment/prod-md-0 --wait
  kubectl offramp why cluster/prod -n fleet";

/// Say what holds each deleting Machine and each NodeMaintenance, or what held a Machine that is gone
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Such as machine/NAME, node/NAME, machinedeployment/NAME or cluster/NAME [default: all in progress]
    #[arg(num_args = 0..=2)]
    target: Vec<String>,
    /// Keep showing it as it changes
    #[arg(short, long)]
    watch: bool,
    /// Follow it to its end. Exit with 0 when it is done, and with 3 when it needs a person
    #[arg(long, conflicts_with = "watch")]
    wait: bool,
    /// Accepted for kubectl's sake: without -n, every namespace is searched
    #[arg(short = 'A', long = "all-namespaces")]
    _all_namespaces: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    let follow = match (args.wait, args.watch) {
        (true, _) => Follow::Wait,
        (_, true) => Follow::Watch,
        _ => Follow::Once,
    };
    let Some(target) = Target::optional(&args.target, Kind::Machine, session)? else {
        return show_all(session, follow).await;
    };
    let search = session
        .search(target.namespace.as_deref(), follow != Follow::Once)
        .await?;
    if target.kind == Kind::Node
        && let Some(ending) =
            maintenance::show_of_node(session, &search, &target.name, follow).await?
    {
        return Ok(ending);
    }
    match target.kind {
        Kind::NodeMaintenance => maintenance::show(session, search, &target, follow).await,
        Kind::Machine | Kind::Node => machine::show(session, search, &target, follow).await,
        Kind::MachineDeployment => rollout::show(session, search, &target, follow).await,
        Kind::MachineSet | Kind::MachinePool | Kind::ControlPlane => {
            group::show(session, search, target, follow).await
        }
        Kind::Cluster => cluster::show(session, search, &target, follow).await,
    }
}

#[derive(Serialize)]
struct Overview {
    removals: Vec<RemovalView>,
    /// What would hold a removal that has not begun.
    ahead: Vec<Blocker>,
    maintenances: Vec<MaintenanceView>,
}

impl Answer for Overview {
    fn render(&self, page: &mut Page, now: Timestamp) {
        render::overview(page, &self.removals, now);
        render::ahead(page, &self.ahead);
        maintenances::table(page, &self.maintenances, true, now);
    }

    fn facts(&self) -> Facts {
        let mut facts: Facts = self.removals.iter().map(render::fact).collect();
        facts.insert("removals".to_owned(), self.removals.len().to_string());
        facts.extend(self.ahead.iter().map(render::fact_ahead));
        facts.extend(self.maintenances.iter().map(MaintenanceView::fact));
        facts
    }

    fn ending(&self) -> Option<Ending> {
        let of_maintenances = self.maintenances.iter().map(MaintenanceView::ending);
        let endings = Vec::from_iter(of_maintenances.chain([removals::ending(&self.removals)]));
        let needs_person = endings.contains(&Some(Ending::Blocked));
        (needs_person || !endings.contains(&None)).then(|| Ending::blocked_if(needs_person))
    }
}

async fn show_all(session: &Session, follow: Follow) -> anyhow::Result<Ending> {
    let search = session
        .search(session.chosen_namespace()?, follow != Follow::Once)
        .await?;
    let maintenances = maintenances::open(&search).await;
    let machines = absent_if(
        maintenances.is_some(),
        search.open_required(is_deleting_or_held).await,
    )?;
    let sources = Sources::open(&search, machines, Records::Unfinished).await;
    let previews = NodePreviews::new(session.workloads().await?.clone());
    let build_answer = async || {
        sources.check_watches()?;
        let mut removals = sources.in_progress();
        previews.explain(&mut removals).await;
        let ahead = sources.ahead().into_iter().map(|(_, it)| it).collect();
        Ok(Overview {
            removals,
            ahead,
            maintenances: maintenances::in_progress(&maintenances),
        })
    };
    watch::follow(session, follow, build_answer).await
}
