//! The structure of a policy: what a loaded program can do.

use bytemuck::{NoUninit, Zeroable};

use crate::{hash::Seeds, packet::field::Field};

/// What a policy asks of the program. The verifier sees these values, and removes the code that they
/// rule out. Policies with the same features use the same program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, Zeroable)]
#[repr(C)]
pub struct Features {
    pub seeds: Seeds,
    /// Of the tree of each [`Field`]; 0 if no rule names it.
    pub field_heights: [u32; Field::ALL.len()],
    /// Their sum.
    pub classifier_steps: u32,
    /// The words in a row of the classifier, after its summary.
    pub row_words: u32,
    pub hook_height: u32,
    pub acl_height: u32,
    /// The most entries in a chain of the [ACL](crate::classify::acl).
    pub acl_chain_length: u32,
    pub subscriber_height: u32,
    /// The bit set of the words of a [`Key`](crate::flows::Key) that any rule uses; not 0 if any has `per`.
    pub key_words: u8,
    pub has_three_color_rules: bool,
    pub has_totals: bool,
    pub has_shaped_rules: bool,
    /// For tests: the daemon's side sets the time.
    pub has_virtual_clock: bool,
    pub has_subscribers: bool,
    /// Whether any class of subscribers has HTB classes.
    pub has_htb_slots: bool,
    /// The most ancestors that any rule or subscriber has.
    pub group_depth: u8,
    /// See [`own_flows`](crate::classify::own_flows).
    pub has_own_flows: bool,
    /// See [`Stacking`](super::hook::Stacking).
    pub has_stacked_devices: bool,
    /// Whether a packet on a detour may have come out of IPsec. A kernel without that lacks the helper that tells.
    pub has_ipsec: bool,
    pub has_leases: bool,
    /// See [`Watch`](crate::flows::Watch).
    pub has_watched_keys: bool,
    /// Whether any rule may come to reject connections.
    pub can_reject: bool,
    /// Whether any rule does more than pass and drop.
    pub can_remark: bool,
    pub padding: [u8; 5],
}

impl Features {
    /// Whether the flat programs serve it: those that take a plain packet through with no stage to call.
    pub fn is_flat(&self) -> bool {
        /// The verifier walks every path through the classifier and on through the rest.
        const MAX_CLASSIFIER_STEPS: u32 = 16;
        *self == self.flattened() && self.classifier_steps <= MAX_CLASSIFIER_STEPS
    }

    /// Without what the flat programs lack.
    #[inline(always)]
    pub fn flattened(self) -> Self {
        const ADDRESS_WORDS: u8 = 0b1111;
        let [src, dst, protocol, src_port, dst_port, .., port] = self.field_heights;
        let field_heights = [src, dst, protocol, src_port, dst_port, 0, 0, 0, 0, 0, port];
        Self {
            field_heights,
            has_shaped_rules: false,
            has_htb_slots: false,
            has_totals: false,
            group_depth: 0,
            has_own_flows: false,
            has_stacked_devices: false,
            has_leases: false,
            has_watched_keys: false,
            can_reject: false,
            can_remark: false,
            has_three_color_rules: false,
            key_words: self.key_words & ADDRESS_WORDS,
            ..self
        }
    }
}
