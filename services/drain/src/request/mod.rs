//! A request, checked and resolved: what it allows, which Node it means, and the clock that it goes by.

mod clock;
mod policy;
mod subject;
mod surge_policy;

pub(crate) use clock::{Clock, read_duration, read_time};
pub(crate) use policy::{Policy, check_proof};
pub use subject::Management;
pub(crate) use subject::{
    Purpose, Subject, duration_setting, machine_of_node, management_too_slow, node_not_found,
    node_ref, validate,
};
pub(crate) use surge_policy::{SurgePolicy, SurgeSwitch};
