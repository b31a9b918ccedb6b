//! `why`: says what holds every deleting Machine, or one Machine, Node, MachineDeployment, Cluster or NodeMaintenance.
//!
//! Each form opens its sources once, and gives `watch::show` a function that builds the answer from them.

mod cluster;
mod machine;
mod maintenance;
pub(crate) mod network;
mod render;
mod rollout;
mod rollout_end;
mod story;

use jiff::Timestamp;
use offramp::{Blocker, Failure};
use serde::Serialize;

use crate::Ending;
use crate::maintenances::{self, MaintenanceView};
use crate::page::Page;
use crate::removals::{NodePreviews, Records, RemovalView, Sources, is_deleting_or_held};
use crate::session::Session;
use crate::source::absent_if;
use crate::target::{Kind, Target};
use crate::watch::{self, Answer, Facts};

const EXAMPLES: &str = "Examples:
  kubectl offramp why
  kubectl offramp why machine/prod-md-0-x7k2p
  kubectl offramp why machinedeployment/prod-md-0 --wait
  kubectl offramp why cluster/prod -n fleet";

/// Say what holds each deleting Machine and each NodeMaintenance, or what held a Machine that is gone
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// machine/NAME, node/NAME, machinedeployment/NAME, cluster/NAME, nodemaintenance/NAME or a Machine's NS/NAME
    /// [default: all in progress]
    #[arg(value_name = "OBJECT", num_args = 0..=2)]
    object: Vec<String>,
    /// Keep showing it as it changes
    #[arg(short, long)]
    watch: bool,
    /// Follow a MachineDeployment's rollout or scale-down. Exit with 0 when it is done, and with 3 when it needs a person
    #[arg(long, conflicts_with = "watch", requires = "object")]
    wait: bool,
    /// Accepted for kubectl's sake: without -n, every namespace is searched
    #[arg(short = 'A', long = "all-namespaces")]
    _all_namespaces: bool,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    if args.object.is_empty() {
        show_all(session, args.watch).await?;
        return Ok(Ending::Done);
    }
    let target = Target::parse(&args.object, session.chosen_namespace()?)?;
    if args.wait && target.kind != Kind::MachineDeployment {
        return Err(
            Failure::invalid("--wait follows only machinedeployment/NAME")
                .with_remedy("Use --watch.")
                .into(),
        );
    }
    let search = session
        .search(target.namespace.as_deref(), args.watch || args.wait)
        .await?;
    match target.kind {
        Kind::NodeMaintenance => maintenance::show(session, search, &target).await?,
        Kind::Node if maintenance::show_of_node(session, &search, &target.name).await? => {}
        Kind::Machine | Kind::Node => machine::show(session, search, &target).await?,
        Kind::MachineDeployment => return rollout::show(session, search, &target, args.wait).await,
        Kind::Cluster => cluster::show(session, search, &target).await?,
    }
    Ok(Ending::Done)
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
}

async fn show_all(session: &Session, is_watching: bool) -> anyhow::Result<()> {
    let search = session
        .search(session.chosen_namespace()?, is_watching)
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
    watch::show(session, is_watching, build_answer).await
}
