//! One call of Teardown. It repeats a round: list the VPC, plan, and start every deletion that is ready.
//!
//! The call ends when two complete listings in a row show nothing owned, when it can make no more progress by itself,
//! when the plan has links that the caller must store first, or when it is told to stop. It is safe to repeat, because
//! each round starts from what AWS lists. Each resource is read and judged again just before it is deleted.

use std::sync::Arc;
use std::time::Duration;

use offramp::infra_teardown::v1::TeardownResponse;
use offramp::{Blocker, BlockerReason, Failure, ObjectRef};
use offramp_runtime::Stop;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::aws::CallError;
use crate::deletions::Deletions;
use crate::inventory::{Kind, Resource};
use crate::job::Job;
use crate::plan::{GraphNode, Judge, Plan};
use crate::{Settings, too_slow};

const ENDPOINTS_PER_CALL: usize = 25;

pub(crate) async fn run(
    mut job: Job,
    settings: &Settings,
    stop: Stop,
    live: Option<&watch::Sender<TeardownResponse>>,
) -> Result<TeardownResponse, Failure> {
    let (plan, standstill) = stop.before(job.plan()).await.ok_or_else(too_slow)??;
    job.confirm_place();
    let mut sweep = Sweep {
        plan: Arc::new(plan),
        standstill,
        job: Arc::new(job),
        settings,
        live,
        deletions: Deletions::new(settings.poll_interval),
        done: false,
    };
    let outcome = stop.before(sweep.work()).await;
    sweep
        .deletions
        .collect_until(Instant::now() + stop.settling())
        .await;
    // An error would hide from the caller what has been deleted, so it is returned only if nothing was.
    match outcome {
        Some(Err(failure)) if sweep.deletions.deleted.is_empty() => Err(failure),
        _ => Ok(sweep.answer()),
    }
}

struct Sweep<'a> {
    job: Arc<Job>,
    plan: Arc<Plan>,
    /// For how long nothing owned has changed.
    standstill: Duration,
    settings: &'a Settings,
    live: Option<&'a watch::Sender<TeardownResponse>>,
    deletions: Deletions,
    done: bool,
}

impl Sweep<'_> {
    async fn work(&mut self) -> Result<(), Failure> {
        let poll = self.settings.poll_interval;
        let mut was_empty = false;
        loop {
            let round = Instant::now();
            // Once an address or a gateway is detached, only a link shows that it belonged to this VPC. So nothing is
            // deleted until the caller has stored every link and sent it back.
            if !self.plan.links.is_subset(&self.job.terms.links) {
                return Ok(());
            }
            // AWS is only eventually consistent, so one empty listing proves nothing.
            let has_owned = self.plan.nodes.iter().any(|node| node.verdict.is_owned());
            let is_empty = self.plan.is_complete && !has_owned;
            self.done = is_empty && was_empty;
            was_empty = is_empty;
            self.start_ready();
            if self.done || (!is_empty && self.is_stuck()) {
                return Ok(());
            }
            if let Some(live) = &self.live {
                live.send_replace(self.answer());
            }

            let deleted_before = self.deletions.deleted.len();
            self.deletions.collect_until(round + poll).await;
            let pause = if self.deletions.deleted.len() > deleted_before {
                // Others may be waiting for what has just gone.
                poll / 4
            } else if is_empty {
                poll
            } else {
                self.job.standstills.pause_after(self.standstill)
            };
            sleep_until(round + pause).await;
            let (plan, standstill) = self.job.plan().await?;
            self.plan = Arc::new(plan);
            self.standstill = standstill;
        }
    }

    /// Nothing is under way, and nothing will change by itself.
    fn is_stuck(&self) -> bool {
        let will_be_tried =
            |node: &GraphNode| node.is_ready && !self.deletions.is_given_up(&node.resource.id);
        let in_motion = |blocker: &Blocker| {
            blocker.waiting_can_help && blocker.reason() != BlockerReason::WaitingForClusterApi
        };
        self.deletions.under_way() == 0
            && !self.plan.nodes.iter().any(will_be_tried)
            && !self.plan.blockers.iter().any(in_motion)
    }

    fn start_ready(&mut self) {
        let plan = self.plan.clone();
        let ready = (0..plan.nodes.len()).filter(|at| {
            let node = &plan.nodes[*at];
            node.is_ready && self.deletions.is_due(&node.resource.id)
        });
        // Nodes are sorted from the top of the graph down. The kinds that are slow to delete are near the bottom, so
        // the order is reversed to start them first.
        let (endpoints, others): (Vec<usize>, Vec<usize>) = ready
            .rev()
            .partition(|at| plan.nodes[*at].resource.kind == Kind::Endpoint);
        // A deletion that AWS has accepted but not finished counts against `max_parallel` too.
        let still_deleting = plan
            .nodes
            .iter()
            .filter(|node| node.verdict.is_owned() && node.resource.is_being_deleted())
            .count();
        let room = self
            .settings
            .max_parallel
            .get()
            .saturating_sub(self.deletions.under_way() + still_deleting);
        for batch in endpoints
            .chunks(ENDPOINTS_PER_CALL)
            .chain(others.chunks(1))
            .take(room)
        {
            let resources = batch
                .iter()
                .map(|at| plan.nodes[*at].resource.clone())
                .collect();
            let job = self.job.clone();
            let plan = plan.clone();
            let batch = batch.to_vec();
            let task = async move {
                let nodes: Vec<&GraphNode> = batch.iter().map(|at| &plan.nodes[*at]).collect();
                remove(&job, &plan, &nodes).await
            };
            self.deletions.start(resources, task);
        }
    }

    fn answer(&self) -> TeardownResponse {
        let remaining = self.plan.nodes.iter();
        let failures = remaining.filter_map(|node| self.deletions.failure(&node.resource.id));
        let plan = self
            .job
            .describe(&self.plan, failures.collect(), self.standstill);
        TeardownResponse {
            plan: Some(plan),
            deleted: self.deletions.deleted.clone(),
            done: self.done,
        }
    }
}

