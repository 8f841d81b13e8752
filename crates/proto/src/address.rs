//! Tells where an address leads, whatever form it has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Metadata services outside the link-local ranges: Alibaba's, Azure's and Oracle's.
const METADATA_V4: [Ipv4Addr; 3] = [
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
    Ipv4Addr::new(192, 0, 0, 192),
];

/// The kinds of address that no permit opens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    LinkLocal,
    Loopback,
    Metadata,
    Unspecified,
}

pub fn classify(address: IpAddr) -> Option<Class> {
    match address {
        IpAddr::V4(v4) if v4.is_loopback() => Some(Class::Loopback),
        IpAddr::V4(v4) if v4.is_link_local() => Some(Class::LinkLocal),
        IpAddr::V4(v4) if METADATA_V4.contains(&v4) => Some(Class::Metadata),
        IpAddr::V4(v4) => matches!(v4.octets(), [0, ..]).then_some(Class::Unspecified),
        IpAddr::V6(v6) if v6.is_loopback() => Some(Class::Loopback),
        IpAddr::V6(v6) if v6.is_unicast_link_local() => Some(Class::LinkLocal),
        IpAddr::V6(v6) if is_metadata_v6(v6) => Some(Class::Metadata),
        IpAddr::V6(v6) => classify(reached_v4(v6)?.into()),
    }
}

/// Whether no permit opens this host, as far as that shows without a lookup.
pub fn is_closed(host: &str) -> bool {
    host.rsplit('.').next() == Some("localhost") || host.parse().ok().and_then(classify).is_some()
}

/// Whether this is Amazon's, Google's or Oracle's metadata service.
fn is_metadata_v6(address: Ipv6Addr) -> bool {
    matches!(
        address.segments(),
        [0xfd00, 0xec2, ..]
            | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254]
            | [0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe]
    )
}

/// The IPv4 address that packets for an IPv6 address may end up at.
fn reached_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        // `::`, and NAT64 with a prefix that the local network has chosen.
        [0, 0, 0, 0, 0, 0, 0, 0] | [0x64, 0xff9b, 0 | 1, ..] => {
            let [.., a, b, c, d] = address.octets();
            Some(Ipv4Addr::new(a, b, c, d))
        }
        _ => embedded_v4(address),
    }
}

/// The IPv4 address that a standard IPv6 form stands for, so that packets for one end up at the other.
pub fn embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let (high, low) = match address.segments() {
        // `::` and `::1` only look like compatible addresses.
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => return None,
        // Compatible, mapped and translated.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low] | [0, 0, 0, 0, 0xffff, 0, high, low] => (high, low),
        // NAT64, with the well-known prefix.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] => (high, low),
        // 6to4.
        [0x2002, high, low, ..] => (high, low),
        // Teredo.
        [0x2001, 0, .., high, low] => (!high, !low),
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
}
