//! The box's DNS server. It gives each name a stand-in address and asks no other server, so no
//! query leaves the box.
//!
//! The real lookup comes after a permit for `net:connect`, when a client dials that address.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;

use bulkhead_canonical::canonical_host;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use crate::{BoxError, limits, lock};

/// Stand-in addresses lie in 198.18.0.0/15, which is set aside for benchmarks and never routed.
const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const ADDRESSES: u32 = (1 << 17) - 2;
const SECONDS_TO_LIVE: u32 = 60;
const QUERY_BYTES: usize = 1232;

pub struct StubResolver(Mutex<Table>);

struct Table {
    /// Keyed by the address's offset from `FIRST_ADDRESS`.
    names: HashMap<u32, String>,
    offsets: HashMap<String, u32>,
    next: u32,
}

impl StubResolver {
    pub fn new() -> Result<Self, BoxError> {
        // The start is random, since a client may still hold an address from the gateway that this
        // one replaces.
        let next =
            u32::from_str_radix(&bulkhead_checkpoint::text::random_hex::<4>()?, 16)? % ADDRESSES;
        Ok(Self(Mutex::new(Table { names: HashMap::new(), offsets: HashMap::new(), next })))
    }

    pub async fn serve(&self, socket: UdpSocket) {
        let mut query = [0; QUERY_BYTES];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut query).await else {
                tokio::time::sleep(limits::ACCEPT_BACKOFF).await;
                continue;
            };
            if let Some(answer) = query.get(..length).and_then(|query| self.answer(query)) {
                // A client asks again for an answer that is lost.
                let _ = socket.send_to(&answer, client).await;
            }
        }
    }

    pub fn name_of(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        lock(&self.0).names.get(&address.to_bits().wrapping_sub(FIRST_ADDRESS)).cloned()
    }

    /// Returns the reply, or `None` if the packet is not a query.
    pub fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query =
            Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let ([question], OPCODE::StandardQuery) = (query.questions.as_slice(), query.opcode())
        else {
            *reply.rcode_mut() = RCODE::NotImplemented;
            return reply.build_bytes_vec().ok();
        };
        reply.questions.push(question.clone());
        match host_in(question) {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(host) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                let address = RData::A(self.address_of(host).into());
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    SECONDS_TO_LIVE,
                    address,
                ));
            }
            Some(_) => {}
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&self, host: String) -> Ipv4Addr {
        if host.rsplit('.').next() == Some("localhost") {
            return Ipv4Addr::LOCALHOST;
        }
        let mut table = lock(&self.0);
        let offset = table.offsets.get(&host).copied().unwrap_or_else(|| table.add(host));
        Ipv4Addr::from_bits(FIRST_ADDRESS + offset)
    }
}

impl Table {
    /// Returns the new name's offset. If the table is full, the oldest name is evicted.
    fn add(&mut self, host: String) -> u32 {
        let offset = self.next;
        self.next = (offset + 1) % ADDRESSES;
        if let Some(oldest) = self.names.remove(&((offset + ADDRESSES - limits::NAMES) % ADDRESSES))
        {
            self.offsets.remove(&oldest);
        }
        self.names.insert(offset, host.clone());
        self.offsets.insert(host, offset);
        offset
    }
}

/// `None` for a name that cannot exist.
fn host_in(question: &Question<'_>) -> Option<String> {
    let host = canonical_host(&question.qname.to_string()).ok()?;
    let is_name = host.parse::<IpAddr>().is_err()
        && !matches!(host.rsplit('.').next(), Some("arpa" | "invalid"));
    is_name.then_some(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(name: &str, kind: TYPE) -> Vec<u8> {
        let mut query = Packet::new_query(7);
        let name = simple_dns::Name::new_unchecked(name);
        query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
        query.build_bytes_vec().unwrap()
    }

    fn ask(names: &StubResolver, name: &str, kind: TYPE) -> (RCODE, Option<IpAddr>) {
        let bytes = names.answer(&query(name, kind)).unwrap();
        let reply = Packet::parse(&bytes).unwrap();
        let address = reply.answers.first().map(|answer| match &answer.rdata {
            RData::A(record) => Ipv4Addr::from_bits(record.address).into(),
            other => panic!("{other:?}"),
        });
        (reply.rcode(), address)
    }

    #[test]
    fn a_name_gets_one_address_that_leads_back_to_it() {
        let names = StubResolver::new().unwrap();
        let address = ask(&names, "API.test", TYPE::A).1.unwrap();
        assert_eq!(ask(&names, "api.test", TYPE::A).1, Some(address));
        assert_ne!(ask(&names, "other.test", TYPE::A).1, Some(address));
        assert_eq!(names.name_of(address).unwrap(), "api.test");
        assert_eq!(names.name_of([192, 0, 2, 1].into()), None);
        assert_eq!(ask(&names, "app.localhost", TYPE::A).1, Some([127, 0, 0, 1].into()));
        for kind in [TYPE::AAAA, TYPE::TXT] {
            assert_eq!(ask(&names, "api.test", kind), (RCODE::NoError, None));
        }
        for name in ["a.invalid", "1.2.0.192.in-addr.arpa", "a b.test", "192.0.2.1"] {
            assert_eq!(ask(&names, name, TYPE::A), (RCODE::NameError, None), "{name}");
        }
    }

    #[test]
    fn the_table_keeps_only_the_newest_names_and_stays_in_its_range() {
        let names = StubResolver::new().unwrap();
        lock(&names.0).next = ADDRESSES - 5;
        let addresses: Vec<_> =
            (0..=limits::NAMES).map(|n| names.address_of(format!("{n}.test"))).collect();
        assert!(addresses.iter().all(|address| matches!(address.octets(), [198, 18 | 19, ..])));
        assert_eq!(names.name_of(addresses[0].into()), None);
        assert_eq!(names.name_of(addresses[1].into()).unwrap(), "1.test");
        assert_eq!(lock(&names.0).offsets.len(), limits::NAMES as usize);
    }
}
