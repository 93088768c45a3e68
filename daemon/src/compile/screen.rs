//! Builds the tables of [`sluis_core::screen`].

use sluis_core::{screen::BLOCKS, tree::AddressRoots};

use super::tree;
use crate::policy::ScreenedPrefix;

pub struct Screen {
    pub roots: AddressRoots,
    pub height: u32,
    pub chain_length: u32,
}

pub fn build(words: &mut Vec<u64>, prefixes: &[ScreenedPrefix]) -> Screen {
    let mut prefixes = prefixes.to_vec();
    // Of two for one prefix, the later counts as the narrower.
    prefixes.sort_by_key(|screened| screened.prefix);
    // Those that hold the prefix at hand, widest first, each with its entry and the length of its chain.
    let mut around: Vec<(ScreenedPrefix, u32, u32)> = Vec::new();
    let (mut entries, mut longest_chain) = (Vec::new(), 0);
    for screened in prefixes {
        around.retain(|(wider, ..)| wider.prefix.contains(&screened.prefix));
        let successor = around.iter().rfind(|(wider, ..)| wider.ends_ns > screened.ends_ns);
        let (next, chain_length) = successor.map_or((0, 1), |&(_, entry, length)| (entry, length + 1));
        let entry = words.len() as u32;
        words.extend([screened.ends_ns, u64::from(next) << 1 | if screened.blocks { BLOCKS } else { 0 }]);
        longest_chain = longest_chain.max(chain_length);
        around.push((screened, entry, chain_length));
        entries.push((screened.prefix, entry.into()));
    }
    let (roots, height) = tree::of_prefixes(words, entries);
    Screen { roots, height, chain_length: longest_chain }
}
