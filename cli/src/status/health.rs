//! Whether each installation of offramp works, and if it has no leader, when its fall-back acts.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::CronJob;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::ResourceExt;
use offramp_kinds::capi::Cluster;
use offramp_kinds::{kubectl, marks, time};
use serde::Serialize;

use crate::release::leaderless::{last_led, unsteady_since};
use crate::release::{fall_back::ORCHESTRATOR, stays::Shard};
use crate::removals::Leaders;
use crate::source::{Search, Source};

/// The Lease is marked as unsteady until a leader has lasted for a minute. A mark that is this old means a crash loop.
const UNSTEADY_AFTER: Duration = Duration::from_secs(180);

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Installation {
    pub namespace: String,
    healthy: bool,
    leader: Option<String>,
    /// Since when no leader has lasted for a minute, if that is long.
    unsteady_since: Option<Timestamp>,
    programs: Vec<Program>,
    /// Set while it is not led, and if CronJobs can be listed.
    fall_back: Option<FallBack>,
    /// None if it cannot be read.
    #[serde(skip)]
    shard: Option<Shard>,
}

#[derive(Serialize)]
struct Program {
    name: String,
    available: i32,
    replicas: i32,
}

#[derive(Serialize)]
struct FallBack {
    /// The first run of the CronJob after this acts. None if it is absent or suspended, or there is no Lease to go by.
    from: Option<Timestamp>,
}

/// The objects of the chart, in all namespaces. Each is None if it cannot be listed.
pub(super) struct Chart {
    deployments: Option<Source<Deployment>>,
    accounts: Option<Source<ServiceAccount>>,
    fall_backs: Option<Source<CronJob>>,
}

impl Chart {
    pub(super) async fn open(search: &Search) -> Self {
        let all = search.everywhere();
        Self {
            deployments: all
                .labelled("app.kubernetes.io/name", "offramp")
                .open(|_| true)
                .await
                .ok(),
            accounts: all.named(ORCHESTRATOR).open(|_| true).await.ok(),
            fall_backs: all.named("offramp-fall-back").open(|_| true).await.ok(),
        }
    }

    /// One for each namespace that has offramp's Lease or Deployments. None if either cannot be listed or watched.
    pub(super) fn installations(
        &self,
        leaders: &Leaders,
        now: Timestamp,
    ) -> Option<Vec<Installation>> {
        let deployments = self
            .deployments
            .as_ref()
            .filter(|it| leaders.is_complete && it.check_watch().is_ok())?;
        let mut by_namespace = BTreeMap::<String, Installation>::new();
        let mut led_until = BTreeMap::new();
        for lease in leaders.leases.objects() {
            let namespace = lease.namespace().unwrap_or_default();
            led_until.extend(last_led(&lease).map(|time| (namespace.clone(), time)));
            let installation = by_namespace.entry(namespace).or_default();
            installation.leader = marks::leader(&lease, now);
            installation.unsteady_since =
                unsteady_since(&lease).filter(|since| time::elapsed(*since, now) > UNSTEADY_AFTER);
        }
        for deployment in deployments.objects() {
            let (spec, status) = (deployment.spec.as_ref(), deployment.status.as_ref());
            let installation = by_namespace
                .entry(deployment.namespace().unwrap_or_default())
                .or_default();
            installation.programs.push(Program {
                name: deployment.name_any(),
                available: status.and_then(|it| it.available_replicas).unwrap_or(0),
                replicas: spec.and_then(|it| it.replicas).unwrap_or(1),
            });
        }
        let complete = |(namespace, found): (String, Installation)| Installation {
            healthy: found.is_led() && found.programs.iter().all(|it| it.available > 0),
            fall_back: self
                .fall_back(&namespace, led_until.get(&namespace))
                .filter(|_| !found.is_led()),
            shard: self.shard(&namespace),
            namespace,
            ..found
        };
        Some(by_namespace.into_iter().map(complete).collect())
    }

    fn shard(&self, namespace: &str) -> Option<Shard> {
        let account = self
            .accounts
            .as_ref()?
            .latest(|it| it.namespace().as_deref() == Some(namespace))?;
        serde_json::from_str(account.annotations().get(marks::SHARD)?).ok()
    }

    fn fall_back(&self, namespace: &str, led_until: Option<&Timestamp>) -> Option<FallBack> {
        let cron_job = self
            .fall_backs
            .as_ref()?
            .latest(|it| it.namespace().as_deref() == Some(namespace));
        let after = cron_job.and_then(|it| time_to_act(&it));
        Some(FallBack {
            from: led_until
                .zip(after)
                .map(|(led, after)| time::later(*led, after)),
        })
    }
}

/// The `--after` that the chart has given the CronJob. None if it is suspended.
fn time_to_act(cron_job: &CronJob) -> Option<Duration> {
    let spec = cron_job
        .spec
        .as_ref()
        .filter(|it| it.suspend != Some(true))?;
    let pod = spec.job_template.spec.as_ref()?.template.spec.as_ref()?;
    let mut arguments = pod
        .containers
        .iter()
        .flat_map(|it| it.args.iter().flatten());
    time::parse_duration(arguments.find_map(|it| it.strip_prefix("--after="))?).ok()
}

impl Installation {
    pub(super) fn is_led(&self) -> bool {
        self.leader.is_some() && self.unsteady_since.is_none()
    }

    pub(super) fn may_select(&self, cluster: &Cluster) -> bool {
        self.shard
            .as_ref()
            .is_none_or(|shard| shard.selects(cluster))
    }

    pub(super) fn describe(&self) -> String {
        let health = if self.healthy {
            "healthy"
        } else {
            "NOT healthy"
        };
        let mut findings = vec![match (&self.leader, self.unsteady_since) {
            (None, _) => "no orchestrator leads, so its hooks hold every deletion".to_owned(),
            (_, Some(since)) => format!(
                "no leader has lasted for a minute since {}",
                time::moment(since)
            ),
            (Some(leader), None) => format!("{leader} leads"),
        }];
        let short = self
            .programs
            .iter()
            .filter(|it| it.available < it.replicas.max(1));
        findings.extend(short.map(|it| {
            format!(
                "{} has {} of {} Pods available",
                it.name, it.available, it.replicas
            )
        }));
        format!("{health}; {}", findings.join("; "))
    }

    /// None while it is led.
    pub(super) fn describe_fall_back(&self) -> Option<String> {
        let by_hand = kubectl::command(&["offramp", "fall-back", "-n", &self.namespace]);
        let what = "hands the deleted Machines that nothing restricts to Cluster API";
        (!self.is_led()).then(|| match self.fall_back {
            Some(FallBack { from: Some(from) }) => {
                format!(
                    "From {}, each run of the CronJob offramp-fall-back {what}.",
                    time::moment(from)
                )
            }
            Some(FallBack { from: None }) => {
                format!("No CronJob will fall back by itself. After 10m with no leader, this {what}: {by_hand}")
            }
            None => format!(
                "The CronJob offramp-fall-back, if there is one, {what}. By hand: {by_hand}"
            ),
        })
    }
}
