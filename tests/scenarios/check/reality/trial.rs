//! One seed: predict, really drain, and follow the first remedy of whatever blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use offramp_tests::api::items;
use tokio::sync::Semaphore;

use super::apps::{App, Quirk, Shape, pick};
use super::cluster::Cluster;
use super::departure::{Departure, PATIENCE, Way};
use super::guards;
use super::pods::{Moment, has_ended};
use crate::support::*;

/// Longer than the manual gives any blocker that these clusters can have. Cluster API backs off for up to 17 minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(19 * 60);
/// A drain that should finish gets as long as any wait in the lab.
const LONG_PATIENCE: Duration = Duration::from_secs(150);
/// A controller backs off while a full quota still counts the evicted pods, and a quota is recounted every 5 minutes.
const LONGEST_RECOVERY: Duration = Duration::from_secs(7 * 60);
/// Making a cluster keeps the lab busy, and a starved lab loses its Nodes.
static SETTING_UP: Semaphore = Semaphore::const_new(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Said {
    Clean,
    /// Every finding about the drain has a doubt, or is one that only may hold it.
    Might,
    Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Happened {
    Drained,
    /// It ended, but a workload did not come back, or a pod came back to the Node.
    Damaged,
    Stuck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    CleanAndStuck,
    CleanAndDamaged,
    DryRunPassedAndStuck,
    FalseAlarm,
    RemedyFailed,
    RemedyHarmed,
    WaitsForEver,
}

pub struct Trial {
    pub seed: u64,
    pub way: Way,
    pub said: Said,
    pub happened: Happened,
    pub faults: BTreeSet<Fault>,
    /// How many first remedies were commands, and how many were advice that a person had to carry out.
    pub commands: usize,
    pub advice: usize,
    pub log: String,
}

/// The first remedies that were followed, by Node and app.
type Followed = BTreeMap<(String, String), Vec<Remedy>>;

struct Remedy {
    reason: String,
    text: String,
}

impl Remedy {
    fn of(blocker: &Value) -> Self {
        let all = blocker["remedy"].as_str().unwrap_or_default();
        let first = crate::check::first(all);
        Self {
            reason: blocker["reason"].to_string(),
            text: first.split(" As a last resort").next().unwrap().to_owned(),
        }
    }

    fn changes(&self) -> Vec<&str> {
        let looks = ["kubectl describe ", "kubectl get ", "kubectl logs "];
        let mut all = commands(&self.text);
        all.retain(|it| !looks.iter().any(|look| it.starts_with(look)));
        all
    }

    fn asks_for_room(&self) -> bool {
        self.changes().is_empty() && self.reason.contains("UNSCHEDULABLE")
    }

    fn admits_downtime(&self) -> bool {
        self.text.contains("down") || self.text.contains("restarts")
    }
}

pub async fn run(lab: Arc<Lab>, seed: u64) -> Trial {
    let random = &mut Rng::with_seed(seed);
    let way = pick(
        random,
        &[(3, Way::ByHand), (3, Way::Deletion), (1, Way::Rollout)],
    );
    let is_managed = way != Way::ByHand && random.bool();
    let turn = SETTING_UP.acquire().await.unwrap();
    let cluster = Cluster::generate(lab, &format!("seed{seed}"), way, is_managed, random).await;
    let _offramp = match is_managed {
        true => Some(cluster.scene.offramp().await),
        false => None,
    };
    for machine in cluster.leaving.iter().filter(|_| is_managed) {
        cluster.scene.hooked(machine).await;
    }
    let mut departure = Departure::new(&cluster, way);
    let nodes = departure.nodes();
    let findings = departure.check().await;
    let dry_run_blocks = departure.dry_run_blocks().await;
    drop(turn);
    let mut trial = Trial {
        seed,
        way,
        said: findings.iter().map(said).max().unwrap_or(Said::Clean),
        happened: Happened::Stuck,
        faults: BTreeSet::new(),
        commands: 0,
        advice: 0,
        log: format!("seed {seed}: {way:?} of {nodes:?}, managed: {is_managed}\n"),
    };
    trial.note(format_args!("{:?}", cluster.guard));
    for app in &cluster.apps {
        let budgets = json!(app.budgets);
        let (name, shape, quirk, replicas) = (&app.name, app.shape, app.quirk, app.replicas);
        trial.note(format_args!(
            "{name}: {replicas} {shape:?} {quirk:?} {budgets}"
        ));
    }
    trial.note_pods(&cluster);
    for finding in &findings {
        trial.note(format_args!("check: {finding}"));
    }

    let first_moment = cluster.pods.moments().len() - 1;
    departure.start().await;
    let expects_an_end = trial.said == Said::Clean || dry_run_blocks == Some(false);
    if departure.ends(PATIENCE).await || (expects_an_end && departure.ends(LONG_PATIENCE).await) {
        trial.happened = aftermath(&cluster, first_moment, &nodes, trial.said).await;
    } else {
        trial.get_unstuck(&cluster, &mut departure).await;
    }
    trial.faults.extend(match (trial.said, trial.happened) {
        (Said::Clean, Happened::Stuck) => Some(Fault::CleanAndStuck),
        (Said::Clean, Happened::Damaged) => Some(Fault::CleanAndDamaged),
        (Said::Blocks, Happened::Drained) => Some(Fault::FalseAlarm),
        _ => None,
    });
    if dry_run_blocks == Some(false) && trial.happened == Happened::Stuck {
        trial.faults.insert(Fault::DryRunPassedAndStuck);
    }
    trial.note_pods(&cluster);
    guards::lift(&cluster.scene).await;
    trial
}

fn said(finding: &Value) -> Said {
    match finding["severity"] == "blocks" {
        true if finding["doubt"] == "" => Said::Blocks,
        true => Said::Might,
        false if finding["reason"] != "" => Said::Might,
        false => Said::Clean,
    }
}

/// Whether the workloads come back after a drain that ended.
async fn aftermath(cluster: &Cluster, start: usize, nodes: &[String], said: Said) -> Happened {
    let patience = match said {
        Said::Clean => LONGEST_RECOVERY,
        _ => seconds(30),
    };
    let should_return =
        |it: &&App| !matches!(it.shape, Shape::Placeholder | Shape::Job | Shape::Operated);
    let before = cluster.pods.moments().swap_remove(start);
    let began = Instant::now();
    while began.elapsed() < patience {
        // A pod that returns to its Node needs a moment for that.
        tokio::time::sleep(seconds(3)).await;
        let now = cluster.pods.moments().pop().unwrap();
        let is_back = |it: &App| serving(&now, &[it]) >= serving(&before, &[it]);
        let has_returned = |pod: &Value| {
            !has_ended(pod) && nodes.iter().any(|node| pod["spec"]["nodeName"] == *node)
        };
        if cluster.apps.iter().filter(should_return).all(is_back)
            && !cluster.pods.now().iter().any(has_returned)
        {
            return Happened::Drained;
        }
    }
    Happened::Damaged
}

fn serving(moment: &Moment, apps: &[&App]) -> usize {
    let counts = apps.iter().filter_map(|it| moment.get(&it.name));
    counts.map(|it| it.serving).sum()
}

impl Trial {
    fn note(&mut self, line: std::fmt::Arguments) {
        writeln!(self.log, "  {line}").unwrap();
    }

    fn note_pods(&mut self, cluster: &Cluster) {
        let describe = |pod: &Value| {
            let node = pod["spec"]["nodeName"].as_str().unwrap_or("-");
            let cores = &pod["spec"]["containers"][0]["resources"]["requests"]["cpu"];
            format!("{} ({cores}) on {node}", name(pod))
        };
        let pods: Vec<_> = cluster.pods.now().iter().map(describe).collect();
        self.note(format_args!("pods: {}", pods.join(", ")));
    }

    /// Follows the first remedy of each blocker that needs a person, until the Nodes have left.
    async fn get_unstuck(&mut self, cluster: &Cluster, departure: &mut Departure<'_>) {
        let start = cluster.pods.moments().len() - 1;
        let budgets = cluster.scene.workload.list("PodDisruptionBudget", "").await;
        let mut followed = Followed::new();
        while let Some(blockers) = self.wait_for_a_verdict(departure).await {
            if !self
                .follow(cluster, departure, blockers, &mut followed)
                .await
            {
                self.faults.insert(Fault::RemedyFailed);
                break;
            }
            if departure.ends(PATIENCE).await {
                break;
            }
            self.note_pods(cluster);
        }
        if self.happened == Happened::Stuck {
            self.judge_harm(cluster, &budgets, start, &followed);
        }
    }

    /// The blockers, once none says that waiting can help. None if the drain ends first, or if one goes on saying so.
    async fn wait_for_a_verdict(
        &mut self,
        departure: &mut Departure<'_>,
    ) -> Option<Vec<(String, Value)>> {
        let began = Instant::now();
        loop {
            let blockers = departure.blockers().await;
            let waits = |(_, it): &&(String, Value)| it["waitingCanHelp"] == true;
            let waiting: Vec<_> = blockers.iter().filter(waits).collect();
            // A pod that keeps returning is always just stopping or starting.
            let is_churn = |(_, it): &&(String, Value)| {
                it["reason"].to_string().ends_with("POD_TERMINATING\"")
            };
            if waiting.len() < blockers.len() && waiting.iter().all(is_churn) {
                return Some(blockers);
            }
            if began.elapsed() > LONGEST_WAIT {
                self.note(format_args!("still waiting: {}", json!(waiting)));
                self.faults.insert(Fault::WaitsForEver);
                return None;
            }
            if departure
                .ends(departure.asking_interval(LONGEST_WAIT))
                .await
            {
                self.note(format_args!("ended after: {}", json!(blockers)));
                if self.commands + self.advice == 0 {
                    self.happened = Happened::Drained;
                }
                return None;
            }
        }
    }

    /// False if a workload still blocks that has had its remedies.
    async fn follow(
        &mut self,
        cluster: &Cluster,
        departure: &Departure<'_>,
        blockers: Vec<(String, Value)>,
        followed: &mut Followed,
    ) -> bool {
        let mut workloads = BTreeSet::new();
        let mut done = BTreeSet::new();
        for (node, blocker) in blockers {
            let object = blocker["object"]["name"].as_str().unwrap_or_default();
            let app = cluster.app(object);
            let key = (node, app.map_or(object, |it| &it.name).to_owned());
            if blocker["waitingCanHelp"] == true || !workloads.insert(key.clone()) {
                continue;
            }
            self.note(format_args!("blocker: {blocker}"));
            let remedy = Remedy::of(&blocker);
            let earlier = followed.entry(key).or_default();
            // Any workload may also find the cluster full, unless it is a remedy that filled it.
            let is_own = |it: &&Remedy| !it.asks_for_room();
            let adds_a_pod = |it: &Remedy| it.text.contains("eplica") || it.text.contains("surge=");
            let is_spent = match remedy.asks_for_room() {
                true => earlier.iter().any(adds_a_pod),
                false => {
                    earlier.iter().filter(is_own).count() >= app.map_or(1, |it| it.faults.max(1))
                }
            };
            if is_spent || earlier.iter().any(|it| it.reason == remedy.reason) {
                return false;
            }
            let side = match &remedy.text {
                text if text.contains("in the workload cluster") => "workload",
                text if text.contains("in the management cluster") => "management",
                _ => departure.side(),
            };
            for command in remedy.changes() {
                if done.insert(command.to_owned()) {
                    let output = cluster.scene.shell(side, command).await;
                    self.note(format_args!("ran {command}: {output:?}"));
                    if output.code != 0 {
                        return false;
                    }
                }
            }
            match remedy.changes().is_empty() {
                true if done.insert(remedy.reason.clone()) => self.act_on(cluster, &remedy).await,
                true => {}
                false => self.commands += 1,
            }
            earlier.push(remedy);
        }
        true
    }

    /// No command adds a Node, mends a crash or changes somebody's rules. This does what the advice asks of a person.
    async fn act_on(&mut self, cluster: &Cluster, remedy: &Remedy) {
        self.advice += 1;
        if remedy.asks_for_room() {
            cluster.make_room().await;
        } else if remedy.reason.contains("UNHEALTHY") {
            for app in cluster.apps.iter().filter(|it| it.quirk == Quirk::Crashes) {
                cluster.repair(app).await;
            }
        } else if remedy.reason.contains("REFUSED") {
            guards::lift(&cluster.scene).await;
        }
    }

    /// From the moment `start`, nothing may have run twice that must run once. No budget may have lost more than it
    /// allowed, or more than one pod where a remedy for its pods said that one goes down.
    fn judge_harm(
        &mut self,
        cluster: &Cluster,
        budgets: &[Value],
        start: usize,
        followed: &Followed,
    ) {
        let moments = cluster.pods.moments().split_off(start);
        for app in cluster.apps.iter().filter(|it| it.must_run_once()) {
            let doubled = |it: &Moment| it.get(&app.name).is_some_and(|count| count.wanted > 1);
            if moments.iter().any(doubled) {
                self.note(format_args!("{} ran twice", app.name));
                self.faults.insert(Fault::RemedyHarmed);
            }
        }
        for budget in budgets {
            let is_under_it = |app: &&App| app.budgets.iter().any(|(it, _)| it == name(budget));
            let apps: Vec<_> = cluster.apps.iter().filter(is_under_it).collect();
            let is_exempt = |it: &&App| it.has_working_operator() || it.budgets.len() > 1;
            let remedies = followed
                .iter()
                .filter(|((_, app), _)| apps.iter().any(|it| it.name == *app))
                .flat_map(|(_, remedies)| remedies);
            let remedies: Vec<_> = remedies.collect();
            if remedies.is_empty() || apps.iter().any(is_exempt) {
                continue;
            }
            let before = serving(&moments[0], &apps);
            let is_broken = items(&budget["status"]["conditions"])
                .iter()
                .any(|it| it["reason"] == "SyncFailed");
            let promised = budget["status"]["desiredHealthy"].as_u64().unwrap_or(0) as usize;
            let promised = if is_broken {
                before
            } else {
                promised.min(before)
            };
            let is_admitted = remedies.iter().any(|it| it.admits_downtime());
            let floor = promised.min(before.saturating_sub(usize::from(is_admitted)));
            // A Job's pod that fails is not replaced, so each Node may cost one.
            let has_job = apps.iter().any(|it| it.shape == Shape::Job);
            let lowest = moments.iter().map(|it| serving(it, &apps)).min().unwrap();
            if lowest < floor && !(has_job && is_admitted) {
                let name = name(budget);
                self.note(format_args!("{name} fell to {lowest}, below {floor}"));
                self.faults.insert(Fault::RemedyHarmed);
            }
        }
    }
}
