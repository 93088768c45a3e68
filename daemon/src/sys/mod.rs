//! The only layer that talks to the kernel: BPF, netlink, mounts and `/proc`. It knows no policy.

mod banks;
mod bpf;
pub mod bpffs;
pub mod detour;
pub mod dispatch;
pub mod displaced;
pub mod events;
pub mod features;
pub mod fq;
pub mod hooks;
pub mod interfaces;
pub mod load;
mod map_of_maps;
pub mod mapped;
pub mod netlink;
pub mod process;
pub mod programs;
pub mod qdisc_dump;
pub mod qdiscs;
pub mod state_maps;
pub mod sysfs;
pub mod system;
pub mod tc;
mod tc_tables;
