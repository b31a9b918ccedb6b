//! The calls that change something, with the dependencies that AWS enforces.
//!
//! Each call that gets here is recorded in `State::changes`, whether it succeeds or not. Instances, NAT gateways,
//! endpoints and the interfaces of load balancers take time to go: a call sets their `ends_at`, and `State::advance`
//! completes the deletion.

use serde_json::json;

use super::state::{Call, Kind, Resource, State};
use super::wire::{Answer, Request};

/// How long slow deletions take, in the simulator's seconds.
const INSTANCE_SECONDS: f64 = 60.0;
pub const NAT_SECONDS: f64 = 80.0;
pub const ENDPOINT_SECONDS: f64 = 90.0;
pub const BALANCER_INTERFACE_SECONDS: f64 = 60.0;

/// The parameters that can name the resource which a call acts on. A call may have several, and the first in this list
/// counts. `VpcId` is last because `DetachInternetGateway` has it beside the id of the gateway.
const TARGET_PARAMETERS: [&str; 16] = [
    "InternetGatewayId",
    "EgressOnlyInternetGatewayId",
    "GroupId",
    "SubnetId",
    "RouteTableId",
    "NetworkAclId",
    "AllocationId",
    "NetworkInterfaceId",
    "NatGatewayId",
    "InstanceId.1",
    "TargetGroupArn",
    "LoadBalancerArn",
    "LoadBalancerName",
    "AssociationId",
    "VolumeId",
    "VpcId",
];

impl State {
    /// `refusal` is an injected error. With one, the call is recorded and fails, and nothing changes.
    pub(super) fn change(&mut self, request: &Request, refusal: Option<&'static str>) -> Answer {
        let action = request.get("Action");
        let endpoints = request.list("VpcEndpointId");
        let named = TARGET_PARAMETERS
            .iter()
            .map(|name| request.get(name))
            .find(|id| !id.is_empty())
            .unwrap_or_default();
        // In the simulator, the id of an association is `<route table>/<subnet or gateway>`.
        let target = if action == "DisassociateRouteTable" {
            named.split('/').next().unwrap()
        } else {
            named
        };
        // `DeleteVpcEndpoints` takes a batch of ids. It succeeds as a call, and lists each failure in `unsuccessful`.
        let targets = if endpoints.is_empty() {
            vec![target]
        } else {
            endpoints.clone()
        };
        let mut answer = Ok(json!({}));
        let mut unsuccessful = Vec::new();
        for target in targets {
            // An address is found only in its own border group, which is its region unless the request names another.
            let is_elsewhere = |it: &Resource| {
                it.kind == Kind::Address && it.label != request.get("NetworkBorderGroup")
            };
            let hidden = self
                .resources
                .get(target)
                .is_some_and(is_elsewhere)
                .then_some("InvalidAllocationID.NotFound");
            let error = refusal.or(hidden).or_else(|| {
                self.apply(
                    action,
                    target,
                    request.get("IpPermissions.1.Groups.1.GroupId"),
                )
                .err()
            });
            self.changes.push(Call {
                key: request.key.clone(),
                action: action.to_owned(),
                target: target.to_owned(),
                error,
                time: self.now(),
            });
            match error {
                Some(code) if refusal.is_none() && !endpoints.is_empty() => {
                    unsuccessful.push(json!({"resourceId": target, "error": {"code": code}}))
                }
                Some(code) => answer = Err(code),
                None => {}
            }
        }
        answer.map(|body| {
            if unsuccessful.is_empty() {
                body
            } else {
                json!({"unsuccessful": unsuccessful})
            }
        })
    }

