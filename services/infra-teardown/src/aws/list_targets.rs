//! Reading what load balancers send their traffic to. That takes a call for each target group and for each classic load
//! balancer, so it is a step of its own, after the listings.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aws_sdk_elasticloadbalancing::types::InstanceState;
use aws_sdk_elasticloadbalancingv2::types::{
    TargetHealthDescription, TargetHealthReasonEnum, TargetHealthStateEnum,
};
use futures::{StreamExt, stream};
use offramp::{ErrorReason, Failure};

use super::{CallError, Cloud, send, text};
use crate::inventory::{Inventory, Kind, Resource, Target};

const TARGET_READS_AT_ONCE: usize = 8;

type Read = Result<Vec<Target>, CallError>;

impl Cloud {
    /// Fills in the targets of the load balancers and target groups that `is_wanted` picks. A read that fails, or that
    /// has no answer within `patience`, leaves `has_unread_targets` set and is noted as a failed listing.
    pub(crate) async fn add_targets(
        &self,
        inventory: &mut Inventory,
        is_wanted: impl Fn(&Resource) -> bool,
        patience: Duration,
    ) {
        let wanted = inventory.resources.iter().filter(|it| is_wanted(it));
        let wanted: HashSet<String> = wanted.map(|it| it.id.clone()).collect();
        let mut read = self.read_wanted(inventory, &wanted, patience).await;

        // A load balancer has the targets of all its groups, whoever made those.
        let mut of_balancers: HashMap<String, Vec<Target>> = HashMap::new();
        let mut in_doubt = HashSet::new();
        for group in inventory.of_kind(Kind::TargetGroup) {
            for balancer in &group.load_balancers {
                let targets = of_balancers.entry(balancer.clone()).or_default();
                match read.get(&group.id) {
                    Some(Ok(found)) => targets.extend_from_slice(found),
                    _ => drop(in_doubt.insert(balancer.clone())),
                }
            }
        }
        let groups_are_listed = !inventory.unlisted.contains_key(&Kind::TargetGroup);
        for resource in &mut inventory.resources {
            match read.remove(&resource.id) {
                Some(Ok(targets)) => resource.set_targets(targets),
                Some(Err(failure)) => {
                    inventory.unlisted.entry(resource.kind).or_insert(failure);
                }
                None if resource.kind == Kind::LoadBalancer
                    && groups_are_listed
                    && !in_doubt.contains(&resource.id) =>
                {
                    resource.set_targets(of_balancers.remove(&resource.id).unwrap_or_default());
                }
                None => {}
            }
        }
        // A group of Lambda functions is in no VPC, so nothing ties it to a cluster. It was listed only for its targets.
        inventory
            .resources
            .retain(|it| it.kind != Kind::TargetGroup || !it.vpc.is_empty());
    }

    /// By the id of the target group or the classic load balancer.
    async fn read_wanted(
        &self,
        inventory: &Inventory,
        wanted: &HashSet<String>,
        patience: Duration,
    ) -> HashMap<String, Result<Vec<Target>, Failure>> {
        let mut holders: Vec<&Resource> = inventory
            .of_kind(Kind::TargetGroup)
            .chain(inventory.of_kind(Kind::ClassicLoadBalancer))
            .filter(|it| {
                wanted.contains(&it.id) || it.load_balancers.iter().any(|id| wanted.contains(id))
            })
            .collect();
        // One load balancer's groups are read together. If time runs out, some can then go, and the next call has less
        // to read.
        holders.sort_by_key(|it| &it.load_balancers);
        let late = Failure::new(
            ErrorReason::CloudError,
            "there was no time to read the targets of every load balancer",
        )
        .with_remedy("It is tried again.");
        let mut read = HashMap::new();
        let mut reads = Vec::new();
        for holder in holders {
            read.insert(holder.id.clone(), Err(late.clone()));
            reads.push(async move { (holder, self.targets(holder).await) });
        }
        let answers = stream::iter(reads).buffer_unordered(TARGET_READS_AT_ONCE);
        let mut answers = std::pin::pin!(answers.take_until(tokio::time::sleep(patience)));
        while let Some((holder, targets)) = answers.next().await {
            read.insert(holder.id.clone(), targets.map_err(Failure::from));
        }
        read
    }

    /// The targets of one resource, as they are now. What has gone has none.
    pub(super) async fn targets(&self, resource: &Resource) -> Read {
        match resource.kind {
            Kind::TargetGroup => self.group_targets(&resource.id).await,
            Kind::ClassicLoadBalancer => self.classic_targets(&resource.id).await,
            Kind::LoadBalancer => {
                let mut targets = Vec::new();
                for group in self.target_groups_of(&resource.id).await? {
                    targets.extend(self.group_targets(&group).await?);
                }
                Ok(targets)
            }
            _ => Ok(Vec::new()),
        }
    }

    async fn group_targets(&self, arn: &str) -> Read {
        let targets = self.target_health(arn).await?;
        Ok(targets.iter().filter_map(registered_target).collect())
    }

    async fn classic_targets(&self, name: &str) -> Read {
        let instances = self.instance_health(name).await?;
        let targets = instances.iter().map(|it| Target {
            id: text(it.instance_id()),
            may_answer: it.state() != Some("OutOfService"),
        });
        Ok(targets.collect())
    }

    pub(super) async fn target_health(
        &self,
        group: &str,
    ) -> Result<Vec<TargetHealthDescription>, CallError> {
        const ACTION: &str = "elasticloadbalancing:DescribeTargetHealth";
        let request = self.balancers.describe_target_health();
        match send!(self.throttle, ACTION, request.target_group_arn(group)) {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            found => Ok(found?.target_health_descriptions.unwrap_or_default()),
        }
    }

    pub(super) async fn instance_health(
        &self,
        classic: &str,
    ) -> Result<Vec<InstanceState>, CallError> {
        const ACTION: &str = "elasticloadbalancing:DescribeInstanceHealth";
        let request = self.classic.describe_instance_health();
        match send!(self.throttle, ACTION, request.load_balancer_name(classic)) {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            found => Ok(found?.instance_states.unwrap_or_default()),
        }
    }
}

/// None for a target that somebody has deregistered.
fn registered_target(description: &TargetHealthDescription) -> Option<Target> {
    use TargetHealthStateEnum::{Draining, Unhealthy, UnhealthyDraining, Unused};
    let health = description.target_health();
    let may_answer = match health.and_then(|it| it.state()) {
        Some(Draining | UnhealthyDraining) => return None,
        // A wrong status is an answer too, and a load balancer with no healthy target sends traffic to all of them.
        Some(Unhealthy) => {
            health.and_then(|it| it.reason()) == Some(&TargetHealthReasonEnum::ResponseCodeMismatch)
        }
        Some(Unused) => false,
        // It is healthy, or new, or has no health check, as is the default for a Lambda function.
        _ => true,
    };
    Some(Target {
        id: text(description.target()?.id()),
        may_answer,
    })
}
