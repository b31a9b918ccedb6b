//! What taking a pod off its Node means: how a drain treats it, and what its budget says. No I/O, no clock.

pub mod budget;
pub mod class;
pub mod deployment;
pub mod pod;
pub mod remedies;
pub mod rules;
pub mod selector;

pub type Labels = std::collections::BTreeMap<String, String>;
