//! The simulated account: its resources, its clock, its rate limits and its injected faults.
//!
//! Times are in the simulator's seconds, which pass `speed` times as fast as real ones. Nothing runs in the background:
//! slow deletions end in `advance`, which runs before each request and each time a test takes the state.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use serde_json::json;

use super::targets::Target;
use super::wire::{Answer, Request, Service};

pub const ACCOUNT: &str = "111111111111";
pub const REGION: &str = "eu-west-1";
/// How long a listing may go on showing what has been deleted, in the simulator's seconds.
const STALE_FOR: f64 = 3.0;
/// Counts the simulators of this process, so that each gets its own range of ids. Scenarios share a management cluster,
/// where the same VPC id must not turn up in two of them.
static ACCOUNTS: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Vpc,
    Subnet,
    /// A security group.
    Group,
    /// An internet gateway.
    Gateway,
    EgressGateway,
    RouteTable,
    Acl,
    /// An Elastic IP address.
    Address,
    Interface,
    Nat,
    Endpoint,
    Instance,
    Volume,
    /// A load balancer of the v2 API.
    Balancer,
    /// A Classic Load Balancer.
    Classic,
    TargetGroup,
    Peering,
    DhcpOptions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RegionAccess {
    Open,
    /// The account has not opted in, so its credentials mean nothing there.
    Disabled,
    /// A policy of the organisation forbids everything there.
    Denied,
}

/// A resource of any kind. Fields that do not apply to its kind stay empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub kind: Kind,
    pub id: String,
    pub region: String,
    pub vpc: String,
    pub tags: BTreeMap<String, String>,
    pub state: String,
    /// A name, a description, a service, an address's border group, or why an instance stopped.
    pub label: String,
    /// An interface's type, or `hidden`, or `amazon-elb` for one that load balancing requested. An instance's may be
    /// `hibernating`, if it was launched with that option.
    pub flavour: String,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    /// The groups that its ingress and its egress rules name.
    pub rules: [Vec<String>; 2],
    /// The description of each of its rules.
    pub rule_description: String,
    /// An interface's secondary addresses and prefixes.
    pub addresses: Vec<String>,
    /// Of a target group or a classic load balancer.
    pub targets: Vec<Target>,
    /// What it is attached to, or used by.
    pub parent: String,
    /// An interface or a volume that is only detached when its parent goes.
    pub outlives_parent: bool,
    pub is_public: bool,
    pub is_default: bool,
    pub is_protected: bool,
    /// When a slow deletion ends.
    pub ends_at: Option<f64>,
}

impl Resource {
    pub fn is_live(&self) -> bool {
        !matches!(self.state.as_str(), "deleted" | "terminated")
    }
}

/// A call that tried to change something.
#[derive(Clone, Debug)]
pub struct Call {
    pub key: String,
    pub action: String,
    pub target: String,
    pub error: Option<&'static str>,
    /// In the simulator's seconds.
    pub time: f64,
}

type Change = Box<dyn FnOnce(&mut State) + Send>;

pub struct State {
    pub resources: BTreeMap<String, Resource>,
    /// How many times each action has been called.
    pub calls: BTreeMap<String, usize>,
    /// How many requests have arrived.
    pub served: usize,
    pub changes: Vec<Call>,
    /// Every action that each access key has called.
    pub actions: BTreeMap<String, BTreeSet<String>>,
    /// The actions that are refused to every caller, as IAM spells them: `ec2:DeleteVpc`, for example.
    pub denied: BTreeSet<String>,
    /// A region that is not named here is open and empty.
    pub regions: BTreeMap<String, RegionAccess>,
    /// The names of the EKS clusters in `REGION`. Other regions have none.
    pub eks_clusters: Vec<String>,
    pub protects_eks_clusters: bool,
    /// The share of calls that fail, before or after they take effect.
    pub fault_rate: f64,
    /// The most that a page holds, whatever was asked for.
    pub page_size: usize,
    /// For each role: the access key that may assume it, and the external id.
    pub roles: BTreeMap<String, (String, String)>,
    /// Resources that gain a foreign tag once they have been listed, to catch a delete that trusts an old plan.
    pub retag_after_listing: BTreeSet<String>,
    /// By action: what happens once that has next been answered.
    after_next: HashMap<String, Change>,
    /// Deleted resources that a stale listing may still show, each with the time at which that ends.
    pub(super) ghosts: Vec<(f64, Resource)>,
    pub(super) random: fastrand::Rng,
    pub(super) next_id: u64,
    /// For each rate limit: the tokens that are left, and when they were last counted.
    buckets: HashMap<String, (f64, f64)>,
    epoch: Instant,
    speed: f64,
}

