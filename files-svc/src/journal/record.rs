//! The journal's records and their encoding. Only the program that wrote them reads them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::disk::Identity;
use crate::lock_table::{Lock, LockKind, Range};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Record<'a> {
    /// Forget every earlier record.
    Reset,
    /// The kernel's INIT request.
    InitRequest(&'a [u8]),
    /// The next entry in the list of filesystems.
    Device(u64),
    Counters {
        spare_ids: u64,
        last_handle: u64,
    },
    Node {
        id: u64,
        identity: Identity,
        lookups: u64,
        path: &'a Path,
    },
    /// At 0 the node is gone.
    Lookups {
        id: u64,
        lookups: u64,
    },
    Named {
        id: u64,
        path: &'a Path,
    },
    Unnamed {
        id: u64,
    },
    LookupDenied {
        id: u64,
        denial: &'a str,
    },
    LookupPermitted {
        id: u64,
    },
    HadOtherNames {
        id: u64,
    },
    /// A rename is about to be made on disk.
    Renaming {
        from: &'a Path,
        to: &'a Path,
        exchange: bool,
        source: Identity,
    },
    RenameEnded,
    Opened {
        handle: u64,
        opening: Opening,
        writer: Option<&'a str>,
    },
    Closed {
        handle: u64,
    },
    /// The stored descriptor that holds a file's `fcntl` locks.
    Carrier {
        file: Identity,
        number: u64,
    },
    /// A request to take or to release a lock was granted.
    Locked {
        file: Identity,
        lock: Lock,
    },
}

/// What it takes to open a handle's file again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Opening {
    pub node: u64,
    /// The access mode that was permitted.
    pub access: u32,
    /// The file's time of birth, which tells it from a later file with its inode number. Without it, the file is never
    /// reopened by path.
    pub birth: Option<u64>,
}

struct Writer<'a>(&'a mut Vec<u8>);

struct Reader<'a, 'b>(&'b mut &'a [u8]);

impl<'a> Record<'a> {
    pub(super) fn encode(self, bytes: &mut Vec<u8>) {
        let out = &mut Writer(bytes);
        match self {
            Self::Reset => out.byte(0),
            Self::InitRequest(request) => out.byte(1).bytes(request),
            Self::Device(device) => out.byte(2).word(device),
            Self::Counters { spare_ids, last_handle } => {
                out.byte(3).word(spare_ids).word(last_handle)
            }
            Self::Node { id, identity, lookups, path } => {
                out.byte(4).word(id).identity(identity).word(lookups).path(path)
            }
            Self::Lookups { id, lookups } => out.byte(5).word(id).word(lookups),
            Self::Named { id, path } => out.byte(6).word(id).path(path),
            Self::Unnamed { id } => out.byte(7).word(id),
            Self::LookupDenied { id, denial } => out.byte(8).word(id).bytes(denial.as_bytes()),
            Self::LookupPermitted { id } => out.byte(9).word(id),
            Self::HadOtherNames { id } => out.byte(10).word(id),
            Self::Renaming { from, to, exchange, source } => {
                out.byte(11).path(from).path(to).byte(exchange.into()).identity(source)
            }
            Self::RenameEnded => out.byte(12),
            Self::Opened { handle, opening: Opening { node, access, birth }, writer } => {
                out.byte(13).word(handle).word(node).half(access).word(birth.unwrap_or(0));
                out.bytes(writer.unwrap_or_default().as_bytes())
            }
            Self::Closed { handle } => out.byte(14).word(handle),
            Self::Carrier { file, number } => out.byte(15).identity(file).word(number),
            Self::Locked { file, lock: Lock { owner, handle, pid, range, kind } } => {
                out.byte(16).identity(file).word(owner).word(handle).half(pid);
                out.word(range.start).word(range.end).byte(kind.as_raw() as u8)
            }
        };
    }

    /// Takes one record off the front of `bytes`.
    pub(super) fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut next = Reader(bytes);
        Some(match next.byte()? {
            0 => Self::Reset,
            1 => Self::InitRequest(next.bytes()?),
            2 => Self::Device(next.word()?),
            3 => Self::Counters { spare_ids: next.word()?, last_handle: next.word()? },
            4 => Self::Node {
                id: next.word()?,
                identity: next.identity()?,
                lookups: next.word()?,
                path: next.path()?,
            },
            5 => Self::Lookups { id: next.word()?, lookups: next.word()? },
            6 => Self::Named { id: next.word()?, path: next.path()? },
            7 => Self::Unnamed { id: next.word()? },
            8 => Self::LookupDenied { id: next.word()?, denial: next.text()? },
            9 => Self::LookupPermitted { id: next.word()? },
            10 => Self::HadOtherNames { id: next.word()? },
            11 => Self::Renaming {
                from: next.path()?,
                to: next.path()?,
                exchange: next.byte()? != 0,
                source: next.identity()?,
            },
            12 => Self::RenameEnded,
            13 => Self::Opened {
                handle: next.word()?,
                opening: Opening {
                    node: next.word()?,
                    access: next.half()?,
                    birth: Some(next.word()?).filter(|birth| *birth != 0),
                },
                writer: Some(next.text()?).filter(|caller| !caller.is_empty()),
            },
            14 => Self::Closed { handle: next.word()? },
            15 => Self::Carrier { file: next.identity()?, number: next.word()? },
            16 => Self::Locked {
                file: next.identity()?,
                lock: Lock {
                    owner: next.word()?,
                    handle: next.word()?,
                    pid: next.half()?,
                    range: Range { start: next.word()?, end: next.word()? },
                    kind: LockKind::from_raw(next.byte()?.into()),
                },
            },
            _ => return None,
        })
    }
}

impl Writer<'_> {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn byte(&mut self, value: u8) -> &mut Self {
        self.raw(&[value])
    }

    fn half(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    fn word(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.word(bytes.len() as u64).raw(bytes)
    }

    fn path(&mut self, path: &Path) -> &mut Self {
        self.bytes(path.as_os_str().as_bytes())
    }

    fn identity(&mut self, identity: Identity) -> &mut Self {
        self.word(identity.device).word(identity.inode).half(identity.format)
    }
}

impl<'a> Reader<'a, '_> {
    fn raw<const LENGTH: usize>(&mut self) -> Option<[u8; LENGTH]> {
        let (first, rest) = self.0.split_first_chunk()?;
        *self.0 = rest;
        Some(*first)
    }

    fn byte(&mut self) -> Option<u8> {
        self.raw().map(u8::from_le_bytes)
    }

    fn half(&mut self) -> Option<u32> {
        self.raw().map(u32::from_le_bytes)
    }

    fn word(&mut self) -> Option<u64> {
        self.raw().map(u64::from_le_bytes)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.word()?.try_into().ok()?;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.bytes()?).ok()
    }

    fn path(&mut self) -> Option<&'a Path> {
        Some(Path::new(OsStr::from_bytes(self.bytes()?)))
    }

    fn identity(&mut self) -> Option<Identity> {
        Some(Identity { device: self.word()?, inode: self.word()?, format: self.half()? })
    }
}
