//! The `fcntl` locks that the box's processes hold on one file, with the kernel's rules for them. Touches no file.

use serde::{Deserialize, Serialize};

/// The most locks on one file. A further one is refused with ENOLCK.
pub(crate) const MAX_LOCKS: usize = 16_384;

/// Both ends are included.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Range {
    pub start: u64,
    pub end: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum LockKind {
    Unlock,
    Shared,
    Exclusive,
}

/// A lock that is held, or a request to take or to release one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lock {
    /// The kernel's name for a process or, for an OFD lock, for an open file. It does not say which.
    pub owner: u64,
    /// The open file that it was taken through.
    pub handle: u64,
    pub pid: u32,
    pub range: Range,
    pub kind: LockKind,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct LockTable {
    /// The number of the descriptor that holds all of these on the real file.
    pub carrier: u64,
    /// No two of one owner overlap.
    held: Vec<Lock>,
}

impl Range {
    /// Up to the largest offset, which stands for the end of the file wherever that comes to be.
    pub const WHOLE: Self = Self { start: 0, end: i64::MAX as u64 };

    fn overlaps(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    fn touches(self, other: Self) -> bool {
        self.start <= other.end.saturating_add(1) && other.start <= self.end.saturating_add(1)
    }
}

impl LockKind {
    pub fn from_raw(kind: i32) -> Self {
        match kind {
            libc::F_RDLCK => Self::Shared,
            libc::F_WRLCK => Self::Exclusive,
            _ => Self::Unlock,
        }
    }

    pub fn as_raw(self) -> i32 {
        match self {
            Self::Shared => libc::F_RDLCK,
            Self::Exclusive => libc::F_WRLCK,
            Self::Unlock => libc::F_UNLCK,
        }
    }
}

impl LockTable {
    pub fn held(&self) -> &[Lock] {
        &self.held
    }

    /// A lock of another owner that stands in the way.
    pub fn blocker(&self, wanted: &Lock) -> Option<Lock> {
        let conflicts = |held: &&Lock| {
            held.owner != wanted.owner
                && held.range.overlaps(wanted.range)
                && [held.kind, wanted.kind].contains(&LockKind::Exclusive)
        };
        if wanted.kind == LockKind::Unlock {
            return None;
        }
        self.held.iter().find(conflicts).copied()
    }

    /// Whether this request gives up the owner's right to write somewhere.
    pub fn ends_a_write(&self, request: &Lock) -> bool {
        let is_ended = |held: &Lock| {
            held.owner == request.owner
                && held.kind == LockKind::Exclusive
                && held.range.overlaps(request.range)
        };
        request.kind != LockKind::Exclusive && self.held.iter().any(is_ended)
    }

    pub fn has_a_writer(&self) -> bool {
        self.held.iter().any(|held| held.kind == LockKind::Exclusive)
    }

    /// Replaces whatever the owner holds in the range. Nothing may block it.
    pub fn apply(&mut self, mut lock: Lock) {
        let Lock { owner, range, .. } = lock;
        let is_affected = |held: &mut Lock| held.owner == owner && held.range.touches(range);
        let affected: Vec<_> = self.held.extract_if(.., is_affected).collect();
        for held in affected {
            let Range { start, end } = held.range;
            // Locks that were taken through different handles stay apart, since each ends with its own.
            if held.kind == lock.kind && held.handle == lock.handle {
                lock.range.start = lock.range.start.min(start);
                lock.range.end = lock.range.end.max(end);
                continue;
            }
            if start < range.start {
                self.held.push(Lock { range: Range { start, end: range.start - 1 }, ..held });
            }
            if end > range.end {
                self.held.push(Lock { range: Range { start: range.end + 1, end }, ..held });
            }
        }
        if lock.kind != LockKind::Unlock {
            self.held.push(lock);
        }
    }

    /// The parts of a range that nobody holds.
    pub fn gaps(&self, range: Range) -> Vec<Range> {
        let mut taken: Vec<_> =
            self.held.iter().map(|held| held.range).filter(|held| held.overlaps(range)).collect();
        taken.sort_by_key(|held| held.start);
        let mut gaps = Vec::new();
        let mut start = range.start;
        for held in taken {
            if held.start > start {
                gaps.push(Range { start, end: held.start - 1 });
            }
            start = start.max(held.end.saturating_add(1));
        }
        if start <= range.end {
            gaps.push(Range { start, end: range.end });
        }
        gaps
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::real_locks;

    #[test]
    fn the_table_and_the_kernel_agree() {
        const BYTES: u64 = 12;
        let kinds = [LockKind::Unlock, LockKind::Shared, LockKind::Exclusive];
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = || File::options().read(true).write(true).open(file.path()).unwrap();
        let owners = [open(), open(), open()];
        let observer = open();
        let mut table = LockTable::default();
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..3000 {
            let start = random.u64(..BYTES);
            let end = if random.u8(..6) == 0 { Range::WHOLE.end } else { random.u64(start..BYTES) };
            let owner = random.usize(..owners.len());
            let lock = Lock {
                owner: owner as u64,
                handle: random.u64(..2),
                pid: 0,
                range: Range { start, end },
                kind: kinds[random.usize(..kinds.len())],
            };
            let is_granted = real_locks::set(&owners[owner], lock.kind, lock.range).is_ok();
            assert_eq!(table.blocker(&lock).is_none(), is_granted, "{lock:?} in {table:?}");
            if is_granted {
                table.apply(lock);
            }
            let gaps = table.gaps(Range::WHOLE);
            for byte in (0..=BYTES).map(|start| Range { start, end: start }) {
                let blocker = real_locks::blocker(&observer, LockKind::Exclusive, byte).unwrap();
                assert_eq!(gaps.iter().any(|gap| gap.overlaps(byte)), blocker.is_none());
            }
        }
    }
}
