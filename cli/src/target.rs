//! The object that a command is about, in any of kubectl's spellings or as `why` prints it.

use std::collections::BTreeSet;

use offramp::{Failure, text};

use crate::session::{Session, split_kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Machine,
    Node,
    MachineDeployment,
    Cluster,
    NodeMaintenance,
}

impl Kind {
    fn from_word(word: &str) -> Option<Self> {
        match word {
            "machine" | "ma" => Some(Self::Machine),
            "node" | "no" => Some(Self::Node),
            "machinedeployment" | "md" => Some(Self::MachineDeployment),
            "cluster" | "cl" => Some(Self::Cluster),
            "nodemaintenance" => Some(Self::NodeMaintenance),
            _ => None,
        }
    }
}

/// Spells a Machine so that it can be pasted into another command: normally `NS/NAME`. A namespace such as `clusters`
/// would be parsed as a kind, so then it is `machine/NS/NAME`.
pub(crate) fn machine_argument(namespace: &str, name: &str) -> String {
    let path = format!("{namespace}/{name}");
    match split_kind(&path).0.as_deref().and_then(Kind::from_word) {
        Some(_) => format!("machine/{path}"),
        None => path,
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub kind: Kind,
    /// None if neither the argument nor `-n` names one.
    pub namespace: Option<String>,
    pub name: String,
}

impl Target {
    /// `KIND/NAME`, `KIND NAME`, `KIND/NS/NAME`, or for a Machine `NS/NAME` or `NAME`.
    pub(crate) fn parse(words: &[String], namespace_flag: Option<&str>) -> Result<Self, Failure> {
        let argument = words.join("/");
        let (kind, rest) = split_kind(&argument);
        let (kind, path) = match kind.as_deref().and_then(Kind::from_word) {
            Some(kind) => (kind, rest),
            _ if words.len() == 1 && !rest.contains('/') => (Kind::Machine, argument.as_str()),
            _ => {
                return Err(Failure::invalid(format!(
                    "{:?} does not name a machine, node, machinedeployment, cluster or nodemaintenance",
                    words.join(" ")
                )));
            }
        };
        let (namespace, name) = match path.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (namespace_flag, path),
        };
        text::check_name("the name", name)?;
        if let Some(namespace) = namespace {
            text::check_name("the namespace", namespace)?;
        }
        if namespace_flag.is_some() && namespace_flag != namespace {
            return Err(Failure::invalid(format!(
                "{argument:?} is not in the namespace that -n names"
            )));
        }
        Ok(Self {
            kind,
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        })
    }

    pub(crate) async fn namespace_or_current(&self, session: &Session) -> anyhow::Result<String> {
        match &self.namespace {
            Some(namespace) => Ok(namespace.clone()),
            None => session.namespace().await,
        }
    }

    /// `found` holds the namespaces that have an object of this name. If there is exactly one, it is chosen. Otherwise
    /// `current` is, unless there are several and `current` is not among them, which is an error.
    pub(crate) fn choose_namespace(
        &self,
        found: BTreeSet<String>,
        current: &str,
    ) -> Result<String, Failure> {
        let found = Vec::from_iter(found);
        match &found[..] {
            [] => Ok(current.to_owned()),
            [only] => Ok(only.clone()),
            _ if found.iter().any(|it| it == current) => Ok(current.to_owned()),
            _ => Err(Failure::invalid(format!(
                "{} is in several namespaces: {}. Choose one with -n",
                self.name,
                text::capped_list(&found, 10)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, flag: Option<&str>) -> Result<Target, Failure> {
        let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
        Target::parse(&words, flag)
    }

    #[test]
    fn every_spelling_names_the_same_object() {
        for (line, flag, kind, namespace) in [
            ("a", None, Kind::Machine, None),
            ("Machines.cluster.x-k8s.io/a", None, Kind::Machine, None),
            ("machine a", Some("fleet"), Kind::Machine, Some("fleet")),
            ("tenants/a", None, Kind::Machine, Some("tenants")),
            (
                "machine fleet/a",
                Some("fleet"),
                Kind::Machine,
                Some("fleet"),
            ),
            (
                &machine_argument("clusters", "a"),
                None,
                Kind::Machine,
                Some("clusters"),
            ),
            ("no/a", None, Kind::Node, None),
            ("md a", None, Kind::MachineDeployment, None),
            ("cluster/fleet/a", None, Kind::Cluster, Some("fleet")),
        ] {
            let expected = Target {
                kind,
                namespace: namespace.map(str::to_owned),
                name: "a".to_owned(),
            };
            assert_eq!(parse(line, flag).unwrap(), expected, "{line}");
        }
        for (line, flag) in [
            ("pod a", None),
            ("a/b/c", None),
            ("machine/a,b=c", None),
            ("fleet/a", Some("other")),
        ] {
            assert!(parse(line, flag).is_err(), "{line}");
        }
    }
}
