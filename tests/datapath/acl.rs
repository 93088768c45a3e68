//! Blocked and allowed prefixes, against a plain search.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use proptest::prelude::*;
use sluis::{
    policy::{AclEntry, parse_prefix},
    sys::programs::ProgramKind,
};
use sluis_lab::frames::Ip;

use crate::twin::{Twin, seeded};

/// Few values, spread over the whole address, so that prefixes nest.
fn address(is_ipv6: bool, bits: u8) -> IpAddr {
    let spread =
        |width: u32| (0..4).fold(0u128, |value, bit| value | u128::from(bits >> bit & 1) << (bit * (width - 1) / 3));
    if is_ipv6 { Ipv6Addr::from(spread(128)).into() } else { Ipv4Addr::from(spread(32) as u32).into() }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn the_longest_prefix_that_has_not_ended_decides(
        entries in prop::collection::vec((any::<bool>(), 0..16u8, 0..=8u8, any::<bool>(), 1..8u64), 1..40),
    ) {
        let mut acl: Vec<AclEntry> = Vec::new();
        for (is_ipv6, bits, eighths, blocks, ends_ns) in entries {
            let prefix = parse_prefix(&format!("{}/{}", address(is_ipv6, bits), eighths * if is_ipv6 { 16 } else { 4 })).unwrap();
            acl.push(AclEntry { prefix, blocks, ends_ns });
        }
        let mut policy = Twin::policy(ProgramKind::Xdp, "", &[r#"action = "pass""#]);
        policy.acl = acl.clone().into();
        let mut twin = Twin::of_policy(ProgramKind::Xdp, &policy);
        for (now_ns, source) in (0..8).flat_map(|now_ns| (0..32).map(move |bits| (now_ns, address(bits >= 16, bits)))) {
            twin.now_ns = now_ns;
            let holding = acl.iter().filter(|entry| entry.prefix.contains(&source) && now_ns < entry.ends_ns);
            let expected = holding.max_by_key(|entry| entry.prefix.prefix_len()).map(|entry| entry.blocks);
            let frame = Ip::udp(&source.to_string(), &source.to_string(), 1, 2, 100).frame();
            prop_assert_eq!((twin.passes(&frame), twin.host.last_match().is_some()), (expected != Some(true), expected.is_none()));
        }
        twin.counters(0);
    }
}
