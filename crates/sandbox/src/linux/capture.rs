//! Turns traffic for other addresses towards listeners on a network's own loopback.
//!
//! This is a convenience for clients that ignore the proxy variables. The boundary is that the
//! network has no other interface.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::netlink::{Batch, attribute, nested};

pub(super) const DNS_PORT: u16 = 53;
/// The index of `lo` in every network namespace.
const LOOPBACK: u32 = 1;
const TABLE: &str = "bulkhead\0";
const CHAIN: &str = "capture\0";
/// Every expression here works on the first register.
const REGISTER: [u8; 4] = 1u32.to_be_bytes();

/// As `ip route add local default dev lo src 127.0.0.1`.
pub(super) fn make_every_address_local() -> io::Result<()> {
    let family = libc::AF_INET as u8;
    let kind = libc::RTN_LOCAL;
    let table = libc::RT_TABLE_LOCAL;
    let origin = libc::RTPROT_BOOT;
    let scope = libc::RT_SCOPE_HOST;
    let mut batch = Batch::default();
    batch.create(
        libc::RTM_NEWROUTE,
        &[family, 0, 0, 0, table, origin, scope, kind, 0, 0, 0, 0],
        &[
            attribute(libc::RTA_OIF, LOOPBACK.to_ne_bytes()),
            attribute(libc::RTA_PREFSRC, Ipv4Addr::LOCALHOST.octets()),
        ],
    );
    batch.send(None)?;
    // With `AI_ADDRCONFIG`, the C library looks up only families that have a second address.
    add_address(libc::AF_INET, &Ipv4Addr::new(127, 0, 0, 2).octets())?;
    // Without this one `localhost` would lose `::1`. A kernel may have no IPv6.
    let _ = add_address(libc::AF_INET6, &Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2).octets());
    Ok(())
}

fn add_address(family: i32, octets: &[u8]) -> io::Result<()> {
    let fixed =
        [family as u8, 8 * octets.len() as u8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_HOST];
    let mut batch = Batch::default();
    let fixed = [fixed, LOOPBACK.to_ne_bytes()].concat();
    batch.create(libc::RTM_NEWADDR, &fixed, &[attribute(libc::IFA_LOCAL, octets)]);
    batch.send(None)
}

/// As these nftables rules, in a chain of `type nat hook output`:
///
/// ```text
/// udp dport 53 redirect to :53
/// ip daddr != 127.0.0.0/8 meta l4proto tcp redirect to :PORT
/// ```
///
/// The numbers of attributes are those of `linux/netfilter/nf_tables.h`.
pub(super) fn redirect_to(port: u16) -> io::Result<()> {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let [high, low] = subsystem.to_be_bytes();
    let mut batch = Batch::default();
    batch.mark(libc::NFNL_MSG_BATCH_BEGIN as u16, &[0, 0, high, low]);
    let mut create = |kind: i32, attributes: &[Vec<u8>]| {
        let in_table = [&[attribute(1, TABLE)], attributes].concat();
        batch.create(subsystem << 8 | kind as u16, &[libc::NFPROTO_IPV4 as u8, 0, 0, 0], &in_table);
    };
    create(libc::NFT_MSG_NEWTABLE, &[]);
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    create(libc::NFT_MSG_NEWCHAIN, &[attribute(3, CHAIN), hook, attribute(7, "nat\0")]);
    let to_dns =
        packet(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, libc::NFT_CMP_EQ, &DNS_PORT.to_be_bytes());
    let to_elsewhere = packet(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, libc::NFT_CMP_NEQ, &[127]);
    for rule in [
        [protocol(libc::IPPROTO_UDP), to_dns, redirect(DNS_PORT)],
        [protocol(libc::IPPROTO_TCP), to_elsewhere, redirect(port)],
    ] {
        create(libc::NFT_MSG_NEWRULE, &[attribute(2, CHAIN), nested(4, &rule)]);
    }
    batch.mark(libc::NFNL_MSG_BATCH_END as u16, &[0, 0, high, low]);
    batch.send(Some(rustix::net::netlink::NETFILTER))
}

fn protocol(protocol: i32) -> Vec<u8> {
    let load = expression("meta\0", &[number(2, libc::NFT_META_L4PROTO)]);
    [load, compare(libc::NFT_CMP_EQ, &[protocol as u8])].concat()
}

fn packet(header: i32, offset: i32, operator: i32, bytes: &[u8]) -> Vec<u8> {
    let place = [number(2, header), number(3, offset), number(4, bytes.len() as i32)];
    [expression("payload\0", &place), compare(operator, bytes)].concat()
}

fn compare(operator: i32, bytes: &[u8]) -> Vec<u8> {
    expression("cmp\0", &[number(2, operator), nested(3, &[attribute(1, bytes)])])
}

fn redirect(port: u16) -> Vec<u8> {
    let load = expression("immediate\0", &[nested(2, &[attribute(1, port.to_be_bytes())])]);
    [load, expression("redir\0", &[])].concat()
}

/// The first attribute of each of these expressions names its register.
fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let data = [&[attribute(1, REGISTER)], attributes].concat();
    nested(1, &[attribute(1, name), nested(2, &data)])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}
