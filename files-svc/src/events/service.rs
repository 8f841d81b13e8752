//! The events service. It sees only the view, where the files service lets it read and change nothing.

use std::os::fd::OwnedFd;
use std::path::Path;

use bulkhead_checkpoint::proto::{Started, Stop};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps,
};
use rustix::net::{SendFlags, send};

use super::{Call, receive};

pub(crate) fn serve(launch: Launch, view: &Path) -> Result<(), ServiceError> {
    let Ok([socket]) = <[OwnedFd; 1]>::try_from(launch.descriptors) else {
        return Err("the events service needs a socket".into());
    };
    let view = view.to_path_buf();
    std::thread::Builder::new().name("calls".into()).spawn(move || {
        while let Some((serial, call)) = receive::<(u128, Call)>(&socket) {
            let answer = (serial, make(&view, &call).is_ok());
            if let Ok(answer) = postcard::to_slice(&answer, &mut [0; 32]) {
                // The files service goes on without an answer that it has no room for.
                let _ = send(&socket, answer, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
        service::fail("the socket to the files service is broken")
    })?;
    launch.control.send(&Started::default())?;
    let _ = launch.control.receive::<Stop>();
    Ok(())
}

fn make(view: &Path, call: &Call) -> rustix::io::Result<()> {
    // Until the kernel has asked for the top folder's owner, it refuses every change in it.
    fs::statat(CWD, view, AtFlags::empty())?;
    let open = |path: &Path, access: OFlags| {
        fs::open(view.join(path), access | OFlags::NOFOLLOW | OFlags::NONBLOCK, Mode::empty())
    };
    match call {
        Call::Create { path, is_folder: true } => fs::mkdirat(CWD, view.join(&**path), Mode::RWXU),
        Call::Create { path, is_folder: false } | Call::Expire(path) => {
            fs::mknodat(CWD, view.join(&**path), FileType::RegularFile, Mode::RUSR, 0)
        }
        Call::Remove { path, is_folder } => {
            let flags = if *is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            fs::unlinkat(CWD, view.join(&**path), flags)
        }
        // The kernel would take a file that is replaced for deleted, though it may be the one that has arrived.
        Call::Move { from, to } => fs::renameat_with(
            CWD,
            view.join(&**from),
            CWD,
            view.join(&**to),
            RenameFlags::NOREPLACE,
        ),
        // The answer to this call has no size, so it cannot overtake a newer one that a writer in the box relies on.
        Call::Write(path) => {
            fs::fallocate(open(path, OFlags::WRONLY)?, FallocateFlags::KEEP_SIZE, 0, 1)
        }
        Call::Touch(path) => {
            let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
            let last_modification = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            fs::futimens(
                open(path, OFlags::RDONLY)?,
                &Timestamps { last_access, last_modification },
            )
        }
        Call::ChangeAttributes(path) => fs::lremovexattr(view.join(&**path), "user.any"),
    }
}
