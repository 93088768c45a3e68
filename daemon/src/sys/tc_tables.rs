//! The look-up tables that `tc` computes. The kernel demands them, and does not report them back.

use bytemuck::{Pod, Zeroable};

use super::netlink::{Attributes, Payload};

const TCA_STAB_BASE: u16 = 1;
const TCA_STAB_DATA: u16 = 2;
const LINK_LAYER_ATM: u32 = 2;
const ATM_CELL_BYTES: u64 = 53;
const ATM_CELL_PAYLOAD_BYTES: u64 = 48;

const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_POLICE_TBF: u16 = 1;
const TCA_POLICE_RATE: u16 = 2;
const TCA_POLICE_PEAKRATE: u16 = 3;
/// Where `struct tc_police` has the `cell_log` of its rate and of its peak rate.
const CELL_LOG_OFFSETS: [usize; 2] = [20, 32];
const RATE_TABLE_BYTES: usize = 1024;

/// `struct tc_sizespec`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SizeSpec {
    cell_log: u8,
    size_log: u8,
    cell_align: i16,
    overhead_bytes: i32,
    link_layer: u32,
    min_packet_bytes: u32,
    mtu_bytes: u32,
    slots: u32,
}

/// A qdisc's `stab` as the kernel reported it, with its table.
pub fn with_size_table(stab: Attributes) -> Payload {
    let reported = Payload(stab.0.to_vec());
    let Some(spec) = stab.value::<SizeSpec>(TCA_STAB_BASE).filter(|spec| spec.slots > 0) else { return reported };
    let size = |slot: u32| {
        let mut bytes = (u64::from(slot + 1) << spec.cell_log).max(spec.min_packet_bytes.into());
        if spec.link_layer == LINK_LAYER_ATM {
            bytes = bytes.div_ceil(ATM_CELL_PAYLOAD_BYTES) * ATM_CELL_BYTES;
        }
        (bytes >> spec.size_log) as u16
    };
    let table: Vec<_> = (0..spec.slots).map(size).collect();
    reported.bytes(TCA_STAB_DATA, bytemuck::cast_slice(&table))
}

/// A filter's options as the kernel reported them, with rate tables for each `police` action.
pub fn with_rate_tables(filter_kind: &str, options: Attributes) -> Payload {
    // The attributes of its list of actions, and of the older form with a policer alone.
    let (actions, policer) = match filter_kind {
        "basic" => (3, Some(4)),
        "bpf" | "cgroup" => (1, Some(2)),
        "flow" => (9, Some(10)),
        "flower" => (3, None),
        "fw" => (4, Some(2)),
        "matchall" => (2, None),
        "route" => (6, Some(5)),
        "u32" => (7, Some(6)),
        _ => return Payload(options.0.to_vec()),
    };
    let options = options.amended(actions, complete_actions);
    match policer {
        Some(policer) => Attributes(&options.0).amended(policer, complete_policer),
        None => options,
    }
}

fn complete_actions(actions: Attributes) -> Payload {
    actions.each().fold(Payload::default(), |list, (order, action)| {
        if action.text(TCA_ACT_KIND).is_some_and(|kind| kind == "police") {
            list.nested(order, &action.amended(TCA_ACT_OPTIONS, complete_policer))
        } else {
            list.bytes(order, action.0)
        }
    })
}

/// The kernel checks that the tables are there and that their cells have a size. It computes with the rates alone.
fn complete_policer(policer: Attributes) -> Payload {
    let with_cell_sizes = |reported: Attributes| {
        let mut parameters = reported.0.to_vec();
        for offset in CELL_LOG_OFFSETS {
            if let Some(cell_log) = parameters.get_mut(offset) {
                *cell_log = 3;
            }
        }
        Payload(parameters)
    };
    policer
        .amended(TCA_POLICE_TBF, with_cell_sizes)
        .bytes(TCA_POLICE_RATE, &[0; RATE_TABLE_BYTES])
        .bytes(TCA_POLICE_PEAKRATE, &[0; RATE_TABLE_BYTES])
}
