//! The addresses that no permit opens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bulkhead_checkpoint::address::embedded_v4;
use bulkhead_checkpoint::proto::Floor;

/// Metadata services outside the link-local ranges: Alibaba's, Azure's and Oracle's.
const METADATA_V4: [Ipv4Addr; 3] = [
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
    Ipv4Addr::new(192, 0, 0, 192),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Class {
    LinkLocal,
    Loopback,
    Metadata,
    Unspecified,
}

/// The hard deny on dialling `address`, if there is one. `pinned` says that `[network] hosts` gave
/// it.
pub fn hard_deny_for(address: IpAddr, pinned: bool) -> Option<Floor> {
    let kind = match classify(address)? {
        Class::Loopback if pinned => return None,
        Class::Loopback => "the host's loopback, which only a name in `[network] hosts` can reach",
        Class::LinkLocal => "a link-local address, which no policy may reach",
        Class::Metadata => "a cloud metadata address, which no policy may reach",
        Class::Unspecified => "an unspecified address, which no policy may reach",
    };
    let reason = format!("resolves to {address}, {kind}");
    Some(Floor { gate: "address".into(), reason, before_policy: false })
}

fn classify(address: IpAddr) -> Option<Class> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_is_classified_in_every_form() {
        for (class, addresses) in [
            (Some(Class::Loopback), "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 2002:7f00:1::"),
            (Some(Class::LinkLocal), "169.254.169.254 169.254.0.1 fe80::1 febf::1 ::169.254.1.1"),
            (Some(Class::LinkLocal), "64:ff9b::a9fe:a9fe 64:ff9b:1::a9fe:1 ::ffff:0:a9fe:1"),
            (Some(Class::LinkLocal), "2001:0:1:2:3:4:5601:5601"),
            (Some(Class::Metadata), "100.100.100.200 168.63.129.16 ::ffff:192.0.0.192"),
            (Some(Class::Metadata), "fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe"),
            (Some(Class::Unspecified), "0.0.0.0 0.1.2.3 :: ::ffff:0.0.0.0"),
            (None, "192.0.2.1 10.0.0.1 169.253.255.255 169.255.0.0 128.0.0.1 100.100.100.201"),
            (None, "2001:db8::7f00:1 fd00::1 64:ff9b::192.0.2.1 ::ffff:192.0.2.1"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(classify(address.parse().unwrap()), class, "{address}");
            }
        }
    }

    #[test]
    fn a_hosts_entry_opens_loopback_and_nothing_else() {
        let hard_deny = |address: &str, pinned| hard_deny_for(address.parse().unwrap(), pinned);
        assert!(hard_deny("127.0.0.1", false).unwrap().reason.contains("`[network] hosts`"));
        assert!(hard_deny("127.0.0.1", true).is_none());
        for address in ["169.254.169.254", "fd00:ec2::254", "0.0.0.0"] {
            assert!(hard_deny(address, true).is_some(), "{address}");
        }
    }
}
