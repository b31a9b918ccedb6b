//! What goes into a Node's drain, and what comes out.

use std::time::Duration;

use offramp::Failure;
use offramp::drain::v1::{
    CheckMovedPodsRequest, CheckMovedPodsResponse, DrainOptions, DrainRequest, DrainResponse,
    DrainSettings, DrainStage, EndSurgesRequest, EndSurgesResponse,
};

/// What the owner wants of the drain now.
#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    /// Make no call. Isolated pods stay as they are.
    Rest,
    /// Leave no pod withdrawn, and then rest. Nothing watches over a withdrawn pod while no call runs.
    Suspend,
    Drain(Box<Terms>),
    /// Leave no pod isolated.
    EndSurges,
    /// Ask whether the moved pods are Ready, for as long as they are waited for.
    Settle,
}

/// These are fixed for a call, so a change takes a new one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub options: DrainOptions,
    pub settings: Option<DrainSettings>,
    pub cordon_only: bool,
    pub may_fence: bool,
    pub for_maintenance: bool,
}

/// What the owner is to do after a step.
#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    /// Drop the call under way first. It gets no answer.
    pub cancel: bool,
    pub call: Option<DrainCall>,
    /// A call is due, and starts once the owner has saved what it has heard.
    pub awaits_save: bool,
}

#[derive(Debug, PartialEq)]
pub enum DrainCall {
    /// Answered by any number of [`Answer::Progress`], and then by [`Answer::Ended`].
    Stream {
        request: Box<DrainRequest>,
        /// First ask the cloud whether the instance is off, and if so add that proof to the request.
        seek_fencing_proof: bool,
    },
    EndSurges(EndSurgesRequest),
    CheckMovedPods(CheckMovedPodsRequest),
}

impl DrainCall {
    pub fn deadline(&self) -> Duration {
        Duration::from_secs(match self {
            // A proof is good for 30 s, and an instance that runs now may stop.
            Self::Stream {
                seek_fencing_proof: true,
                ..
            } => 20,
            Self::Stream { .. } => 300,
            // Long enough for a patch that waits for a webhook.
            Self::EndSurges(_) => 45,
            // Longer than a read may take, so that drain itself says when the workload API is silent.
            Self::CheckMovedPods(_) => 20,
        })
    }
}

#[derive(Debug)]
pub enum Answer {
    Progress(Box<DrainResponse>),
    Ended(Result<(), Failure>),
    SurgesEnded(Result<EndSurgesResponse, Failure>),
    MovedPodsChecked(Result<CheckMovedPodsResponse, Failure>),
}

/// What an answer shows.
#[derive(Debug, PartialEq)]
pub struct Finding {
    pub sign: Sign,
    /// The time since the call's start or its previous message.
    pub took: Duration,
    /// The stage that the owner may act on. None if the answer is no ground for any.
    pub stage: Option<DrainStage>,
}

/// Whether the drain service works on the Node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sign {
    Working,
    /// The answer shows nothing either way.
    Undecided,
    NotWorking,
    /// The service answers, and cannot reach the workload API.
    Unreachable,
}
