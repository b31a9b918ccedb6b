//! Reads the workload cluster into an [`Observation`] of one Node, and the [`Peers`] that explain its budgets.

mod deployments;
mod observation;
mod observer;
mod peers;
mod volumes;

pub(crate) use deployments::DeploymentReader;
pub(crate) use observation::{Key, KnownDeployments, KnownVolumes, Observation, Volume, Wanted};
pub(crate) use observer::{Observer, SurroundingsReader, budgets_for};
pub(crate) use peers::{PeerWatches, Peers};
use volumes::VolumeReader;
