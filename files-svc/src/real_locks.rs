//! `fcntl` locks on a real file. They belong to the open file and not to this process, so they last for as long as
//! anyone holds a descriptor of it.

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::io::{Errno, Result};

use crate::lock_table::{LockKind, Range};

/// Does not wait. A lock in the way gives EAGAIN.
pub(crate) fn set(file: &File, kind: LockKind, range: Range) -> Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&describe(kind, range))).map(drop).map_err(convert)
}

/// A lock that someone else holds, and that stands in the way of this one.
pub(crate) fn blocker(
    file: &File,
    kind: LockKind,
    range: Range,
) -> Result<Option<(LockKind, Range)>> {
    let mut found = describe(kind, range);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).map_err(convert)?;
    let start = found.l_start.unsigned_abs();
    let end = match found.l_len.unsigned_abs() {
        0 => Range::WHOLE.end,
        length => start + length - 1,
    };
    let kind = LockKind::from_raw(found.l_type.into());
    Ok((kind != LockKind::Unlock).then_some((kind, Range { start, end })))
}

fn describe(kind: LockKind, Range { start, end }: Range) -> libc::flock {
    let length = if end >= Range::WHOLE.end { 0 } else { end.saturating_sub(start) + 1 };
    libc::flock {
        l_type: kind.as_raw() as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

fn convert(errno: nix::errno::Errno) -> Errno {
    match Errno::from_raw_os_error(errno as i32) {
        // Some network filesystems say it this way.
        Errno::ACCESS => Errno::AGAIN,
        other => other,
    }
}
