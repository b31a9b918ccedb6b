//! What is registered with load balancers, and what their health checks say of it.

use serde_json::{Value, json};

use super::build::Builder;
use super::state::{Kind, Resource, State};

/// How long health checks take to notice that an instance has gone, in the simulator's seconds.
const HEALTH_CHECK_SECONDS: f64 = 20.0;
/// The range of every VPC. A target outside it is behind a peering.
pub(super) const VPC_RANGE: &str = "10.0.0.0/16";

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// An instance's id, an IP address or an ARN.
    pub id: String,
    /// As the v2 API spells it. A reason may follow, after a space. A classic load balancer also has `deregistering`.
    pub health: &'static str,
    fails_at: Option<f64>,
}

impl Builder<'_> {
    /// Gives an instance's interface one more address, as the VPC CNI does for a pod. Returns the address.
    pub fn pod_on(&mut self, instance: &str) -> String {
        let address = self.state.new_prefix() + ".1";
        self.state
            .interface_of(instance)
            .addresses
            .push(address.clone());
        address
    }

    /// The same with prefix delegation, where the interface lists only the prefix.
    pub fn pod_in_prefix_on(&mut self, instance: &str) -> String {
        let prefix = self.state.new_prefix();
        self.state
            .interface_of(instance)
            .addresses
            .push(format!("{prefix}.0/28"));
        prefix + ".1"
    }

    pub fn register(&mut self, balancer: &str, target: &str, health: &'static str) {
        self.state.register(balancer, target, health);
    }
}

impl State {
    /// Registers a target with a classic load balancer, a target group, or another load balancer's first group. A group
    /// of Lambda functions is in no VPC, so a function gets a new one.
    pub fn register(&mut self, balancer: &str, target: &str, health: &'static str) {
        let is_its_group = |it: &&Resource| it.kind == Kind::TargetGroup && it.parent == balancer;
        let group = self.live().find(is_its_group);
        let mut holder = group.unwrap_or(&self.resources[balancer]).clone();
        if target.contains(":lambda:") {
            holder.id += "f";
            holder.vpc.clear();
        }
        holder.targets.push(Target {
            id: target.to_owned(),
            health,
            fails_at: None,
        });
        self.resources.insert(holder.id.clone(), holder);
    }

    /// The first three numbers of an address that nothing has yet.
    fn new_prefix(&self) -> String {
        let taken: usize = self.resources.values().map(|it| it.addresses.len()).sum();
        format!("10.0.{taken}")
    }

    fn interface_of(&mut self, instance: &str) -> &mut Resource {
        let mut all = self.resources.values_mut();
        all.find(|it| it.kind == Kind::Interface && it.parent == instance)
            .unwrap()
    }

    /// An instance and its pods, or a load balancer, pass for healthy for a while after `end`, when they have gone.
    pub(super) fn fail_targets_on(&mut self, id: &str, end: f64) {
        let interfaces = self.live().filter(|it| it.parent == id);
        let mut ids: Vec<_> = interfaces
            .flat_map(|it| &it.addresses)
            .map(|address| address.replace(".0/28", ".1"))
            .collect();
        ids.push(id.to_owned());
        let targets = self.resources.values_mut().flat_map(|it| &mut it.targets);
        for target in targets.filter(|it| ids.contains(&it.id)) {
            target.fails_at.get_or_insert(end + HEALTH_CHECK_SECONDS);
        }
    }

    /// The answer to `DescribeTargetHealth` for a target group, or to `DescribeInstanceHealth`.
    pub(super) fn render_health(&self, holder: &Resource) -> Value {
        let health = |target: &Target| match target.fails_at {
            _ if target.health == "draining" => "draining",
            _ if holder.kind == Kind::TargetGroup && holder.parent.is_empty() => "unused",
            Some(time) if time <= self.now() => "unhealthy Target.Timeout",
            _ => target.health,
        };
        let targets = holder.targets.iter();
        if holder.kind == Kind::Classic {
            let states = targets.map(|it| {
                if health(it) == "deregistering" {
                    let description = "Instance deregistration currently in progress.";
                    return json!({"InstanceId": it.id, "State": "InService", "Description": description});
                }
                let state = if health(it) == "healthy" {
                    "InService"
                } else {
                    "OutOfService"
                };
                json!({"InstanceId": it.id, "State": state})
            });
            return json!({"InstanceStates": states.collect::<Vec<_>>()});
        }
        let described = targets.map(|it| {
            let mut words = health(it).split(' ');
            json!({"Target": {"Id": it.id}, "TargetHealth": {"State": words.next(), "Reason": words.next()}})
        });
        json!({"TargetHealthDescriptions": described.collect::<Vec<_>>()})
    }
}
