//! The TC and XDP programs: thin shells that hand a hook's packet and the maps to `sluis_core`.
//!
//! Every function whose name starts with `sluis_` is a program or a global BPF function.

#![no_std]

mod detour;
mod dispatch;
mod edt;
mod linear;
mod maps;
mod skb;
mod stages;
mod tc;
mod xdp;

// The kernel keeps some helpers for programs under a licence compatible with its own.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that could panic does not load.
#[cfg(sluis_bpf)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
