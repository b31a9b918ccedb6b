//! Which load balancers have an instance as a target. Many Machines ask at once and again and again, and AWS allows an
//! account only about ten such calls a second. So all Machines of a VPC share one reading.

use std::sync::Arc;
use std::time::Duration;

use offramp::infra_teardown::v1::{ListInstanceTargetsRequest, ListInstanceTargetsResponse};
use offramp::{ClusterRef, Failure};
use offramp_clusters::RecentReads;
use tracing::Instrument;

use crate::aws::Registrations;
use crate::target::Placement;
use crate::{Shared, instance, too_slow};

/// A failure is kept like a success, so that it is not repeated for each Machine.
type Reading = Result<Arc<Registrations>, Failure>;

pub(crate) struct Readings {
    /// Saves finding the Cluster's VPC and identity for each call.
    by_cluster: RecentReads<String, Reading>,
    /// By account and VPC.
    by_vpc: RecentReads<(String, String), Arc<Registrations>>,
}

impl Readings {
    pub(crate) fn new(poll_interval: Duration) -> Self {
        Self {
            by_cluster: RecentReads::new(poll_interval * 3),
            by_vpc: RecentReads::new(poll_interval * 3),
        }
    }
}

pub(crate) async fn list(
    shared: Arc<Shared>,
    request: ListInstanceTargetsRequest,
) -> Result<ListInstanceTargetsResponse, Failure> {
    let (cluster, id) = instance::identify(request.cluster.as_ref(), &request.provider_id)?;
    let cluster = cluster.clone();
    // A large VPC takes longer to read than a call lasts.
    let reading = tokio::spawn(
        async move {
            let read = async { Ok(read(&shared, &cluster).await) };
            shared
                .targets
                .by_cluster
                .get(cluster.to_string(), Box::pin(read))
                .await?
        }
        .in_current_span(),
    );
    let registrations = reading.await.map_err(|_| too_slow())??;
    let targets = registrations.get(id).cloned().unwrap_or_default();
    Ok(ListInstanceTargetsResponse { targets })
}

async fn read(shared: &Shared, cluster: &ClusterRef) -> Reading {
    let (scope, cloud) = Placement::find(shared, cluster).await?.open(shared).await?;
    let read = async {
        Ok(Arc::new(
            cloud
                .registrations(shared.settings.poll_interval / 10)
                .await?,
        ))
    };
    shared
        .targets
        .by_vpc
        .get((scope.account_id, scope.vpc_id), read)
        .await
}
