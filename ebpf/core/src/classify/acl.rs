//! The access control list (ACL): the addresses of `sluis block` and `sluis allow`. They come before every
//! rule, and end on time without the daemon.
//!
//! The tree leads to the entry of the longest prefix, or to 0. An entry is two words: when it ends,
//! and the offset of the entry that holds after that, shifted left past [`BLOCKS`].

use super::tree;
use crate::{
    error::Result,
    maps::{
        Tables,
        context::{AclVerdict, PacketContext},
        roots::WordTable,
    },
    packet::Depth,
};

pub const BLOCKS: u64 = 1;

/// It looks at the far end only.
#[inline(always)]
pub fn find(tables: &impl Tables, context: &PacketContext) -> Result<AclVerdict> {
    if context.packet.depth < Depth::Addresses {
        return Ok(AclVerdict::Unlisted);
    }
    let features = tables.features();
    let root = tables.roots().acl.of(context.packet.is_ipv6);
    let mut entry = tree::find(tables, WordTable::Acl, root, features.acl_height, context.remote_address())? as u32;
    for _ in 0..features.acl_chain_length {
        if entry == 0 {
            break;
        }
        let successor = tables.word(WordTable::Acl, entry + 1)?;
        if tables.now_ns() < tables.word(WordTable::Acl, entry)? {
            return Ok(if successor & BLOCKS == 0 { AclVerdict::Allowed } else { AclVerdict::Blocked });
        }
        entry = (successor >> 1) as u32;
    }
    Ok(AclVerdict::Unlisted)
}
