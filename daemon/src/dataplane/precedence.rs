//! Keeps our programs first on their hooks. One ahead of ours can end the chain, and nothing is limited then.

use std::{
    collections::BTreeMap,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::DataPlane;
use crate::{
    api::status::FaultKind,
    policy::names,
    sys::hooks::{Hook, HookKind, Precedence},
};

/// Two programs that both insist on being first would never stop. So we yield after this many moves
/// with no [`CALM`] between them.
const MAX_MOVES: u32 = 3;
const CALM: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct ForeignPrograms {
    /// How often we have moved to the front of each hook, and when we were last overtaken there.
    moves: BTreeMap<Hook, (u32, Instant)>,
    /// Netlink tells of every change to a filter, so without one they need no look. Of BPF links it tells nothing.
    pub filters_may_have_changed: bool,
}

impl DataPlane {
    /// Once a second. Tells whether any of our programs has gone from its hook.
    pub fn stay_in_front(&mut self) -> Result<bool> {
        let looks_at_filters = std::mem::take(&mut self.precedence.filters_may_have_changed);
        self.precedence.moves.retain(|_, (_, overtaken)| overtaken.elapsed() < CALM);
        let Some(running) = &self.running else { return Ok(false) };
        let mut faults = Vec::new();
        let mut has_any_gone = false;
        for (&hook, attachment) in &running.hooks {
            let moves = self.precedence.moves.get(&hook).map_or(0, |(count, _)| *count);
            if hook.kind == HookKind::Clsact && !looks_at_filters && moves == 0 {
                continue;
            }
            let dispatcher = &self.dispatchers[&attachment.program];
            let rival = match self.hooks().precedence(hook, dispatcher.id) {
                Precedence::First => continue,
                Precedence::Gone => {
                    has_any_gone = true;
                    continue;
                }
                Precedence::Behind(rival) => rival,
            };
            let place = format!("{} ({})", attachment.interface, names::of(names::DIRECTIONS, hook.direction));
            self.precedence.moves.insert(hook, (moves.saturating_add(1), Instant::now()));
            if moves >= MAX_MOVES {
                faults.push(format!(
                    "{rival} keeps going ahead of ours on {place}, and can hide packets from the limits"
                ));
            } else {
                log::warn!("{rival} has gone ahead of ours on {place}; moving to the front");
                self.hooks().move_to_front(hook, dispatcher.as_fd())?;
            }
        }
        self.store.faults.set_all(FaultKind::Interface, "precedence:", faults);
        Ok(has_any_gone)
    }
}
