//! A network for workloads: a loopback, on which the gateway listens from outside.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use bulkhead_proto::Channel;
use bulkhead_proto::v1::Started;
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{WaitOptions, waitpid};

use super::{Listeners, Ports, capture, sys};

/// Also gives the namespace.
pub(super) fn open(ports: &Ports<'_>) -> io::Result<(OwnedFd, Listeners)> {
    // A child makes it, because this process could not return to the host's network, from which the
    // gateway is started.
    let (near, far) = Channel::pair()?;
    let Some(child) = sys::fork_into(libc::CLONE_NEWNET)? else {
        if let Err(error) = furnish(ports, &far) {
            let _ = far.send(&Started { refused: Some(error.to_string()), ..Started::default() });
        }
        sys::exit_now(0)
    };
    drop(far);
    let answer = near.receive_with::<Started>();
    waitpid(Some(child), WaitOptions::empty())?;
    let (mut started, mut descriptors) = answer.map_err(io::Error::other)?;
    let capture = descriptors.split_off(descriptors.len().min(4));
    let [namespace, proxy, receiver, dns] = descriptors
        .try_into()
        .map_err(|_| io::Error::other(started.refused.unwrap_or_default()))?;
    let (proxy, receiver, shortfall) = (proxy.into(), receiver.into(), started.warnings.pop());
    Ok((namespace, Listeners { proxy, receiver, dns: Some(dns), capture, shortfall }))
}

fn furnish(ports: &Ports<'_>, link: &Channel) -> io::Result<()> {
    sys::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())?;
    capture::make_every_address_local()?;
    let listen = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let mut descriptors: Vec<OwnedFd> = vec![
        File::open("/proc/self/ns/net")?.into(),
        listen(ports.proxy)?.into(),
        listen(ports.receiver)?.into(),
        UdpSocket::bind((Ipv4Addr::LOCALHOST, capture::DNS_PORT))?.into(),
    ];
    let (every_port, mut started) = (listen(0)?, Started::default());
    let redirected = match ports.use_nftables {
        true => capture::redirect_to(every_port.local_addr()?.port()),
        false => Err(io::Error::other("it is switched off")),
    };
    match redirected {
        Ok(()) => descriptors.push(every_port.into()),
        Err(error) => {
            started.warnings.push(error.to_string());
            for port in ports.usual {
                descriptors.push(TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port))?.into());
            }
        }
    }
    let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    link.send_with(&started, &borrowed).map_err(io::Error::other)
}
