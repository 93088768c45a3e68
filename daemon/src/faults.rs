//! Whatever is not as the policy asks. `status`, `doctor`, the metrics and the log all tell from here.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;

use crate::{api::status::FaultKind, units::print::printable};

/// The words of each fault, by its kind and its subject.
type Board = BTreeMap<(FaultKind, String), String>;

/// Its clones share one list. A fault is logged when it begins, changes and ends.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<Board>>);

impl Faults {
    /// `None` ends the fault of that subject, if it has one.
    pub fn set(&self, kind: FaultKind, subject: &str, words: Option<String>) {
        let (mut board, key) = (self.board(), (kind, subject.to_owned()));
        match words {
            Some(words) if board.get(&key) == Some(&words) => {}
            Some(words) => {
                log::warn!("{}", printable(&words));
                board.insert(key, words);
            }
            None => {
                board.remove(&key).iter().for_each(|words| log::info!("this fault has ended: {}", printable(words)))
            }
        }
    }

    /// An error is a fault until the subject next succeeds.
    pub fn note<T>(&self, kind: FaultKind, subject: &str, outcome: &Result<T>) {
        self.set(kind, subject, outcome.as_ref().err().map(|error| format!("{error:#}")));
    }

    /// Makes these the only faults among those whose subject starts with `prefix`.
    pub fn set_all(&self, kind: FaultKind, prefix: &str, words: impl IntoIterator<Item = String>) {
        let wanted: BTreeMap<_, _> = words.into_iter().map(|words| (format!("{prefix}{words}"), words)).collect();
        let known: Vec<_> = self.board().keys().filter(|key| key.0 == kind).map(|key| key.1.clone()).collect();
        for subject in known.iter().filter(|subject| subject.starts_with(prefix) && !wanted.contains_key(*subject)) {
            self.set(kind, subject, None);
        }
        wanted.into_iter().for_each(|(subject, words)| self.set(kind, &subject, Some(words)));
    }

    pub fn list(&self) -> Vec<(FaultKind, String)> {
        self.board().iter().map(|((kind, _), words)| (*kind, words.clone())).collect()
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
