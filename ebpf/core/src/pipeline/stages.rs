//! The larger steps of a packet's path. In the kernel each is a BPF function, which the verifier checks once, for
//! any context. Inlined, each would be checked again for every path through those before it, which Linux 6.1
//! gives up on.

use super::watch;
use crate::{
    classify::{acl, rules, subscribers},
    error::Result,
    hierarchy::{self, backlog},
    maps::{
        Tables,
        context::{AclVerdict, PacketContext},
        features::Features,
    },
    police,
    shape::{self, htb},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Answers whether the address is listed.
    Acl,
    Classify,
    /// Answers whether the packet is a subscriber's.
    FindSubscriber,
    /// Answers whether the packet's key is banned.
    FindBan,
    Police,
    /// Answers whether the ancestors gave the tokens.
    ChargeAncestors,
    Refund,
    FindSlot,
    FindPendingCharge,
    EnqueueInGroup,
    Shape,
    FindHtbSlot,
    RecordUsage,
}

/// Tables that can run a [`Stage`].
pub trait Stages: Tables {
    /// Whether the stages that every policed packet needs are inlined, which saves their calls and look-ups.
    const INLINES_POLICING: bool = false;

    #[inline(always)]
    fn call(&self, stage: Stage, context: &mut PacketContext) -> Result<bool> {
        stage.run(self, context)
    }
}

impl Stage {
    /// The verifier also checks a function that nothing calls. So one that a policy has no use for does nothing,
    /// and answers `false`.
    #[inline(always)]
    pub fn is_used(self, features: Features) -> bool {
        match self {
            Self::Acl | Self::Classify | Self::Police => true,
            Self::FindSubscriber => features.has_subscribers,
            Self::FindBan | Self::RecordUsage => features.has_watched_keys,
            Self::ChargeAncestors | Self::Refund => features.group_depth != 0,
            Self::FindSlot => (features.has_shaped_rules || features.has_watched_keys) && features.key_words != 0,
            Self::FindPendingCharge | Self::EnqueueInGroup => features.has_shaped_rules && features.group_depth != 0,
            Self::Shape => features.has_shaped_rules,
            Self::FindHtbSlot => features.has_htb_slots,
        }
    }

    /// It leaves its results in the context. A stage that has no question to answer returns `true`.
    #[inline(always)]
    pub fn run(self, tables: &impl Tables, context: &mut PacketContext) -> Result<bool> {
        match self {
            Self::Acl => {
                context.acl = acl::find(tables, context)?;
                return Ok(context.acl != AclVerdict::Unlisted);
            }
            Self::Classify => {
                context.rule_index = rules::find(tables, tables.hook(context.hook_index)?, &context.packet)?;
            }
            Self::FindSubscriber => return subscribers::find(tables, context),
            Self::FindBan => return watch::is_banned(tables, context),
            Self::Police => context.decision.color = police::police(tables, context.matched(tables)?, context)?,
            Self::ChargeAncestors => return hierarchy::charge_ancestors(tables, context),
            Self::Refund => police::refund_refused(tables, context)?,
            Self::FindSlot => police::find_slot(tables, context)?,
            Self::FindPendingCharge => context.pending = backlog::pending_charge(tables, context)?,
            Self::EnqueueInGroup => context.position = backlog::enqueue(tables, context)?,
            Self::Shape => context.decision = shape::shape(tables, context)?,
            Self::FindHtbSlot => context.slot = htb::find_slot(tables, context)?,
            Self::RecordUsage => watch::record_usage(tables, context)?,
        }
        Ok(true)
    }
}
