//! How a policy names interfaces.

use globset::{Glob, GlobMatcher};

use crate::interface::Interface;

/// An interface's name, or a glob.
#[derive(Clone, Debug)]
pub struct NamePattern {
    text: String,
    glob: Option<GlobMatcher>,
}

impl NamePattern {
    pub fn new(text: &str) -> Result<Self, globset::Error> {
        let glob = text.contains(['*', '?', '[', '{']).then(|| Glob::new(text)).transpose()?;
        Ok(Self { text: text.to_owned(), glob: glob.map(|glob| glob.compile_matcher()) })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }

    pub fn matches(&self, name: &str) -> bool {
        self.glob.as_ref().map_or(self.text == name, |glob| glob.is_match(name))
    }

    /// A glob meets only the interface's name, so that `en*` does not come to cover an `eth0` that udev knows as `enp1s0`.
    pub fn names(&self, interface: &Interface) -> bool {
        self.matches(&interface.name) || interface.altnames.contains(&self.text)
    }

    /// Whether it surely matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self == other || self.text == "*" || (!other.is_glob() && self.matches(&other.text))
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
