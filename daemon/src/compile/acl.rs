//! Builds the tables of [`sluis_core::classify::acl`].

use std::sync::Arc;

use sluis_core::{classify::acl::BLOCKS, maps::roots::AddressRoots};

use super::tree;
use crate::policy::AclEntry;

#[derive(Clone)]
pub struct AclIndex {
    pub words: Arc<[u64]>,
    pub roots: AddressRoots,
    pub height: u32,
    pub chain_length: u32,
}

pub fn build(prefixes: &[AclEntry]) -> AclIndex {
    // No entry is at 0, which stands for none.
    let mut words = vec![0];
    let mut prefixes = prefixes.to_vec();
    // Of two for one prefix, the later counts as the narrower.
    prefixes.sort_by_key(|listed| listed.prefix);
    // Those that hold the prefix at hand, widest first, each with its entry and the length of its chain.
    let mut around: Vec<(AclEntry, u32, u32)> = Vec::new();
    let (mut entries, mut longest_chain) = (Vec::new(), 0);
    for listed in prefixes {
        around.retain(|(wider, ..)| wider.prefix.contains(&listed.prefix));
        let successor = around.iter().rfind(|(wider, ..)| wider.ends_ns > listed.ends_ns);
        let (next, chain_length) = successor.map_or((0, 1), |&(_, entry, length)| (entry, length + 1));
        let entry = words.len() as u32;
        words.extend([listed.ends_ns, u64::from(next) << 1 | if listed.blocks { BLOCKS } else { 0 }]);
        longest_chain = longest_chain.max(chain_length);
        around.push((listed, entry, chain_length));
        entries.push((listed.prefix, entry.into()));
    }
    let (roots, height) = tree::of_prefixes(&mut words, entries);
    AclIndex { words: words.into(), roots, height, chain_length: longest_chain }
}
