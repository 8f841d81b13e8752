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

/// Creates a network namespace, and returns it with the listeners in it.
pub(super) fn open(ports: &Ports<'_>) -> io::Result<(OwnedFd, Listeners)> {
    // A child makes it, because this process could not return to the host's network, from which the
    // gateway is started.
    let (near, far) = Channel::pair()?;
    let Some(child) = sys::fork_into(libc::CLONE_NEWNET)? else {
        if let Err(error) = create_sockets(ports, &far) {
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
    let proxy = proxy.into();
    let receiver = receiver.into();
    let shortfall = started.warnings.pop();
    Ok((namespace, Listeners { proxy, receiver, dns: Some(dns), capture, shortfall }))
}

fn create_sockets(ports: &Ports<'_>, channel: &Channel) -> io::Result<()> {
    sys::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())?;
    capture::make_every_address_local()?;
    let listen = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let mut descriptors: Vec<OwnedFd> = vec![
        File::open("/proc/self/ns/net")?.into(),
        listen(ports.proxy)?.into(),
        listen(ports.receiver)?.into(),
        UdpSocket::bind((Ipv4Addr::LOCALHOST, capture::DNS_PORT))?.into(),
    ];
    let every_port = listen(0)?;
    let mut started = Started::default();
    let redirected = if ports.use_nftables {
        capture::redirect_to(every_port.local_addr()?.port())
    } else {
        Err(io::Error::other("it is switched off"))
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
    channel.send_with(&started, &borrowed).map_err(io::Error::other)
}