impl State {
    pub(super) fn new(speed: f64, seed: u64) -> Self {
        Self {
            resources: BTreeMap::new(),
            changes: Vec::new(),
            actions: BTreeMap::new(),
            denied: BTreeSet::new(),
            roles: BTreeMap::new(),
            retag_after_listing: BTreeSet::new(),
            after_next: HashMap::new(),
            ghosts: Vec::new(),
            buckets: HashMap::new(),
            random: fastrand::Rng::with_seed(seed),
            epoch: Instant::now(),
            speed,
            regions: [(REGION.to_owned(), RegionAccess::Open)].into(),
            eks_clusters: Vec::new(),
            protects_eks_clusters: false,
            calls: BTreeMap::new(),
            fault_rate: 0.0,
            page_size: 1000,
            served: 0,
            next_id: ACCOUNTS.fetch_add(1, Ordering::Relaxed) << 20,
        }
    }

    /// The simulator's seconds.
    pub fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64() * self.speed
    }

    pub fn has(&self, id: &str) -> bool {
        self.resources.get(id).is_some_and(Resource::is_live)
    }

    pub fn edit(&mut self, id: &str) -> &mut Resource {
        self.resources.get_mut(id).unwrap()
    }

    pub fn live(&self) -> impl Iterator<Item = &Resource> {
        self.resources
            .values()
            .filter(|resource| resource.is_live())
    }

    /// Makes `change` just after the next call of `action` has been answered, so that the answer is out of date.
    pub fn after_next(&mut self, action: &str, change: impl FnOnce(&mut State) + Send + 'static) {
        self.after_next.insert(action.to_owned(), Box::new(change));
    }

    /// Ends the slow deletions that are due.
    pub(super) fn advance(&mut self) {
        let now = self.now();
        self.ghosts.retain(|(until, _)| *until > now);
        let due: Vec<_> = self
            .resources
            .values()
            .filter(|it| it.ends_at.is_some_and(|end| end <= now))
            .map(|it| it.id.clone())
            .collect();
        for id in due {
            let Some(resource) = self.resources.get_mut(&id) else {
                continue;
            };
            resource.ends_at = None;
            match resource.kind {
                Kind::Instance => {
                    resource.state = "terminated".into();
                    resource.vpc.clear();
                }
                Kind::Nat | Kind::Endpoint => resource.state = "deleted".into(),
                _ => self.erase(&id),
            }
            let attached: Vec<_> = self
                .live()
                .filter(|it| matches!(it.kind, Kind::Interface | Kind::Volume) && it.parent == id)
                .map(|it| (it.id.clone(), it.outlives_parent))
                .collect();
            for (attached, outlives_parent) in attached {
                match outlives_parent {
                    true => self.edit(&attached).parent.clear(),
                    false => self.erase(&attached),
                }
            }
        }
    }

    /// Removes a resource at once, with no check of what depends on it. Stale listings may show it for a while.
    pub fn erase(&mut self, id: &str) {
        let until = self.now() + STALE_FOR;
        self.ghosts
            .extend(self.resources.remove(id).map(|resource| (until, resource)));
        for other in self.resources.values_mut() {
            other.subnets.retain(|subnet| subnet != id);
            if other.parent == id && matches!(other.kind, Kind::Address | Kind::TargetGroup) {
                other.parent.clear();
            }
        }
    }

    pub(super) fn serve(&mut self, request: &Request) -> Answer {
        self.advance();
        self.served += 1;
        let action = request.action();
        *self.calls.entry(action.clone()).or_default() += 1;
        let is_ec2 = request.service() == Service::Ec2;
        self.actions
            .entry(request.key.clone())
            .or_default()
            .insert(action.clone());
        let access = self.regions.get(&request.region).copied();
        if access == Some(RegionAccess::Disabled) {
            return Err("InvalidClientTokenId");
        }
        if request.service() == Service::Sts {
            return self.sts(request);
        }
        if !self.take_token(request) {
            return Err(if is_ec2 {
                "RequestLimitExceeded"
            } else {
                "Throttling"
            });
        }
        // Half of the injected faults come before the call takes effect, and half after it, like a lost reply.
        let fails_before = self.random.f64() < self.fault_rate / 2.0;
        let fails_after = self.random.f64() < self.fault_rate / 2.0;
        let is_denied = self.denied.contains(&action) || access == Some(RegionAccess::Denied);
        let refusal = match (is_denied, is_ec2) {
            (true, true) => Some("UnauthorizedOperation"),
            (true, false) => Some("AccessDenied"),
            (false, _) => fails_before.then_some("InternalError"),
        };
        let answer = match action.contains(":Describe") || action.contains(":List") {
            true => refusal.map_or_else(|| self.list(request), Err),
            false => self.change(request, refusal),
        };
        if let Some(change) = self.after_next.remove(&action) {
            change(self);
        }
        if fails_after {
            Err("InternalError")
        } else {
            answer
        }
    }

    fn sts(&self, request: &Request) -> Answer {
        if request.get("Action") == "AssumeRole" {
            let role = request.get("RoleArn");
            let asked = (request.key.clone(), request.get("ExternalId").to_owned());
            self.roles
                .get(role)
                .filter(|trusted| **trusted == asked)
                .ok_or("AccessDenied")?;
            // The role's name becomes its access key, so a test can see which role made each call.
            let key = role.rsplit('/').next().unwrap();
            return Ok(json!({
                "Credentials": {
                    "AccessKeyId": key,
                    "SecretAccessKey": "role-secret-key",
                    "SessionToken": "role-secret-token",
                    "Expiration": "2099-01-01T00:00:00Z",
                },
            }));
        }
        Ok(
            json!({"Account": if request.key == "other-account" { "222222222222" } else { ACCOUNT }}),
        )
    }

    /// Rate limits are token buckets, each with a size and a refill per second. Takes a token from the request's
    /// bucket, or returns false if it is empty. EC2 has a bucket for each action, and each other API has two.
    fn take_token(&mut self, request: &Request) -> bool {
        let action = request.get("Action");
        let now = self.now();
        let (bucket, size, refill) =
            match (request.service(), action.starts_with("Describe"), action) {
                (Service::Ec2, true, _) => (action, 100.0, 20.0),
                (Service::Ec2, _, "DeleteNetworkInterface") => (action, 100.0, 5.0),
                (Service::Ec2, _, "DeleteNatGateway") => (action, 10.0, 1.0),
                (Service::Ec2, _, "DeleteVpcEndpoints") => (action, 4.0, 0.3),
                (Service::Ec2, ..) => (action, 50.0, 5.0),
                (_, true, _) => ("read", 40.0, 10.0),
                (_, false, _) => ("write", 20.0, 3.0),
            };
        let (tokens, counted) = self
            .buckets
            .entry(format!(
                "{} {} {bucket}",
                request.region,
                request.get("Version")
            ))
            .or_insert((size, now));
        *tokens = f64::min(size, *tokens + (now - *counted) * refill);
        *counted = now;
        let granted = *tokens >= 1.0;
        if granted {
            *tokens -= 1.0;
        }
        granted
    }
}