/// A plan goes stale, so each resource is read and judged again just before the call that cannot be undone.
async fn remove(job: &Job, plan: &Plan, nodes: &[&GraphNode]) -> Result<Vec<ObjectRef>, CallError> {
    let mut confirmed = Vec::new();
    for node in nodes {
        let Some(resource) = job
            .cloud
            .reread(node.resource.kind, &node.resource.id)
            .await?
        else {
            continue;
        };
        let verdict = plan.judge.verdict(&resource);
        if !verdict.is_deleted_by_offramp() || has_gained(&node.resource, &resource) {
            continue;
        }
        // AWS refuses to delete a group that has come into use, but would let the rules that admit it be revoked first.
        if !node.referrers.is_empty() && job.cloud.is_group_in_use(&resource.id).await? {
            continue;
        }
        for referrer in &node.referrers {
            let Some(referrer) = job.cloud.reread(Kind::SecurityGroup, referrer).await? else {
                continue;
            };
            let referrers_verdict = plan.judge.verdict(&referrer);
            let rules = referrer.rules.iter().filter(|rule| {
                rule.group == resource.id && Judge::may_revoke(&referrers_verdict, rule, &verdict)
            });
            job.cloud.revoke(&referrer, &Vec::from_iter(rules)).await?;
        }
        confirmed.push(resource);
    }
    job.cloud.delete(&confirmed).await?;
    let deleted: Vec<_> = confirmed.iter().map(Resource::reference).collect();
    for resource in &deleted {
        tracing::info!(%resource, vpc = job.terms.scope.vpc_id, "deleted from AWS");
    }
    Ok(deleted)
}

/// Whether the resource has a subnet, an interface, a volume or a target that it did not have in the plan. Deleting it
/// would then affect something that was never judged.
fn has_gained(planned: &Resource, now: &Resource) -> bool {
    let has_more =
        |before: &[String], after: &[String]| after.iter().any(|id| !before.contains(id));
    has_more(&planned.subnets, &now.subnets)
        || has_more(&planned.interfaces, &now.interfaces)
        || has_more(&planned.doomed_volumes, &now.doomed_volumes)
        || now.targets.iter().any(|it| !planned.targets.contains(it))
}
