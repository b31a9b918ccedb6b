//! Which regions there are, and which of them has a VPC.

use std::collections::BTreeMap;

use aws_config::Region;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use futures::future::join_all;

use super::{CallError, Cloud, all_pages, filter, send, text};

/// From the environment or the profile. The SDK's own chain would go on to ask the instance metadata service, which
/// makes a laptop wait for a timeout.
pub(crate) async fn configured_region() -> Option<String> {
    let chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    chain.region().await.map(|region| region.to_string())
}

impl Cloud {
    /// Each region of the partition, and whether the account may use it.
    pub(crate) async fn regions(&self) -> Result<BTreeMap<String, bool>, CallError> {
        let request = self.ec2.describe_regions().all_regions(true);
        let found = send!(self.throttle, "ec2:DescribeRegions", request)?;
        let regions = found.regions().iter().map(|region| {
            let is_enabled = region.opt_in_status() != Some("not-opted-in");
            (text(region.region_name()), is_enabled)
        });
        Ok(regions.collect())
    }

    /// For each region that the account may use, other than `here`: whether it has the VPC.
    pub(crate) async fn look_elsewhere(
        &self,
        vpc: &str,
        here: &str,
    ) -> Result<Vec<(String, Result<bool, CallError>)>, CallError> {
        let regions = self.regions().await?.into_iter();
        let others = regions.filter(|(name, is_enabled)| *is_enabled && name != here);
        let looks = others.map(|(name, _)| async move {
            let has_vpc = self.has_vpc_in(&name, vpc).await;
            (name, has_vpc)
        });
        Ok(join_all(looks).await)
    }

    async fn has_vpc_in(&self, region: &str, vpc: &str) -> Result<bool, CallError> {
        let config = self.ec2.config().to_builder();
        let config = config.region(Region::new(region.to_owned())).build();
        let request = aws_sdk_ec2::Client::from_conf(config)
            .describe_vpcs()
            .filters(filter("vpc-id", [vpc]));
        let found = all_pages!(self, "ec2:DescribeVpcs", request, vpcs);
        Ok(found.iter().any(|it| it.vpc_id() == Some(vpc)))
    }
}
