//! Starts the FUSE session that serves the view, and its threads.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bulkhead_checkpoint::proto::FilesSetup;
use bulkhead_checkpoint::service::{self, ServiceError};
use bulkhead_checkpoint::{Channel, Client, Notices};
use fuser::Config;

use crate::ahead::Ahead;
use crate::events::EventsClient;
use crate::reader_pool::ReaderPool;
use crate::substitutes::Substitutes;
use crate::{connection, fd_store, fuse, view};

/// There are enough threads that a slow disk or a held denial does not stop every other caller.
const THREADS: usize = 6;

pub(crate) fn start(
    setup: FilesSetup,
    bus: Client,
    ahead: Ahead,
    notices: Arc<Notices>,
    mut descriptors: Vec<OwnedFd>,
    control: Arc<Channel>,
) -> Result<Arc<view::View>, ServiceError> {
    // This socket follows the device, unless the service runs alone or as a replacement.
    let has_events = descriptors.len() > 4 + usize::from(setup.substitutes.is_some());
    let events = has_events.then(|| EventsClient::new(descriptors.remove(1))).transpose()?;
    let substitutes = setup.substitutes.clone().map(|setup| {
        let reviewer = (descriptors.len() > 1).then(|| descriptors.remove(1));
        let reviewer = reviewer.ok_or("the files checkpoint needs a reviewer")?;
        Ok::<_, ServiceError>(Substitutes::open(setup, reviewer.into())?)
    });
    let substitutes = substitutes.transpose()?;
    let Ok([device, memory, sender, receiver]) = <[OwnedFd; 4]>::try_from(descriptors) else {
        return Err(
            "the files checkpoint needs the device, its memory and a pair of sockets".into()
        );
    };
    let view = Arc::new(view::View::new(
        setup,
        bus,
        ahead,
        memory.into(),
        fd_store::FdStore::new(sender, receiver),
        substitutes,
    )?);
    let readers = ReaderPool::new(device.try_clone()?, THREADS);
    let server = fuse::Server::new(Arc::clone(&view), notices, readers)?;
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    let session = connection::open(server, device, config, &*view)?;
    events.map(|client| view.keep_replaying(client)).transpose()?;
    view.follow_outside_edits(session.notifier())?;
    view.keep_checking()?;
    view.keep_saving()?;
    view.keep_reviewing()?;
    view.resume_ahead();
    let probed = Arc::clone(&view);
    service::set_probe(move || probed.probe());
    std::thread::Builder::new().name("session".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!(%error, "the view is no longer served");
        }
        control.close();
    })?;
    Ok(view)
}
