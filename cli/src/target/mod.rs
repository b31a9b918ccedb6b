//! The object that a command is about, in any of kubectl's spellings or as `why` prints it. Every command parses it here.

pub(crate) mod find;

use std::collections::BTreeSet;

use offramp::{Failure, text};
use strum::{Display, EnumIter, IntoEnumIterator};

use crate::session::Session;

pub(crate) const FORMS: &str = "A TARGET is KIND/NAME, KIND NAME or KIND/NAMESPACE/NAME. The kinds are machine (ma), node (no), \
    machinedeployment (md), machineset (ms), machinepool (mp), controlplane (kcp), cluster (cl) and nodemaintenance.";

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumIter)]
pub(crate) enum Kind {
    Machine,
    Node,
    MachineDeployment,
    MachineSet,
    MachinePool,
    ControlPlane,
    Cluster,
    NodeMaintenance,
}

impl Kind {
    /// In any letter case, singular or plural, and with or without its group.
    fn from_word(word: &str) -> Option<Self> {
        let word = word.split('.').next()?.to_lowercase();
        let singular = word.strip_suffix('s').unwrap_or(&word);
        Some(match word.as_str() {
            "ma" => Self::Machine,
            "no" => Self::Node,
            "md" => Self::MachineDeployment,
            "ms" => Self::MachineSet,
            "mp" => Self::MachinePool,
            "kcp" => Self::ControlPlane,
            "cl" => Self::Cluster,
            // No kind has a dash, as a namespace may.
            _ if word.contains('-') => return None,
            // Each provider has kinds of its own for these.
            _ if singular.ends_with("controlplane") => Self::ControlPlane,
            _ if singular.ends_with("machinepool") => Self::MachinePool,
            _ => Self::iter().find(|kind| kind.word() == singular)?,
        })
    }

    pub(crate) fn word(self) -> String {
        self.to_string().to_lowercase()
    }
}

/// Splits `KIND/REST`. None if it does not begin with a kind.
fn split_kind(argument: &str) -> Option<(Kind, &str)> {
    let (word, rest) = argument.split_once('/')?;
    Some((Kind::from_word(word)?, rest))
}

/// Spells a Machine so that it can be pasted into another command: normally `NS/NAME`. A namespace such as `clusters`
/// would be parsed as a kind, so then it is `machine/NS/NAME`.
pub(crate) fn machine_argument(namespace: &str, name: &str) -> String {
    let path = format!("{namespace}/{name}");
    match split_kind(&path) {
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
    /// `KIND/NAME`, `KIND NAME` or `KIND/NS/NAME`. `NS/NAME` and `NAME` are of the command's `usual` kind.
    pub(crate) fn parse(
        words: &[String],
        usual: Kind,
        namespace_flag: Option<&str>,
    ) -> Result<Self, Failure> {
        let argument = words.join("/");
        let (kind, path) = match split_kind(&argument) {
            _ if words.len() > 1 && words.first().is_some_and(|it| it.contains('/')) => {
                return Err(Failure::invalid("this command takes one target").with_remedy(FORMS));
            }
            Some(split) => split,
            // A Node has no namespace, so what stands before a slash was meant as a kind.
            None if words.len() == 1
                && argument.matches('/').count() <= usize::from(usual != Kind::Node) =>
            {
                (usual, argument.as_str())
            }
            None => {
                let message = format!(
                    "{:?} is not a {usual}, or any other target",
                    words.join(" ")
                );
                return Err(Failure::invalid(message).with_remedy(FORMS));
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

    /// None if there are no words.
    pub(crate) fn optional(
        words: &[String],
        usual: Kind,
        session: &Session,
    ) -> Result<Option<Self>, Failure> {
        let parse = || Self::parse(words, usual, session.chosen_namespace()?);
        (!words.is_empty()).then(parse).transpose()
    }

    /// Several Nodes or Machines. As in kubectl, a kind may stand by itself before the names.
    pub(crate) fn nodes(words: &[String], session: &Session) -> Result<Vec<Self>, Failure> {
        let (kind, names) = match words {
            [first, names @ ..]
                if !names.is_empty()
                    && !first.contains(['/', '.'])
                    && Kind::from_word(first).is_some() =>
            {
                (Some(first), names)
            }
            _ => (None, words),
        };
        let parse = |name: &String| {
            let words = Vec::from_iter(kind.into_iter().chain([name]).cloned());
            let target = Self::parse(&words, Kind::Node, session.chosen_namespace()?)?;
            target.only(&[Kind::Node, Kind::Machine])
        };
        names.iter().map(parse).collect()
    }

    /// For a command that can do nothing with the other kinds.
    pub(crate) fn only(self, kinds: &[Kind]) -> Result<Self, Failure> {
        if kinds.contains(&self.kind) {
            return Ok(self);
        }
        let forms = Vec::from_iter(kinds.iter().map(|kind| format!("{}/NAME", kind.word())));
        Err(Failure::invalid(format!(
            "this command takes {}, and not a {}",
            forms.join(" or "),
            self.kind
        )))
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
        Target::parse(&words, Kind::Machine, flag)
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
            ("ms/a", None, Kind::MachineSet, None),
            ("machinepools a", None, Kind::MachinePool, None),
            (
                "KubeadmControlPlane/fleet/a",
                None,
                Kind::ControlPlane,
                Some("fleet"),
            ),
            (
                "my-controlplane/a",
                None,
                Kind::Machine,
                Some("my-controlplane"),
            ),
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
