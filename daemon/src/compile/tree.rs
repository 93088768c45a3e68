//! Builds the search trees of [`sluis_core::classify::tree`].

use ipnet::IpNet;
use sluis_core::maps::roots::{AddressRoots, Branch};

use crate::policy::matching::{Family, address_value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    pub root: Branch,
    /// The most nodes on a path to a leaf.
    pub height: u32,
}

impl Tree {
    fn leaf(value: u64) -> Self {
        Self { root: Branch::leaf(value), height: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyWidth {
    /// Every key that will be looked up fits in 64 bits.
    Narrow,
    Value128,
}

/// Appends a tree to `words`. Each of `steps` is a key and the value that holds from there on; they
/// are sorted, and the first also holds for every key before it.
pub fn build(words: &mut Vec<u64>, steps: &[(u128, u64)], key_width: KeyWidth) -> Tree {
    let high_half = |step: &(u128, u64)| (step.0 >> 64) as u64;
    let mut high_steps: Vec<(u64, Tree)> = Vec::new();
    let mut value_so_far = steps[0].1;
    for group in steps.chunk_by(|one, other| high_half(one) == high_half(other)) {
        let high = high_half(&group[0]);
        let mut low_steps = vec![(0, Tree::leaf(value_so_far))];
        for &(key, value) in group {
            push_step(&mut low_steps, key as u64, Tree::leaf(value));
            value_so_far = value;
        }
        push_step(&mut high_steps, high, build_half(words, &low_steps, false));
        if let Some(next) = high.checked_add(1).filter(|_| key_width == KeyWidth::Value128) {
            push_step(&mut high_steps, next, Tree::leaf(value_so_far));
        }
    }
    build_half(words, &high_steps, true)
}

/// Leads from each key to its value, and from any other to `elsewhere`. The keys are sorted.
pub fn of_points(words: &mut Vec<u64>, points: impl IntoIterator<Item = (u32, u64)>, elsewhere: u64) -> Tree {
    let steps = points.into_iter().flat_map(|(key, value)| [(key.into(), value), (u128::from(key) + 1, elsewhere)]);
    let steps: Vec<_> = [(0, elsewhere)].into_iter().chain(steps).collect();
    build(words, &steps, KeyWidth::Narrow)
}

/// Leads to the value of the longest prefix, or to 0. `prefixes` are sorted, so each comes
/// after those that hold it. Returns the height too.
pub fn of_prefixes(words: &mut Vec<u64>, prefixes: impl IntoIterator<Item = (IpNet, u64)>) -> (AddressRoots, u32) {
    let mut sweeps = Family::BOTH.map(|_| Sweep { steps: vec![(0, 0)], open: vec![(u128::MAX, 0)] });
    for (prefix, value) in prefixes {
        let (sweep, first) = (&mut sweeps[Family::of(prefix.addr()) as usize], address_value(prefix.network()));
        sweep.close_before(first);
        sweep.steps.push((first, value));
        sweep.open.push((address_value(prefix.broadcast()), value));
    }
    sweeps.iter_mut().for_each(|sweep| sweep.close_before(u128::MAX));
    let (ipv4, ipv6) =
        (build(words, &sweeps[0].steps, KeyWidth::Narrow), build(words, &sweeps[1].steps, KeyWidth::Value128));
    (AddressRoots { ipv4: ipv4.root, ipv6: ipv6.root }, ipv4.height.max(ipv6.height))
}

struct Sweep {
    steps: Vec<(u128, u64)>,
    /// The last key and the value of each prefix that has begun and not ended, widest first.
    open: Vec<(u128, u64)>,
}

impl Sweep {
    fn close_before(&mut self, key: u128) {
        while let Some((last, _)) = self.open.pop_if(|(last, _)| *last < key) {
            self.steps.extend(self.open.last().map(|&(_, value)| (last + 1, value)));
        }
    }
}

/// A later step at the same key replaces the earlier, and one that changes nothing is left out.
fn push_step(steps: &mut Vec<(u64, Tree)>, key: u64, tree: Tree) {
    steps.pop_if(|last| last.0 == key);
    if steps.last().is_none_or(|last| last.1 != tree) {
        steps.push((key, tree));
    }
}

fn build_half(words: &mut Vec<u64>, steps: &[(u64, Tree)], on_high_half: bool) -> Tree {
    let [below, boundaries @ ..] = steps else { unreachable!("a span always has a value") };
    let (Some(&(first, _)), Some(&(last, _))) = (boundaries.first(), boundaries.last()) else {
        return below.1;
    };
    // More slots than boundaries keep the tree flat; only a huge node saves memory instead.
    let count = boundaries.len() as u64;
    let max_slots = if count < 1 << 16 { 16 + 4 * count } else { count.min(Branch::MAX_SLOTS) };
    let common_alignment = boundaries.iter().fold(1 << 63, |bits, step| bits | (step.0 - first)).trailing_zeros();
    let width_log2 = (common_alignment..63).find(|shift| (last - first) >> shift < max_slots).unwrap_or(63);
    let slots = ((last - first) >> width_log2) as usize + 1;

    let offset = words.len();
    words.extend([first, below.1.root.0]);
    words.resize(offset + 2 + slots, 0);
    let mut height = below.1.height;
    let mut current = 0;
    for slot in 0..slots {
        let slot_start = first + ((slot as u64) << width_log2);
        current += boundaries[current + 1..].iter().take_while(|step| step.0 <= slot_start).count();
        let is_inside = |step: &&(u64, Tree)| (step.0 - first) >> width_log2 == slot as u64;
        let inside = boundaries[current + 1..].iter().take_while(is_inside).count();
        let child = build_half(words, &boundaries[current..=current + inside], on_high_half);
        words[offset + 2 + slot] = child.root.0;
        height = height.max(child.height);
        current += inside;
    }
    Tree { root: Branch::node(offset as u32, slots as u32, width_log2, on_high_half), height: height + 1 }
}
