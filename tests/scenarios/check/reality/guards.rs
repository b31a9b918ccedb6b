//! Generated admission control: webhooks in every state, policies, Pod Security and quotas.

use std::time::Duration;

use fastrand::Rng;
use kube::api::{DeleteParams, ListParams};
use offramp_tests::api::merged;
use offramp_tests::webhook_service::WebhookService;

use super::apps::{App, Shape, pick};
use crate::support::*;

const KINDS: [&str; 3] = [
    "ValidatingWebhookConfiguration",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingAdmissionPolicy",
];
const POD_SECURITY: &str = "pod-security.kubernetes.io/enforce";
/// The app whose pods serve a webhook.
pub const SERVER: &str = "hook";
const NEW_PODS: Request = ("CREATE", "pods");
const EVICTIONS: Request = ("CREATE", "pods/eviction");
const CORDONS: Request = ("UPDATE", "nodes");
/// The API server compiles new policies once a second, and nothing shows when it has.
const COMES_INTO_FORCE: Duration = Duration::from_secs(3);

type Request = (&'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    ServiceGone,
    NoEndpoints,
    DeadAddress,
    /// Dead too, but it does no harm.
    FailsOpen,
    SparesThePods,
    Allows,
    Denies,
    Policy,
    PodSecurity,
    FullQuota,
    ExceededQuota,
}

#[derive(Debug)]
pub struct Guard {
    pub state: State,
    pub request: Request,
    /// The one app that it is about, or else all.
    pub only: Option<String>,
}

impl Guard {
    pub fn choose(apps: &[App], random: &mut Rng) -> Self {
        use State::*;
        let states = [
            (3, ServiceGone),
            (1, NoEndpoints),
            (1, DeadAddress),
            (1, FailsOpen),
            (2, SparesThePods),
            (5, Allows),
            (1, Denies),
            (2, Policy),
            (1, PodSecurity),
            (3, FullQuota),
            (1, ExceededQuota),
        ];
        let state = pick(random, &states);
        let mut requests = vec![(6, NEW_PODS), (2, EVICTIONS), (1, CORDONS)];
        if !matches!(state, Denies | Policy) {
            requests.push((1, ("CREATE", "pods/binding")));
            requests.push((1, ("DELETE", "pods")));
        }
        let request = match state {
            PodSecurity | FullQuota | ExceededQuota => NEW_PODS,
            _ => pick(random, &requests),
        };
        let can_narrow = !matches!(state, PodSecurity | FullQuota | ExceededQuota);
        let narrows = can_narrow && request.1 == "pods" && random.bool();
        Self {
            state,
            request,
            only: narrows.then(|| random.choice(apps).unwrap().name.clone()),
        }
    }

    /// Starts the pods behind the webhook, if it has any.
    pub async fn add_server(&self, scene: &Scene, random: &mut Rng) -> Option<App> {
        if !matches!(self.state, State::Allows | State::Denies) {
            return None;
        }
        let replicas = random.usize(1..3);
        scene.deploy(SERVER, replicas, json!({})).await;
        let budget = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": SERVER}}});
        let budget = (replicas > 1 && random.bool()).then(|| (SERVER.to_owned(), budget));
        Some(App {
            name: SERVER.to_owned(),
            shape: Shape::Deployment,
            quirk: super::apps::Quirk::None,
            replicas,
            budgets: Vec::from_iter(budget),
            faults: 0,
        })
    }

    /// It comes after the pods, as a leftover or a new rule does.
    pub async fn enforce(&self, scene: &Scene) -> WebhookService {
        use State::*;
        let server = scene.webhook_service(SERVER).await;
        let pods = scene.workload.list("Pod", "").await;
        let running = pods
            .iter()
            .filter(|it| it["status"]["phase"] != "Succeeded")
            .count();
        match self.state {
            FullQuota => scene.quota(running).await,
            ExceededQuota => scene.quota(running.saturating_sub(2)).await,
            PodSecurity => {
                let restricted = labelled(POD_SECURITY, "restricted");
                scene
                    .workload
                    .patch("Namespace", &scene.name, restricted)
                    .await;
            }
            Policy => self.add_policy(scene).await,
            _ => self.add_webhook(scene, &server).await,
        }
        tokio::time::sleep(COMES_INTO_FORCE).await;
        server
    }

    /// Many scenes share the cluster, so the guard selects only this scene's namespace or Nodes.
    fn selectors(&self, scene: &Scene) -> Value {
        let objects = match &self.only {
            Some(app) => json!({"app": app}),
            None if self.request == CORDONS => json!({"scene": scene.name}),
            None => json!({}),
        };
        json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
            "objectSelector": {"matchLabels": objects},
        })
    }

    fn rules(&self) -> Value {
        let (operation, resource) = self.request;
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}])
    }

    async fn add_webhook(&self, scene: &Scene, server: &WebhookService) {
        let gone = json!({"service": {"namespace": scene.name, "name": "uninstalled"}});
        let state = match self.state {
            State::ServiceGone => json!({"clientConfig": gone}),
            State::DeadAddress => {
                json!({"clientConfig": {"url": format!("https://127.0.0.1:1/{}", scene.name)}})
            }
            State::FailsOpen => json!({"clientConfig": gone, "failurePolicy": "Ignore"}),
            State::SparesThePods => {
                let condition = json!({"name": "one-user", "expression": "request.userInfo.username == 'nobody'"});
                json!({"clientConfig": gone, "matchConditions": [condition]})
            }
            other => json!({"clientConfig": server.client_config(other != State::Denies)}),
        };
        let webhook = json!({
            "name": "guard.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail",
            "rules": self.rules(),
        });
        let webhook = merged(merged(webhook, &self.selectors(scene)), &state);
        create(scene, KINDS[0], json!({"webhooks": [webhook]})).await;
    }

    async fn add_policy(&self, scene: &Scene) {
        let matches = merged(
            self.selectors(scene),
            &json!({"resourceRules": self.rules()}),
        );
        let validation = json!({"expression": "false", "message": "the rules forbid it"});
        let policy = json!({"matchConstraints": matches, "validations": [validation]});
        create(scene, KINDS[2], json!({"spec": policy})).await;
        let binding = json!({"policyName": scene.name, "validationActions": ["Deny"]});
        create(scene, KINDS[1], json!({"spec": binding})).await;
    }
}

async fn create(scene: &Scene, kind: &str, body: Value) {
    let body = merged(body, &labelled("scene", &scene.name));
    scene.workload.create(kind, &scene.name, body).await;
}

/// Takes every guard of the scene away.
pub async fn lift(scene: &Scene) {
    let (kube, how) = (&scene.workload, DeleteParams::default());
    let own = ListParams::default().labels(&format!("scene={}", scene.name));
    for kind in KINDS {
        kube.api(kind).delete_collection(&how, &own).await.unwrap();
    }
    let quotas = kube.api("ResourceQuota");
    quotas
        .delete_collection(&how, &ListParams::default())
        .await
        .unwrap();
    let unlabelled = json!({"metadata": {"labels": {POD_SECURITY: null}}});
    kube.patch("Namespace", &scene.name, unlabelled).await;
}
