//! Making, printing and checking references to objects.

use std::{fmt, str::FromStr};

use crate::{ClusterRef, Failure, ObjectRef, text};

impl ObjectRef {
    pub fn new(
        kind: impl Into<String>,
        namespace: impl Into<String>,
        name: impl Into<String>,
    ) -> Self {
        Self {
            kind: kind.into(),
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// A reference to something that has no namespace.
    pub fn named(kind: impl Into<String>, name: impl Into<String>) -> Self {
        Self::new(kind, "", name)
    }
}

/// A name may hold backticks, which in a remedy would mark a command.
impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = match self.namespace.as_str() {
            "" => format!("{} {}", self.kind, self.name),
            namespace => format!("{} {namespace}/{}", self.kind, self.name),
        };
        f.write_str(&text::escape_backticks(&shown))
    }
}

impl ClusterRef {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn validate(&self) -> Result<(), Failure> {
        text::check_name("the Cluster's namespace", &self.namespace)?;
        text::check_name("the Cluster's name", &self.name)
    }
}

impl fmt::Display for ClusterRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl FromStr for ClusterRef {
    type Err = Failure;

    fn from_str(input: &str) -> Result<Self, Failure> {
        let (namespace, name) = input
            .split_once('/')
            .ok_or_else(|| Failure::invalid("expected NAMESPACE/NAME"))?;
        let cluster = Self::new(namespace, name);
        cluster.validate().map(|()| cluster)
    }
}
