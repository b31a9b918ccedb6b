//! The service's calls. Each runs the steps that it needs: read, decide, act and explain.

pub(crate) mod drain;
pub(crate) mod maintenance;
pub(crate) mod moved_pods;
pub(crate) mod preview;
pub(crate) mod volumes;
