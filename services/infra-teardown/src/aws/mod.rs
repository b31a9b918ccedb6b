//! Everything that speaks to AWS.

mod call;
mod delete;
mod list_balancers;
mod list_compute;
mod list_network;

use std::{collections::HashMap, sync::Arc, time::Duration};

use aws_config::{BehaviorVersion, Region, SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use aws_sdk_ec2::types::{Filter, Tag};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
pub(crate) use call::{CallError, Pace};
use futures::future::join_all;
use offramp::{ErrorReason, Failure};
use parking_lot::Mutex;

use crate::inventory::{Inventory, Kind, Resource, Tags};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// The largest page that every paged EC2 listing accepts.
const PAGE: i32 = 100;
const LARGE_PAGE: i32 = 1000;

/// What outlives a call: the program's own credentials, and how hard each account may be pressed.
pub(crate) struct Accounts {
    poll_interval: Duration,
    own: tokio::sync::Mutex<HashMap<String, SdkConfig>>,
    paces: Mutex<HashMap<(String, String), Arc<Pace>>>,
}

impl Accounts {
    pub(crate) fn new(poll_interval: Duration) -> Self {
        Self {
            poll_interval,
            own: Default::default(),
            paces: Mutex::default(),
        }
    }

    /// The SDK's usual chain, which looks for credentials only when a request needs them.
    pub(crate) async fn own_config(&self, region: &str) -> SdkConfig {
        let mut own = self.own.lock().await;
        if let Some(config) = own.get(region) {
            return config.clone();
        }
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(region.to_owned()))
            .http_client(
                aws_smithy_http_client::Builder::new()
                    .tls_provider(Provider::Rustls(CryptoMode::Ring))
                    .build_https(),
            )
            // `Pace` retries instead, so that all calls to one account back off together.
            .retry_config(RetryConfig::disabled())
            .timeout_config(
                TimeoutConfig::builder()
                    .operation_attempt_timeout(ATTEMPT_TIMEOUT)
                    .build(),
            )
            .load()
            .await;
        own.entry(region.to_owned()).or_insert(config).clone()
    }

    pub(crate) fn pace(&self, account: &str, region: &str) -> Arc<Pace> {
        self.paces
            .lock()
            .entry((account.to_owned(), region.to_owned()))
            .or_insert_with(|| Arc::new(Pace::new(self.poll_interval)))
            .clone()
    }

    /// The account that `config` leads to, and clients for one VPC in it.
    pub(crate) async fn open(
        &self,
        config: &SdkConfig,
        region: &str,
        vpc: &str,
        names: Vec<String>,
    ) -> Result<(String, Cloud), Failure> {
        let sts = aws_sdk_sts::Client::new(config);
        let caller = self
            .pace("", region)
            .call("sts:GetCallerIdentity", || sts.get_caller_identity().send())
            .await;
        let account = caller
            .map_err(CallError::into_identity_failure)?
            .account
            .unwrap_or_default();
        let cloud = Cloud {
            ec2: aws_sdk_ec2::Client::new(config),
            balancers: aws_sdk_elasticloadbalancingv2::Client::new(config),
            classic: aws_sdk_elasticloadbalancing::Client::new(config),
            pace: self.pace(&account, region),
            vpc: vpc.to_owned(),
            protection: Mutex::default(),
            names,
        };
        Ok((account, cloud))
    }
}

pub(crate) struct Cloud {
    ec2: aws_sdk_ec2::Client,
    balancers: aws_sdk_elasticloadbalancingv2::Client,
    classic: aws_sdk_elasticloadbalancing::Client,
    pace: Arc<Pace>,
    vpc: String,
    /// The cluster's names, for what can be found by tag alone.
    names: Vec<String>,
    /// By ARN. Reading it takes a call each, so listings reuse it; the check before a delete does not.
    protection: Mutex<HashMap<String, bool>>,
}

type Listed = Result<Vec<Resource>, CallError>;

impl Cloud {
    pub(crate) async fn inventory(&self) -> Inventory {
        let mut inventory = Inventory::default();
        for (kind, listed) in Kind::ALL
            .into_iter()
            .zip(join_all(Kind::ALL.map(|kind| self.list(kind, None))).await)
        {
            match listed {
                Ok(resources) => inventory.resources.extend(resources),
                Err(error) => drop(inventory.unlisted.insert(kind, error.into())),
            }
        }
        // An endpoint service matters only as something that holds a load balancer.
        if !inventory
            .resources
            .iter()
            .any(|resource| resource.kind == Kind::LoadBalancer)
        {
            inventory.unlisted.remove(&Kind::EndpointService);
        }
        inventory
            .resources
            .sort_by(|a, b| (a.kind, &a.id).cmp(&(b.kind, &b.id)));
        inventory
            .resources
            .dedup_by(|a, b| (a.kind, &a.id) == (b.kind, &b.id));
        inventory
    }

