//! How requests reach a pod: its Services, and the containers that answer them.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, Service, SleepAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use offramp::ObjectRef;
use offramp_kinds::reference;
use serde::Serialize;

use crate::Labels;

/// A Service that selects pods.
#[derive(Clone, Debug, Serialize)]
pub struct Route {
    pub service: ObjectRef,
    selector: Labels,
    /// Its internal or external traffic policy is `Local`.
    pub(super) is_local: bool,
    target_ports: Vec<IntOrString>,
}

impl Route {
    pub fn of(service: &Service) -> Option<Self> {
        let spec = service.spec.as_ref();
        let spec = spec.filter(|it| it.type_.as_deref() != Some("ExternalName"))?;
        let policies = [&spec.external_traffic_policy, &spec.internal_traffic_policy];
        let ports = spec.ports.iter().flatten();
        Some(Self {
            service: reference(service),
            selector: spec.selector.clone().filter(|it| !it.is_empty())?,
            is_local: policies.iter().any(|it| it.as_deref() == Some("Local")),
            target_ports: ports
                .map(|it| it.target_port.clone().unwrap_or(IntOrString::Int(it.port)))
                .collect(),
        })
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value))
    }

    pub(super) fn looks_at(&self, key: &str) -> bool {
        self.selector.contains_key(key)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Container {
    pub name: String,
    /// The numbers and the names of the ports that it declares.
    pub ports: Vec<IntOrString>,
    /// How long its `preStop` hook lasts, if it has one.
    pub pre_stop: Option<Duration>,
}

impl Container {
    /// Only a sleep shows its length. Any other hook is taken to last long enough.
    pub fn hook_lasts(sleep: Option<&SleepAction>) -> Duration {
        sleep.map_or(Duration::MAX, |it| {
            Duration::from_secs(it.seconds.unsigned_abs())
        })
    }

    pub fn port(number: i32, name: Option<String>) -> impl Iterator<Item = IntOrString> {
        name.map(IntOrString::String)
            .into_iter()
            .chain([IntOrString::Int(number)])
    }
}

impl From<&core::Container> for Container {
    fn from(container: &core::Container) -> Self {
        let ports = container.ports.iter().flatten();
        let hook = container
            .lifecycle
            .as_ref()
            .and_then(|it| it.pre_stop.as_ref());
        Self {
            name: container.name.clone(),
            ports: ports
                .flat_map(|it| Self::port(it.container_port, it.name.clone()))
                .collect(),
            pre_stop: hook.map(|it| Self::hook_lasts(it.sleep.as_ref())),
        }
    }
}

/// The containers that answer the Services' requests, so that a sidecar's hook does not pass for the server's. A port need
/// not be declared. If nobody declares it, it is taken to be of a container that declares none, or else of any.
pub(super) fn serving<'a>(containers: &'a [Container], routes: &[&Route]) -> Vec<&'a Container> {
    let any_declares_none = containers.iter().any(|it| it.ports.is_empty());
    let serves = |container: &Container, port: &IntOrString| match containers
        .iter()
        .any(|it| it.ports.contains(port))
    {
        true => container.ports.contains(port),
        false => container.ports.is_empty() || !any_declares_none,
    };
    let ports = Vec::from_iter(routes.iter().flat_map(|it| &it.target_ports));
    // A headless Service may list no port.
    let is_serving =
        |it: &&Container| ports.is_empty() || ports.iter().any(|port| serves(it, port));
    containers.iter().filter(is_serving).collect()
}
