//! The core's pipeline on the maps, with each [`Stage`] as a global BPF function.

use core::hint::cold_path;

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use bytemuck::Contiguous;
use sluis_core::{
    error::{Error, Result},
    maps::context::PacketContext,
    packet::{Direction, frame::Frame, size::Size},
    pipeline::{self, Stage, Stages, Verdict},
    word::Word,
};

use crate::maps::{Maps, count_error, features};

/// A program and the stage that it calls share 512 bytes of stack, which leaves no room for this.
#[btf_map]
static CONTEXTS: PerCpuArray<ContextCell, { NESTED_RUNS as usize }> = PerCpuArray::new();

/// How many packets one CPU can be in the middle of. A program runs inside another for a reset that it sends,
/// and under PREEMPT_RT for any task that preempts it.
const NESTED_RUNS: u32 = 4;

#[repr(C)]
struct ContextCell {
    context: PacketContext,
    is_taken: Word,
}

/// A global function returns only a number: 0 or 1 for an answer, and this plus its number for an error.
const FIRST_ERROR: u32 = 2;

macro_rules! global_functions {
    ($($stage:ident => $function:ident,)*) => {
        $(
            /// # Safety
            ///
            /// As for [`run`].
            #[unsafe(no_mangle)]
            #[inline(never)]
            unsafe extern "C" fn $function(context: *mut PacketContext) -> u32 {
                // SAFETY: the caller vouches for the pointer.
                match unsafe { run(Stage::$stage, context) } {
                    Ok(answer) => answer.into(),
                    Err(error) => FIRST_ERROR + error as u32,
                }
            }
        )*

        impl<const IS_FLAT: bool> Stages for Maps<IS_FLAT> {
            const INLINES_POLICING: bool = IS_FLAT;

            #[inline(always)]
            fn call(&self, stage: Stage, context: &mut PacketContext) -> Result<bool> {
                decode(match stage {
                    // SAFETY: the pointer comes from an exclusive reference that outlives the call.
                    $(Stage::$stage => unsafe { $function(context) },)*
                })
            }
        }
    };
}

global_functions! {
    Acl => sluis_acl,
    Classify => sluis_classify,
    FindSubscriber => sluis_find_subscriber,
    FindBan => sluis_find_ban,
    Police => sluis_police,
    ChargeAncestors => sluis_charge_ancestors,
    Refund => sluis_refund,
    FindSlot => sluis_find_slot,
    FindPendingCharge => sluis_find_pending_charge,
    EnqueueInGroup => sluis_enqueue_in_group,
    Shape => sluis_shape,
    FindHtbSlot => sluis_find_htb_slot,
    RecordUsage => sluis_record_usage,
}

/// The argument is a raw pointer because the verifier reads its type from BTF, and wants it checked for null.
///
/// # Safety
///
/// `context` must be null, or be usable as an exclusive reference during the call.
#[inline(always)]
unsafe fn run(stage: Stage, context: *mut PacketContext) -> Result<bool> {
    if !stage.is_used(features()) {
        return Ok(false);
    }
    // SAFETY: the caller vouches for the pointer.
    let context = unsafe { context.as_mut() }.ok_or(Error::MissingContext)?;
    stage.run(&Maps::<false>::of_bank(context.bank.into())?, context)
}

#[inline(always)]
fn decode(result: u32) -> Result<bool> {
    if result < FIRST_ERROR {
        return Ok(result != 0);
    }
    cold_path();
    Err(Error::from_integer(result - FIRST_ERROR).unwrap_or(Error::MissingContext))
}

/// For a [flat](sluis_core::maps::features::Features::is_flat) policy. `None` leaves the packet to [`decide_staged`].
/// That is in a program of its own, so that this code lies close together.
#[inline(always)]
pub fn decide_flat(frame: &mut impl Frame, direction: Direction) -> Option<Verdict> {
    pipeline::decide_fast_path(&Maps::<true>::in_force().ok()?, frame, direction)
}

/// For any policy and any packet.
#[inline(always)]
pub fn decide_staged(frame: &mut impl Frame, direction: Direction) -> Verdict {
    let maps = match Maps::<false>::in_force() {
        Ok(maps) => maps,
        Err(error) => return pass_unlimited(error, frame),
    };
    let Some(cell) = CONTEXTS.get_ptr_mut(sluis_take_context()) else {
        return pass_unlimited(Error::MissingContext, frame);
    };
    // SAFETY: `is_taken` keeps every other run from the context. Zeros are a valid one, and only valid ones are written.
    let (context, is_taken) = unsafe { (&mut (*cell).context, &(*cell).is_taken) };
    let verdict = pipeline::decide(&maps, frame, direction, context);
    is_taken.set(0);
    verdict
}

/// Returns its index, which is past the end if all are taken. As a global function it is one path to the verifier.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn sluis_take_context() -> u32 {
    // SAFETY: the pointer is to a map's value, and a `Word` may be shared.
    let take = |cell: *mut ContextCell| unsafe { &(*cell).is_taken }.compare_and_swap(0, 1) == 0;
    (0..NESTED_RUNS).find(|&index| CONTEXTS.get_ptr_mut(index).is_some_and(take)).unwrap_or(NESTED_RUNS)
}

#[inline(always)]
fn pass_unlimited(error: Error, frame: &impl Frame) -> Verdict {
    count_error(error, Size::of_single_frame(frame));
    Verdict::Pass
}
