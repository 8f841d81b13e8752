//! Relays published ports of the host to servers in the box.
//!
//! This runs as a process of its own, inside the box's network, with no secret and no bus.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bulkhead_checkpoint::proto::PublishSetup;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::{BoxError, Descriptors, limits};

pub fn start(setup: &PublishSetup, mut descriptors: Descriptors) -> Result<(), BoxError> {
    let slots = Arc::new(Semaphore::new(limits::PUBLISHED_CONNECTIONS));
    for port in &setup.ports {
        tokio::spawn(serve(descriptors.listener()?, (*port).try_into()?, Arc::clone(&slots)));
    }
    Ok(())
}

async fn serve(listener: TcpListener, port: u16, slots: Arc<Semaphore>) {
    loop {
        let (outside, _) = crate::accept(&listener).await;
        let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else { continue };
        tokio::spawn(async move {
            if let Err(error) = relay(outside, port).await {
                tracing::debug!(port, %error, "a connection to a published port ended");
            }
            drop(slot);
        });
    }
}

async fn relay(mut outside: TcpStream, port: u16) -> std::io::Result<()> {
    // A server that listens on `localhost` may have either address.
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let mut inside = TcpStream::connect(&addresses[..]).await?;
    inside.set_nodelay(true)?;
    copy_bidirectional(&mut outside, &mut inside).await.map(drop)
}
