//! A watch on a scene's pods, which remembers how many of each app served and ran at every moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use offramp_tests::apps::is_serving;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub serving: usize,
    /// Those that exist, and have neither ended nor been told to stop.
    pub wanted: usize,
}

/// By app.
pub type Moment = BTreeMap<String, Count>;

#[derive(Default)]
struct State {
    pods: BTreeMap<String, Value>,
    moments: Vec<Moment>,
}

pub struct Pods {
    state: Arc<Mutex<State>>,
    _task: AbortOnDropHandle<()>,
}

pub fn app_of(pod: &Value) -> &str {
    pod["metadata"]["labels"]["app"]
        .as_str()
        .unwrap_or_default()
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(
        pod["status"]["phase"].as_str(),
        Some("Succeeded" | "Failed")
    )
}

impl Pods {
    pub fn of(scene: &Scene) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let (shared, pods) = (state.clone(), scene.workload.watch("Pod"));
        let task = tokio::spawn(pods.for_each(move |(pod, exists)| {
            let mut state = shared.lock();
            match exists {
                true => state.pods.insert(name(&pod).to_owned(), pod),
                false => state.pods.remove(name(&pod)),
            };
            let mut moment = Moment::new();
            for pod in state.pods.values() {
                let count = moment.entry(app_of(pod).to_owned()).or_default();
                count.serving += usize::from(is_serving(pod));
                count.wanted += usize::from(!is_deleting(pod) && !has_ended(pod));
            }
            state.moments.push(moment);
            std::future::ready(())
        }));
        Self {
            state,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn now(&self) -> Vec<Value> {
        self.state.lock().pods.values().cloned().collect()
    }

    /// From the first to the present one.
    pub fn moments(&self) -> Vec<Moment> {
        self.state.lock().moments.clone()
    }
}
