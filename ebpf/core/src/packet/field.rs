//! The header fields that a rule can match.

use super::{Depth, Packet, Value128};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Src,
    Dst,
    Protocol,
    SrcPort,
    DstPort,
    Dscp,
    Vlan,
    InnerVlan,
    Mark,
    Syn,
    /// Either port.
    Port,
}

impl Field {
    pub const ALL: [Self; 11] = {
        use Field::*;
        [Src, Dst, Protocol, SrcPort, DstPort, Dscp, Vlan, InnerVlan, Mark, Syn, Port]
    };

    /// How far a packet must be readable for this field to be known.
    #[inline(always)]
    pub fn depth(self) -> Depth {
        match self {
            Self::Vlan | Self::InnerVlan | Self::Mark => Depth::Link,
            Self::Src | Self::Dst | Self::Dscp => Depth::Addresses,
            Self::Protocol => Depth::Protocol,
            Self::SrcPort | Self::DstPort | Self::Port => Depth::Ports,
            Self::Syn => Depth::Complete,
        }
    }

    /// For [`Field::Port`] this is the destination port; the source port is looked up besides.
    #[inline(always)]
    pub fn value(self, packet: &Packet) -> Value128 {
        match self {
            Self::Src => packet.src,
            Self::Dst => packet.dst,
            Self::Protocol => Value128::narrow(packet.protocol.into()),
            Self::SrcPort => Value128::narrow(packet.src_port),
            Self::DstPort | Self::Port => Value128::narrow(packet.dst_port),
            Self::Dscp => Value128::narrow(packet.dscp().into()),
            Self::Vlan => Value128::narrow(packet.vlan),
            Self::InnerVlan => Value128::narrow(packet.inner_vlan),
            Self::Mark => Value128::narrow(packet.mark),
            Self::Syn => Value128::narrow(packet.opens_connection.into()),
        }
    }
}
