//! Reading which load balancers of a VPC have each instance as a target. No call searches by instance, so each target
//! group and each classic load balancer is asked.

use std::collections::HashMap;
use std::time::Duration;

use aws_sdk_elasticloadbalancing::types::InstanceState;
use aws_sdk_elasticloadbalancingv2::types::{
    TargetHealthDescription, TargetHealthStateEnum, TargetTypeEnum,
};
use futures::future::try_join_all;
use offramp::ObjectRef;
use offramp::infra_teardown::v1::InstanceTarget;

use super::{CallError, Cloud, all_pages, text};

/// By the instance's id.
pub(crate) type Registrations = HashMap<String, Vec<InstanceTarget>>;

impl Cloud {
    /// The account's own controllers share the rate limit, so the calls to each API start `spacing` apart.
    pub(crate) async fn registrations(
        &self,
        spacing: Duration,
    ) -> Result<Registrations, CallError> {
        let (of_groups, of_classics) =
            tokio::try_join!(self.in_groups(spacing), self.in_classics(spacing))?;
        let mut registrations = Registrations::new();
        for (instance, target) in of_groups.into_iter().chain(of_classics).flatten() {
            let targets = registrations.entry(instance).or_default();
            // An instance is listed once for each of its ports.
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        Ok(registrations)
    }

    async fn in_groups(
        &self,
        spacing: Duration,
    ) -> Result<Vec<Vec<(String, InstanceTarget)>>, CallError> {
        let request = self.balancers.describe_target_groups();
        let groups = all_pages!(
            self,
            "elasticloadbalancing:DescribeTargetGroups",
            request,
            target_groups,
            set_marker,
            next_marker
        )?;
        let groups = groups.iter().filter(|it| {
            let has_instances = it
                .target_type()
                .is_none_or(|it| *it == TargetTypeEnum::Instance);
            has_instances && !it.load_balancer_arns().is_empty() && self.covers(&text(it.vpc_id()))
        });
        try_join_all(groups.zip(0..).map(async |(group, turn)| {
            tokio::time::sleep(spacing * turn).await;
            let holder = ObjectRef::named("TargetGroup", text(group.target_group_name()));
            let targets = self.target_health(&text(group.target_group_arn())).await?;
            Ok(targets
                .iter()
                .filter_map(|it| of_group(&holder, it))
                .collect())
        }))
        .await
    }

    async fn in_classics(
        &self,
        spacing: Duration,
    ) -> Result<Vec<Vec<(String, InstanceTarget)>>, CallError> {
        let request = self.classic.describe_load_balancers();
        let balancers = all_pages!(
            self,
            "elasticloadbalancing:DescribeLoadBalancers",
            request,
            load_balancer_descriptions,
            set_marker,
            next_marker
        )?;
        let balancers = balancers
            .iter()
            .filter(|it| self.covers(&text(it.vpc_id())));
        try_join_all(balancers.zip(0..).map(async |(balancer, turn)| {
            tokio::time::sleep(spacing * turn).await;
            let holder =
                ObjectRef::named("ClassicLoadBalancer", text(balancer.load_balancer_name()));
            let instances = self.instance_health(&holder.name).await?;
            Ok(instances
                .iter()
                .filter_map(|it| of_classic(&holder, it))
                .collect())
        }))
        .await
    }
}

fn of_group(
    holder: &ObjectRef,
    description: &TargetHealthDescription,
) -> Option<(String, InstanceTarget)> {
    use TargetHealthStateEnum::{Draining, Healthy, UnhealthyDraining, Unused};
    let state = description.target_health().and_then(|it| it.state());
    let target = InstanceTarget {
        holder: Some(holder.clone()),
        state: state.map_or("unknown", |it| it.as_str()).to_owned(),
        healthy: state == Some(&Healthy),
        draining: matches!(state, Some(Draining | UnhealthyDraining)),
    };
    (state != Some(&Unused)).then_some((text(description.target()?.id()), target))
}

/// Only its description shows that an instance drains, or has been deregistered.
fn of_classic(holder: &ObjectRef, instance: &InstanceState) -> Option<(String, InstanceTarget)> {
    let description = text(instance.description()).to_lowercase();
    let draining = description.contains("deregistration");
    let target = InstanceTarget {
        holder: Some(holder.clone()),
        state: if draining {
            "draining".to_owned()
        } else {
            text(instance.state())
        },
        healthy: !draining && instance.state() == Some("InService"),
        draining,
    };
    (!description.contains("not currently registered"))
        .then(|| (text(instance.instance_id()), target))
}
