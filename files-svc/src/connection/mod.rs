//! Starts a session on a FUSE connection that an earlier process may have been serving.
//!
//! The kernel sends INIT once, but the FUSE library expects it in every process. So INIT is saved and replayed to the
//! library through a socket, and the device is then put in that socket's place.
//!
//! The device is saved too. Requests that a dead process had read then wait in it, and are resent. Otherwise they would
//! be lost, and a lost close would leave its file locked for ever.

mod redirect;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use fuser::{Config, Filesystem, RequestId, Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{read, write};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// The least that the kernel accepts as a buffer for INIT.
const MESSAGE_BYTES: usize = 8192;
/// INIT is queued by the mount. If it is not there, it was lost with an earlier process.
const INIT_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const FUSE_NOTIFY_RESEND: u32 = 7;
const FUSE_UNIQUE_RESEND: u64 = 1 << 63;

/// What one process leaves for the next.
pub(crate) trait ConnectionStore {
    fn init_request(&self) -> Option<Vec<u8>>;
    fn save_init_request(&self, request: &[u8]) -> io::Result<()>;
    fn device(&self) -> io::Result<Option<OwnedFd>>;
    fn save_device(&self, device: OwnedFd);
}

pub(crate) fn open<Server: Filesystem>(
    server: Server,
    device: OwnedFd,
    config: Config,
    store: &impl ConnectionStore,
) -> io::Result<Session<Server>> {
    let take_over = || -> io::Result<()> {
        resend(&device);
        store.save_device(device.try_clone()?);
        Ok(())
    };
    let session = match store.init_request() {
        Some(init_request) => {
            let (session, answer) = replay_init(server, config, &init_request)?;
            // The kernel refuses this unless the last process died before it could answer.
            let _ = store.device()?.map(|earlier| write(earlier, &answer));
            take_over()?;
            session
        }
        None => {
            take_over()?;
            if poll(&mut [PollFd::new(&device, PollFlags::IN)], Some(&INIT_TIMEOUT))? == 0 {
                return Err(io::Error::other("the kernel's first FUSE request was lost"));
            }
            let init_request = receive(&device)?;
            store.save_init_request(&init_request)?;
            let (session, answer) = replay_init(server, config, &init_request)?;
            write(&device, &answer)?;
            session
        }
    };
    redirect::redirect(session.as_fd(), device.as_fd())?;
    Ok(session)
}

/// Whether an earlier process had taken this request, and so may have carried it out.
pub(crate) fn is_repeated(request: RequestId) -> bool {
    request.0 & FUSE_UNIQUE_RESEND != 0
}

pub(crate) fn packet_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Returns the session, still on a socket, and its answer for the kernel.
fn replay_init<Server: Filesystem>(
    server: Server,
    config: Config,
    init_request: &[u8],
) -> io::Result<(Session<Server>, Vec<u8>)> {
    let (kernel, library) = packet_pair()?;
    write(&kernel, init_request)?;
    let session = Session::from_fd(server, library, SessionACL::All, config)?;
    Ok((session, receive(&kernel)?))
}

/// Linux before 6.9 refuses this. The requests then fail when the device that has them is let go.
fn resend(device: &OwnedFd) {
    let notification = [16, FUSE_NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes);
    if let Err(error) = write(device, notification.as_flattened()) {
        tracing::debug!(%error, "the kernel repeats no requests");
    }
}

fn receive(source: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut message = vec![0; MESSAGE_BYTES];
    let length = read(source, &mut message)?;
    message.truncate(length);
    Ok(message)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    struct Empty;

    impl Filesystem for Empty {}

    #[derive(Default)]
    struct TestStore(RefCell<Option<Vec<u8>>>, RefCell<Option<OwnedFd>>);

    impl ConnectionStore for TestStore {
        fn init_request(&self) -> Option<Vec<u8>> {
            self.0.borrow().clone()
        }

        fn save_init_request(&self, request: &[u8]) -> io::Result<()> {
            self.0.replace(Some(request.into()));
            Ok(())
        }

        fn device(&self) -> io::Result<Option<OwnedFd>> {
            self.1.borrow().as_ref().map(OwnedFd::try_clone).transpose()
        }

        fn save_device(&self, device: OwnedFd) {
            self.1.replace(Some(device));
        }
    }

    #[test]
    fn a_later_process_replays_init_and_answers_it_on_the_device_that_read_it() {
        let store = TestStore::default();
        let resend = [16, 7, 0, 0].map(u32::to_ne_bytes).concat();
        let mut init = [104, 26, 2, 0, 0, 0, 0, 0, 0, 0, 7, 40].map(u32::to_ne_bytes).concat();
        init.resize(104, 0);
        let (first, device) = packet_pair().unwrap();
        write(&first, &init).unwrap();
        open(Empty, device, Config::default(), &store).unwrap();
        assert_eq!(receive(&first).unwrap(), resend);
        let answer = receive(&first).unwrap();

        let (second, device) = packet_pair().unwrap();
        let session = open(Empty, device, Config::default(), &store).unwrap();
        assert_eq!(receive(&first).unwrap(), answer);
        assert_eq!(receive(&second).unwrap(), resend);
        write(&session, b"reply").unwrap();
        assert_eq!(receive(&second).unwrap(), b"reply");
    }
}