    /// One resource as it is now. None if it is gone, or has left the VPC for another.
    pub(crate) async fn reread(&self, kind: Kind, id: &str) -> Result<Option<Resource>, CallError> {
        Ok(self
            .list(kind, Some(id))
            .await?
            .into_iter()
            .find(|resource| resource.id == id && !resource.is_gone()))
    }

    /// Filters are checked again here, so one that a server ignores widens nothing.
    async fn list(&self, kind: Kind, id: Option<&str>) -> Listed {
        let mut found = match kind {
            Kind::Vpc => self.vpcs().await,
            Kind::Subnet => self.subnets(id).await,
            Kind::SecurityGroup => self.security_groups(id).await,
            Kind::InternetGateway => self.internet_gateways().await,
            Kind::EgressOnlyGateway => self.egress_only_gateways().await,
            Kind::RouteTable => self.route_tables(id).await,
            Kind::NetworkAcl => self.network_acls(id).await,
            Kind::ElasticIp => self.addresses().await,
            Kind::TargetGroup => self.target_groups(id).await,
            Kind::NetworkInterface => self.interfaces(id).await,
            Kind::NatGateway => self.nat_gateways(id).await,
            Kind::Endpoint => self.endpoints(id).await,
            Kind::LoadBalancer => self.load_balancers(id).await,
            Kind::ClassicLoadBalancer => self.classic_load_balancers(id).await,
            Kind::EndpointService => self.endpoint_services().await,
            Kind::Instance => self.instances(id).await,
            Kind::TransitGatewayAttachment => self.transit_attachments().await,
            Kind::VpnGateway => self.vpn_gateways().await,
            Kind::PeeringConnection => self.peerings().await,
            Kind::Volume => self.volumes().await,
        }?;
        let outside_vpcs = matches!(
            kind,
            Kind::ElasticIp | Kind::InternetGateway | Kind::EndpointService | Kind::Volume
        );
        found.retain(|resource| {
            resource.vpc == self.vpc || (outside_vpcs && resource.vpc.is_empty())
        });
        Ok(found)
    }

    /// A cheap first cut, to save calls. Only the planner decides what a tag proves.
    fn mentions_cluster(&self, resource: &Resource) -> bool {
        resource.tags.iter().any(|(key, value)| {
            self.names
                .iter()
                .any(|name| key.ends_with(name) || value == name)
        })
    }

    /// By filter rather than by id, because one id that is gone fails a whole call.
    fn in_vpc(&self, id_filter: &str, id: Option<&str>) -> Option<Vec<Filter>> {
        Some(
            [
                Some(filter("vpc-id", [&self.vpc])),
                id.map(|id| filter(id_filter, [id])),
            ]
            .into_iter()
            .flatten()
            .collect(),
        )
    }
}

/// Matches each value literally: to EC2, `*` and `?` are wildcards.
fn filter(name: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Filter {
    let literal = |value: &str| {
        value
            .replace('\\', r"\\")
            .replace('*', r"\*")
            .replace('?', r"\?")
    };
    Filter::builder()
        .name(name)
        .set_values(Some(
            values
                .into_iter()
                .map(|value| literal(value.as_ref()))
                .collect(),
        ))
        .build()
}

fn base(kind: Kind, id: Option<&str>, vpc: Option<&str>, tags: &[Tag]) -> Resource {
    let tags: Tags = tags
        .iter()
        .map(|tag| (text(tag.key()), text(tag.value())))
        .collect();
    Resource {
        kind,
        id: text(id),
        vpc: text(vpc),
        tags,
        ..Resource::default()
    }
}

fn text(value: Option<&str>) -> String {
    value.unwrap_or_default().to_owned()
}

fn texts<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Vec<String> {
    values.into_iter().flatten().map(str::to_owned).collect()
}

fn state(value: Option<&impl AsRef<str>>) -> String {
    value
        .map(|state| state.as_ref().to_lowercase())
        .unwrap_or_default()
}

/// Follows an EC2 listing to its last page. A page may be empty and still have a successor.
macro_rules! all_pages {
    ($cloud:ident, $action:literal, $request:expr, $items:ident) => {{
        let (request, mut token, mut items) = ($request, None, Vec::new());
        loop {
            let page = $cloud
                .pace
                .call($action, || {
                    request.clone().set_next_token(token.clone()).send()
                })
                .await?;
            items.extend(page.$items.unwrap_or_default());
            token = page.next_token.filter(|token| !token.is_empty());
            if token.is_none() {
                break items;
            }
        }
    }};
}
use all_pages;

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        let action = error.action;
        if error.is_denied() {
            return Failure::new(ErrorReason::MissingPermission, format!("the AWS identity may not call {action}"))
                .with_remedy(format!("Allow {action} in the identity's IAM policy, and in its policyARNs or inlinePolicy if it has those."));
        }
        Failure::new(ErrorReason::CloudError, error.to_string())
            .with_remedy("It is tried again. If this lasts, do what the message asks.")
    }
}
