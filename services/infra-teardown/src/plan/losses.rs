//! What is lost along with a resource, beyond the other resources of its plan.

use super::GraphNode;
use crate::inventory::Kind;

pub(super) fn lost_with(node: &GraphNode) -> Vec<String> {
    if !node.verdict.is_owned() {
        return Vec::new();
    }
    let resource = &node.resource;
    let mut lost = Vec::new();
    match resource.kind {
        Kind::Instance => {
            let volumes = resource.doomed_volumes.iter();
            lost.extend(volumes.map(|id| format!("the data on {id}")));
            lost.push("any data in its instance store".to_owned());
        }
        Kind::ElasticIp => lost.push(format!(
            "the address {}, which cannot be had back",
            resource.label
        )),
        Kind::LoadBalancer | Kind::ClassicLoadBalancer => {
            lost.push("its listeners and its DNS name".to_owned());
        }
        Kind::Volume => lost.push(format!(
            "its data ({}), which cannot be had back",
            resource.label
        )),
        Kind::RouteTable => lost.push("its routes".to_owned()),
        Kind::Vpc => lost.push("its flow log settings".to_owned()),
        Kind::SecurityGroup => {
            let referrers = node.referrers.iter();
            lost.extend(referrers.map(|id| format!("the rules of {id} that name it")));
        }
        _ => {}
    }
    lost
}
