//! The socket on which a standalone service answers `bulkhead status`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bulkhead_proto::text;
use bulkhead_sandbox::Service;

use super::STATUS_FOLDER;

/// Also removes the sockets of services that have ended, which were too confined to do so.
pub(super) fn listen(service: Service) -> io::Result<UnixListener> {
    fs::create_dir_all(STATUS_FOLDER)?;
    // Without the lock, a socket that is bound and not yet listening would pass for a dead one.
    let folder = File::open(STATUS_FOLDER)?;
    folder.lock()?;
    for entry in fs::read_dir(STATUS_FOLDER)? {
        let path = entry?.path();
        if UnixStream::connect(&path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
    }
    let socket = format!("{}-{}", service.name(), text::random_hex::<8>()?);
    let listener = UnixListener::bind(Path::new(STATUS_FOLDER).join(socket))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
