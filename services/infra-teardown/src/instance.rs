//! What EC2 says about one instance. Drain takes the answer as proof for fencing: an instance that is off can no longer
//! write to its volumes.
//!
//! Any state that does not show the instance to be off is reported as running. An instance that EC2 does not list gives
//! no proof.

use aws_sdk_ec2::types::InstanceStateName;
use jiff::Timestamp;
use offramp::drain::v1::{InstanceProof, InstanceState};
use offramp::infra_teardown::v1::{GetInstanceStateRequest, GetInstanceStateResponse};
use offramp::{ClusterRef, ErrorReason, Failure};
use offramp_kinds::{capa::is_ec2_id, time};

use crate::Shared;
use crate::target::Placement;

/// The Cluster and the instance's id, as a request names them.
pub(crate) fn identify<'a>(
    cluster: Option<&'a ClusterRef>,
    provider_id: &'a str,
) -> Result<(&'a ClusterRef, &'a str), Failure> {
    let id = provider_id
        .strip_prefix("aws://")
        .and_then(|path| path.rsplit('/').next())
        .filter(|id| is_ec2_id("i-", id));
    let id = id.ok_or_else(|| {
        Failure::invalid(format!(
            "{provider_id:?} is not a providerID such as aws:///eu-west-1a/i-0123456789abcdef0"
        ))
    })?;
    Ok((
        cluster.ok_or_else(|| Failure::invalid("name the instance's Cluster"))?,
        id,
    ))
}

pub(crate) async fn state(
    shared: &Shared,
    request: GetInstanceStateRequest,
) -> Result<GetInstanceStateResponse, Failure> {
    let (cluster, id) = identify(request.cluster.as_ref(), &request.provider_id)?;
    let (scope, cloud) = Placement::find(shared, cluster).await?.open(shared).await?;

    let asked = Timestamp::now();
    let Some(instance) = cloud.instance(id).await? else {
        return Ok(GetInstanceStateResponse { proof: None });
    };
    if instance
        .vpc_id()
        .is_some_and(|vpc| !vpc.is_empty() && vpc != scope.vpc_id)
    {
        return Err(Failure::new(
            ErrorReason::TargetMismatch,
            format!(
                "{id} is not in {}, the VPC of Cluster {cluster}",
                scope.vpc_id
            ),
        ));
    }
    // A Spot instance that EC2 has hibernated gives the same reason as one that it has stopped. So an instance that can
    // hibernate is taken to have done so.
    let can_hibernate = instance
        .hibernation_options()
        .and_then(|it| it.configured());
    let reason = instance.state_reason().and_then(|reason| reason.code());
    let hibernated = can_hibernate == Some(true) || reason == Some("Client.UserInitiatedHibernate");
    let state = match instance.state().and_then(|state| state.name()) {
        Some(InstanceStateName::Terminated) => InstanceState::Terminated,
        Some(InstanceStateName::Stopped) if hibernated => InstanceState::Hibernated,
        Some(InstanceStateName::Stopped) => InstanceState::Stopped,
        // While it starts or stops, it may still write.
        _ => InstanceState::Running,
    };
    let proof = InstanceProof {
        provider_id: request.provider_id,
        state: state.into(),
        observe_time: Some(time::to_proto(asked)),
    };
    Ok(GetInstanceStateResponse { proof: Some(proof) })
}
