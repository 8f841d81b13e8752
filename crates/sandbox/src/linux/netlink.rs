//! Builds netlink requests, and waits for the kernel to accept them.

use std::io;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, sendto,
    socket_with,
};

const HEADER_BYTES: usize = 16;
const CREATE: i32 = libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_APPEND;

/// Messages that are sent together.
#[derive(Default)]
pub(super) struct Batch {
    bytes: Vec<u8>,
    answers: usize,
}

pub(super) fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let length = 4 + value.as_ref().len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub(super) fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes.concat())
}

impl Batch {
    /// `fixed` is the header of this kind of message.
    pub fn create(&mut self, kind: u16, fixed: &[u8], attributes: &[Vec<u8>]) {
        self.add(kind, CREATE, &[fixed, &attributes.concat()].concat());
        self.answers += 1;
    }

    /// Adds a message that the kernel answers only if it fails.
    pub fn mark(&mut self, kind: u16, fixed: &[u8]) {
        self.add(kind, libc::NLM_F_REQUEST, fixed);
    }

    pub fn send(self, protocol: Option<Protocol>) -> io::Result<()> {
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        sendto(&socket, &self.bytes, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        for _ in 0..self.answers {
            // The kernel has answered by the time that the send returns.
            let mut answer = [0; HEADER_BYTES + 4];
            recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
            let [.., a, b, c, d] = answer;
            match i32::from_ne_bytes([a, b, c, d]) {
                0 => {}
                error => return Err(io::Error::from_raw_os_error(error.saturating_neg())),
            }
        }
        Ok(())
    }

    fn add(&mut self, kind: u16, flags: i32, body: &[u8]) {
        self.bytes.extend(((HEADER_BYTES + body.len()) as u32).to_ne_bytes());
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend((flags as u16).to_ne_bytes());
        // The sequence number and the sender, which nothing here needs.
        self.bytes.extend([0; 8]);
        self.bytes.extend(body);
    }
}