    /// `named_group` is the group that a revoked rule names.
    fn apply(&mut self, action: &str, id: &str, named_group: &str) -> Result<(), &'static str> {
        let Some(target) = self
            .resources
            .get(id)
            .filter(|resource| resource.is_live())
            .cloned()
        else {
            return if action == "DeleteLoadBalancer" {
                Ok(())
            } else {
                Err("InvalidResourceID.NotFound")
            };
        };
        if let Some(code) = self.obstacle(action, &target) {
            return Err(code);
        }
        let now = self.now();
        let mut delete_slowly = |state: &str, seconds| {
            let resource = self.resources.get_mut(id).unwrap();
            resource.state = state.to_owned();
            // Repeating the call does not put off the end.
            resource.ends_at = resource.ends_at.or(Some(now + seconds));
        };
        match action {
            "TerminateInstances" => {
                delete_slowly("shutting-down", INSTANCE_SECONDS);
                self.fail_targets_on(id, now + INSTANCE_SECONDS);
            }
            "DeleteNatGateway" => delete_slowly("deleting", NAT_SECONDS),
            "DeleteVpcEndpoints" => delete_slowly("deleting", ENDPOINT_SECONDS),
            "DetachInternetGateway" => self.edit(id).vpc.clear(),
            "DisassociateRouteTable" => {
                let table = self.edit(id);
                table.subnets.clear();
                table.parent.clear();
            }
            "ModifyLoadBalancerAttributes" => self.edit(id).is_protected = false,
            "RevokeSecurityGroupIngress" | "RevokeSecurityGroupEgress" => {
                let rules = &mut self.edit(id).rules[usize::from(action.ends_with("Egress"))];
                rules.remove(
                    rules
                        .iter()
                        .position(|group| group == named_group)
                        .ok_or("InvalidPermission.NotFound")?,
                );
            }
            "DeleteLoadBalancer" => {
                let interfaces = self
                    .resources
                    .values_mut()
                    .filter(|it| it.kind == Kind::Interface && it.parent == id);
                for interface in interfaces {
                    if interface.outlives_parent {
                        interface.parent.clear();
                    } else {
                        interface.ends_at = Some(now + BALANCER_INTERFACE_SECONDS);
                    }
                }
                self.erase(id);
                self.fail_targets_on(id, now);
            }
            "DeleteVpc" => {
                self.resources
                    .retain(|_, it| !(it.is_default && it.vpc == id));
                self.erase(id);
            }
            _ => self.erase(id),
        }
        Ok(())
    }

    /// The error code with which AWS refuses `action` on `target` in the present state, if it does.
    fn obstacle(&self, action: &str, target: &Resource) -> Option<&'static str> {
        let id = &target.id;
        let any = |holds: &dyn Fn(&Resource) -> bool| {
            self.live().any(|other| other.id != *id && holds(other))
        };
        let (blocked, code) = match action {
            _ if target.is_default && action.starts_with("Delete") => (true, "CannotDelete"),
            "DeleteVpc" => (
                any(&|it| it.vpc == *id && !it.is_default && it.kind != Kind::TargetGroup),
                "DependencyViolation",
            ),
            "DeleteSubnet" => (
                any(&|it| it.kind == Kind::Interface && it.subnets.contains(id)),
                "DependencyViolation",
            ),
            "DeleteSecurityGroup" => (
                any(&|it| {
                    (it.kind == Kind::Interface && it.groups.contains(id))
                        || it.rules.concat().contains(id)
                }),
                "DependencyViolation",
            ),
            "DetachInternetGateway" if target.vpc.is_empty() => (true, "Gateway.NotAttached"),
            "DetachInternetGateway" => (
                any(&|it| it.is_public && it.vpc == target.vpc),
                "DependencyViolation",
            ),
            "DeleteInternetGateway" => (!target.vpc.is_empty(), "DependencyViolation"),
            "DeleteRouteTable" | "DeleteNetworkAcl" => (
                !target.subnets.is_empty() || !target.parent.is_empty(),
                "DependencyViolation",
            ),
            "DeleteNetworkInterface" => {
                (!target.parent.is_empty(), "InvalidNetworkInterface.InUse")
            }
            "ReleaseAddress" => (!target.parent.is_empty(), "InvalidIPAddress.InUse"),
            "DeleteVolume" => (!target.parent.is_empty(), "VolumeInUse"),
            "DeleteTargetGroup" => (!target.parent.is_empty(), "ResourceInUse"),
            "DeleteLoadBalancer" | "TerminateInstances" => {
                (target.is_protected, "OperationNotPermitted")
            }
            _ => (false, ""),
        };
        blocked.then_some(code)
    }
}
