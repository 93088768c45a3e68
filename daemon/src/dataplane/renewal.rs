//! Lets a key's HTB class keep its burst when its rate falls.
//!
//! HTB counts tokens in time, so at a hundredth of the rate they are worth a hundredth. The bucket
//! keeps its level, and would pass a burst that then waits in HTB for seconds. Only a new class
//! starts with full tokens.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use crate::{
    sys::qdiscs::{HtbClass, Root},
    units::scale,
};

/// A smaller loss makes a burst wait no longer than any queue may, and is not worth new classes.
const HARMLESS_LOSS_NS: u64 = 100_000_000;

/// By minor number.
pub type Classes = BTreeMap<u16, HtbClass>;

/// Makes anew each key that would lose much. Meanwhile its packets pass straight through HTB.
pub fn renew_slowed_keys(root: Root, current: &Classes, wanted: &Classes) -> io::Result<()> {
    let is_slowed = |(minor, new): &(&u16, &HtbClass)| {
        current.get(minor).is_some_and(|old| lost_burst_ns(old, new) > HARMLESS_LOSS_NS)
    };
    let slowed: Vec<u16> = wanted.iter().filter(is_slowed).map(|(minor, _)| *minor).collect();
    if slowed.is_empty() {
        return Ok(());
    }
    let (found, mut children) = (root.classes()?, HashMap::<u16, Vec<u16>>::new());
    found.iter().for_each(|(minor, (parent, _))| children.entry(*parent).or_default().push(*minor));
    // A key with a queue has no burst to keep, and a count of drops would go with its class.
    let is_idle_band = |minor: &u16| {
        let (_, queue) = found[minor];
        wanted.contains_key(minor) && !children.contains_key(minor) && queue.packets == 0 && queue.drops == 0
    };
    for key in slowed {
        let Some(&[band, other_band]) = children.get(&key).map(Vec::as_slice) else { continue };
        if is_idle_band(&band) && is_idle_band(&other_band) {
            [band, other_band, key].into_iter().try_for_each(|minor| root.delete_class(minor))?;
            [key, band, other_band].into_iter().try_for_each(|minor| root.put_class(minor, &wanted[&minor]))?;
        }
    }
    Ok(())
}

fn lost_burst_ns(old: &HtbClass, new: &HtbClass) -> u64 {
    let worth_ns = scale(old.rate_burst_ns, old.rate_bps, new.rate_bps.max(1));
    worth_ns.min(new.rate_burst_ns).saturating_sub(old.rate_burst_ns)
}
