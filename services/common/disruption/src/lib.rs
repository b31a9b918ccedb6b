//! The rulebook for taking a pod off its Node. No I/O, no clock.
//!
//! `class` says how a drain treats a pod, and `budget` whether its eviction is allowed. `refusal` says why it is not,
//! `remedies` what cures that, `eligibility` whether the pod can surge, and `withdrawal` whether it can leave its Services
//! first. `check`, a dry run and a live drain feed these their own data, so they agree.

pub mod budget;
pub mod class;
pub mod deployment;
pub mod eligibility;
pub mod job;
pub mod pod;
pub mod refusal;
pub mod remedies;
pub mod rules;
pub mod selector;
pub mod webhook;
pub mod withdrawal;

pub type Labels = std::collections::BTreeMap<String, String>;
