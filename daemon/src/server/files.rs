//! The policy as its files gave it, and the guards that new files meet at `apply`, at SIGHUP and at a start.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::apply::{Change, ChangeKind},
    policy::{Loaded, Policy},
    problem::Problem,
    store::{
        formats::{Origin, PolicyCopy},
        user_files::reread_policy,
    },
};

#[derive(Clone, Default)]
pub struct Files {
    pub origin: Origin,
    pub policy: Arc<Policy>,
    /// By the path of each file.
    is_blank: BTreeMap<String, bool>,
}

impl Files {
    pub fn new(origin: Origin, Loaded { policy, sources, .. }: Loaded) -> (Self, PolicyCopy) {
        // A comment says that a policy file is meant to be empty. In a list it is the header of a download that broke off.
        let toml = sources.toml.iter().map(|source| (source.path.clone(), source.is_blank()));
        let is_comment = |line: &str| line.trim_start().chars().next().is_none_or(|first| "#;".contains(first));
        let named =
            sources.named.iter().map(|source| (source.path.clone(), source.text.split(['\n', '\r']).all(is_comment)));
        let is_blank = toml.chain(named).collect();
        (Self { origin: origin.clone(), policy: Arc::new(policy), is_blank }, PolicyCopy { origin, sources })
    }

    /// `None` if this sluis no longer accepts that policy.
    pub fn of_copy(PolicyCopy { origin, sources }: PolicyCopy) -> Option<Self> {
        Some(Self::new(origin, reread_policy(sources).ok()?).0)
    }

    /// For files that say the same as `earlier`, so that the policy is in memory once.
    pub fn with_policy_of(self, earlier: &Self) -> Self {
        Self { policy: earlier.policy.clone(), ..self }
    }

    pub fn blank_file(&self) -> Option<&str> {
        self.is_blank.iter().find(|(_, is_blank)| **is_blank).map(|(path, _)| path.as_str())
    }

    /// Why `new` looks like the work of a failed write, if it does. Such a file is often valid.
    pub fn signs_of_truncation(&self, new: &Self, changes: &[Change]) -> Option<Problem> {
        const FIX: &str = "check that the file is whole; if it is, add --force to `sluis apply` or `sluis run`";
        let takes_away = changes.iter().any(|change| matches!(change.kind, ChangeKind::Removed | ChangeKind::Changed));
        let was_blank = |path: &String| self.is_blank.get(path) == Some(&true);
        let emptied = new.is_blank.iter().find(|(path, is_blank)| **is_blank && !was_blank(path));
        if let Some((path, _)) = emptied.filter(|_| takes_away) {
            return Some(Problem::new(format!("{path} is empty, and this would remove limits"), FIX));
        }
        let (missing, all) =
            (self.policy.subscribers.missing_from(&new.policy.subscribers), self.policy.subscribers.list.len());
        (2 * missing > all).then(|| Problem::new(format!("this would drop {missing} of the {all} subscribers"), FIX))
    }
}
