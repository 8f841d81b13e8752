//! The gateway between a scripted decider and servers on loopback. Every name is pinned, so no test
//! makes a DNS query.

mod credentials;
mod decisions;
mod estimates;
pub mod fixture;
mod forwarding;
mod http2;
mod limits;
mod upstreams;
mod usage;
mod websockets;
mod wire;
