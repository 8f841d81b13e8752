//! The decider's links to the gateway, and its last resort when the gateway does not answer.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bulkhead_bus::proto::close_connections::Closing;
use bulkhead_bus::proto::connection_news::News;
use bulkhead_bus::proto::{
    CloseConnections, ConnectionNews, GatewayReplaced, ReplaceGateway, Telemetry,
};
use bulkhead_bus::service::ServiceError;
use bulkhead_bus::{DEADLINE, Link};

use crate::decider::Decider;
use crate::telemetry::{Export, Log};

/// How long the gateway has to close a connection, while the call that forbade it waits.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct Gateway {
    decider: Arc<Decider>,
    log: Arc<Log>,
    export: Option<Export>,
    launcher: Link,
    /// The link for orders, and the gateway's word that each is done.
    orders: Option<(Arc<Link>, Receiver<()>)>,
}

impl Gateway {
    /// Returns once its threads run.
    pub fn attend(
        decider: Arc<Decider>,
        log: Arc<Log>,
        export: Option<Export>,
        launcher: Link,
        links: [OwnedFd; 2],
    ) -> Result<(), ServiceError> {
        launcher.set_receive_timeout(Some(DEADLINE))?;
        let mut gateway =
            Self { decider: Arc::clone(&decider), log, export, launcher, orders: None };
        gateway.connect(links)?;
        spawn("closing", move || {
            decider.connections().serve(|closing| {
                gateway
                    .close(closing)
                    .map_err(|error| format!("a forbidden connection is still open: {error}"))
            });
        })
    }

    fn connect(&mut self, [connections, telemetry]: [OwnedFd; 2]) -> Result<(), ServiceError> {
        let [connections, telemetry] =
            [connections, telemetry].map(|link| Arc::new(Link::from(link)));
        connections.set_send_timeout(Some(PATIENCE))?;
        let (done, confirmations) = mpsc::sync_channel(1);
        let (decider, news) = (Arc::clone(&self.decider), Arc::clone(&connections));
        spawn("connections", move || {
            while let Ok(ConnectionNews { news }) = news.receive() {
                match news {
                    Some(News::Ended(number)) => decider.connections().release(number),
                    // There is one order at a time, so more than one answer is ignored.
                    Some(News::Closed(_)) => drop(done.try_send(())),
                    None => {}
                }
            }
        })?;
        self.orders = Some((connections, confirmations));
        if let Some(export) = &self.export {
            export.send_to(Arc::clone(&telemetry));
        }
        let log = Arc::clone(&self.log);
        spawn("relay", move || {
            while let Ok(Telemetry { line }) = telemetry.receive() {
                log.relay(line);
            }
        })
    }

    fn close(&mut self, closing: Vec<Closing>) -> Result<(), ServiceError> {
        let order = CloseConnections { closing };
        let obeys = |(link, done): &(Arc<Link>, Receiver<()>)| {
            link.send(&order).is_ok() && done.recv_timeout(PATIENCE).is_ok()
        };
        if self.orders.as_ref().is_some_and(obeys) {
            return Ok(());
        }
        tracing::error!("the gateway did not close a connection in time, and is being replaced");
        self.decider.forget_gateway();
        self.launcher.send(&ReplaceGateway {})?;
        let (GatewayReplaced {}, links) = self.launcher.receive_with()?;
        self.connect(links.try_into().map_err(|_| "the launcher sent no new links")?)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), ServiceError> {
    Ok(std::thread::Builder::new().name(name.into()).spawn(work).map(drop)?)
}
