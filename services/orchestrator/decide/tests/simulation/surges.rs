//! Drain's surges, as its proto describes them.

use offramp::drain::v1::{DrainRequest, DrainResponse, EndSurgesResponse, SurgeState, SurgedPod};

use crate::services::pod_ref;
use crate::simulation::Simulation;
use crate::world::World;

fn surged(pod: &str, state: SurgeState) -> SurgedPod {
    SurgedPod {
        pod: Some(pod_ref(pod)),
        state: state.into(),
        ..Default::default()
    }
}

impl Simulation {
    /// Isolates the pods that their budgets hold, and lists all that are isolated.
    pub fn surge(&mut self, request: &DrainRequest, progress: &mut DrainResponse) {
        let now = self.time;
        for pod in &mut self.world.pods {
            let is_due = pod.held_until > now && pod.replaced_at.is_none();
            match self.world.replacement_takes.filter(|_| is_due) {
                Some(_) if request.announce_surge => progress.wants_surge = true,
                Some(takes) => pod.replaced_at = Some(now + takes),
                None => {}
            }
            let isolated = surged(&pod.name, SurgeState::Isolated);
            if pod.replaced_at.is_some() && !progress.surges.contains(&isolated) {
                progress.surges.push(isolated);
            }
        }
    }

    pub fn end_surges(&mut self) -> EndSurgesResponse {
        let now = self.time;
        let replaced = self
            .world
            .remove_pods(now, |pod| pod.replaced_at.is_some_and(|ready| ready <= now));
        let mut surges: Vec<_> = replaced
            .iter()
            .map(|pod| surged(pod, SurgeState::Replaced))
            .collect();
        for pod in &mut self.world.pods {
            surges.extend(
                pod.replaced_at
                    .take()
                    .map(|_| surged(&pod.name, SurgeState::Undone)),
            );
        }
        EndSurgesResponse {
            surges,
            ..Default::default()
        }
    }
}

impl World {
    pub fn note_surges_that_ended(&self, progress: &mut DrainResponse) {
        for surge in &mut progress.surges {
            let has_left = self
                .pods
                .iter()
                .all(|pod| Some(pod_ref(&pod.name)) != surge.pod);
            if has_left {
                surge.set_state(SurgeState::Replaced);
            }
        }
    }
}
