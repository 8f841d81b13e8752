//! The addresses that no permit opens.

use std::net::IpAddr;

use bulkhead_checkpoint::address::{Class, classify};
use bulkhead_checkpoint::proto::Floor;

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
