//! What a scene's workloads go through: how often their pods move, and when one has no Ready pod.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::StreamExt;
use offramp_tests::Scene;
use offramp_tests::api::name;
use offramp_tests::apps::is_serving;

#[derive(Default)]
pub struct Disruption {
    /// By pod: its app as first seen, since a surge changes labels, and whether it serves.
    pods: HashMap<String, (String, bool)>,
    down: HashSet<String>,
    pub ever_down: HashSet<String>,
    /// For how long any workload was down.
    pub downtime: Duration,
}

impl Disruption {
    /// Watches the scene's pods while `work` runs.
    pub async fn during<T>(scene: &Scene, work: impl Future<Output = T>) -> (Self, T) {
        let (mut seen, mut last) = (Self::default(), Instant::now());
        let watching = scene.workload.watch("Pod").for_each(|(pod, exists)| {
            let since = std::mem::replace(&mut last, Instant::now());
            if !seen.down.is_empty() {
                seen.downtime += since.elapsed();
            }
            let app = pod["metadata"]["labels"]["app"].to_string();
            seen.follow(name(&pod), app, exists && is_serving(&pod));
            std::future::ready(())
        });
        let result = tokio::select! {
            result = work => result,
            () = watching => unreachable!("a watch does not end"),
        };
        (seen, result)
    }

    fn follow(&mut self, pod: &str, app: String, serves: bool) {
        let (app, served) = self.pods.entry(pod.to_owned()).or_insert((app, serves));
        let (app, served) = (app.clone(), std::mem::replace(served, serves));
        if serves {
            self.down.remove(&app);
        } else if served
            && !self
                .pods
                .values()
                .any(|(other, serves)| *serves && *other == app)
        {
            self.down.insert(app.clone());
            self.ever_down.insert(app);
        }
    }

    /// `before` is how many pods there were at the start.
    pub fn moves(&self, before: usize) -> usize {
        self.pods.len() - before
    }
}
