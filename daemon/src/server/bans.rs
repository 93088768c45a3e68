//! `sluis bans` and `sluis unban`, and carrying out what the controllers decide about keys.

use std::cmp::Reverse;

use anyhow::{Result, bail};

use super::supervisor::Supervisor;
use crate::{
    api::controls::{BanList, UnbanRequest},
    control::{KeyAction, bans::ListedBan},
    dataplane::Snapshot,
    problem::Problem,
    sys::system::now_ns,
};

pub fn carry_out(running: &Snapshot, actions: &[KeyAction]) -> Result<()> {
    for of_entry in actions.chunk_by(|one, other| one.entry() == other.entry()) {
        let Some(keys) = running.watched_keys(of_entry[0].entry())? else { continue };
        for action in of_entry {
            match *action {
                KeyAction::Ban { key, ends_ns, .. } => keys.ban(&key, ends_ns, now_ns())?,
                KeyAction::LiftBan { key, .. } => keys.lift_ban(&key, now_ns())?,
                KeyAction::Debit { key, tokens, longest_debt_ns, .. } => {
                    keys.debit(&key, tokens, longest_debt_ns, now_ns())?
                }
            }
        }
    }
    Ok(())
}

/// Those that end last come first.
pub fn list(running: &Snapshot) -> Result<BanList> {
    let mut bans: Vec<_> = in_force(running)?.into_iter().map(|ban| ban.report).collect();
    bans.sort_by_key(|ban| Reverse(ban.ends_in_ms));
    Ok(BanList { bans })
}

fn in_force(running: &Snapshot) -> Result<Vec<ListedBan<'_>>> {
    let mut bans = Vec::new();
    for entry in 0..running.policy.rules.len() {
        let Some(keys) = running.watched_keys(entry)? else { continue };
        let now_ns = now_ns();
        bans.extend(keys.bans()?.into_iter().filter_map(|ban| ListedBan::new(&running.policy, entry, ban, now_ns)));
    }
    Ok(bans)
}

impl Supervisor {
    /// Returns those that it lifted.
    pub fn unban(&mut self, UnbanRequest { key, all, rule }: UnbanRequest) -> Result<BanList> {
        if key.is_some() == all {
            return Err(Problem::new("it is not clear which bans to lift", "give either `key` or `all`").into());
        }
        let running = self.snapshot()?;
        if let Some(rule) = &rule {
            running.policy.position_of(rule)?;
        }
        let mut bans = in_force(&running)?;
        bans.retain(|ban| rule.as_ref().is_none_or(|rule| *rule == ban.report.rule));
        bans.retain(|ban| key.as_ref().is_none_or(|key| ban.is_of(key)));
        if let Some(key) = key.filter(|_| bans.is_empty()) {
            bail!("{key:?} is not banned; `sluis bans` lists those that are, and `sluis unset` undoes a block");
        }
        let actions: Vec<_> = bans.iter().map(|ban| self.controllers.lock().bans.lift(ban)).collect();
        carry_out(&running, &actions)?;
        Ok(BanList { bans: bans.into_iter().map(|ban| ban.report).collect() })
    }
}
