//! Keeps the pack of a push until its verdict, checks that it is whole, and finds its commits.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::{Duration, Instant};

use gix_hash::ObjectId;
use gix_pack::data::decode::entry::ResolvedBase;
use gix_pack::data::entry::Header;
use gix_pack::data::input::{BytesToEntriesIter, EntryDataMode, Mode};
use tempfile::NamedTempFile;

use crate::ancestry::{Graph, MAX_COMMIT_BYTES};
use crate::checkpoint::PUSH_TIMEOUT;

/// What GitHub takes in one push.
const MAX_PACK_BYTES: u64 = 2 << 30;
const HEADER_BYTES: u64 = 12;
const BUFFER_BYTES: usize = 64 << 10;
/// For decoding its commits. A small pack can take very long.
const TIMEOUT: Duration = Duration::from_secs(300);
/// Further commits are not looked at, and so prove nothing.
const MAX_COMMITS: usize = 1_000_000;

pub struct Pack {
    file: NamedTempFile,
    pub bytes: u64,
    hash: gix_hash::Kind,
    /// The offsets of the entries that may be commits, in order.
    candidates: Vec<u64>,
}

/// Each message completes the sentence "the push is refused, since ...".
#[derive(Debug, thiserror::Error)]
pub enum PackError {
    #[error("its pack could not be kept: {0}")]
    Io(#[from] io::Error),
    #[error("its pack is malformed")]
    Malformed,
    #[error("its pack is over 2 GiB, or takes too long to unpack; push the commits in parts")]
    TooLarge,
}

/// Writes what is read to a file.
struct Copying<R> {
    source: R,
    file: NamedTempFile,
    bytes: u64,
    /// The parser would report it as a malformed pack.
    failure: Option<PackError>,
}

impl<R: Read> Read for Copying<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.bytes += length as u64;
        let written = self.file.write_all(buffer.get(..length).unwrap_or_default());
        let failure = written
            .err()
            .map(PackError::Io)
            .or((self.bytes > MAX_PACK_BYTES).then_some(PackError::TooLarge));
        self.failure = self.failure.take().or(failure);
        Ok(if self.failure.is_some() { 0 } else { length })
    }
}

impl Pack {
    /// Stops at the pack's end. The stream may stay open, since a daemon that a hook has started inherits it.
    pub fn spool(source: impl Read, folder: &str, hash: gix_hash::Kind) -> Result<Self, PackError> {
        let mut copying =
            Copying { source, file: NamedTempFile::new_in(folder)?, bytes: 0, failure: None };
        let read = Self::read(BufReader::with_capacity(BUFFER_BYTES, &mut copying), hash);
        let Copying { file, failure, .. } = copying;
        let (bytes, candidates) = failure.map_or(read, Err)?;
        file.as_file().set_len(bytes)?;
        Ok(Self { file, bytes, hash, candidates })
    }

    /// Returns the pack's length, and the entries that may be commits.
    fn read(mut content: impl BufRead, hash: gix_hash::Kind) -> Result<(u64, Vec<u64>), PackError> {
        let entries = BytesToEntriesIter::new_from_header(
            &mut content,
            Mode::Verify,
            EntryDataMode::Ignore,
            hash,
        );
        let deadline = Instant::now() + PUSH_TIMEOUT;
        let mut end = HEADER_BYTES;
        let mut candidates = HashSet::new();
        for entry in entries.map_err(|_| PackError::Malformed)? {
            let entry = entry.map_err(|_| PackError::Malformed)?;
            end = entry.pack_offset + u64::from(entry.header_size) + entry.compressed_size;
            let may_be_a_commit = match entry.header {
                Header::Commit | Header::RefDelta { .. } => true,
                Header::OfsDelta { base_distance } => {
                    candidates.contains(&entry.pack_offset.saturating_sub(base_distance))
                }
                _ => false,
            };
            if may_be_a_commit && candidates.len() < MAX_COMMITS {
                candidates.insert(entry.pack_offset);
            }
            if Instant::now() > deadline {
                return Err(PackError::TooLarge);
            }
        }
        // The checksum is read with the last entry, so that of an empty pack is still to come.
        if end == HEADER_BYTES {
            content
                .read_exact(&mut vec![0; hash.len_in_bytes()])
                .map_err(|_| PackError::Malformed)?;
        }
        let mut candidates = Vec::from_iter(candidates);
        candidates.sort_unstable();
        Ok((end + hash.len_in_bytes() as u64, candidates))
    }

    pub fn open(&self) -> io::Result<std::fs::File> {
        self.file.reopen()
    }

    /// Leaves out what cannot be decoded, such as a delta against an object that only the server has.
    pub fn add_commits_to(&self, graph: &mut Graph) {
        let Ok(pack) = gix_pack::data::File::at(self.file.path(), self.hash) else { return };
        let pack = pack.with_alloc_limit_bytes(Some(MAX_COMMIT_BYTES));
        let deadline = Instant::now() + TIMEOUT;
        let mut offsets = HashMap::<ObjectId, u64>::new();
        let mut content = Vec::new();
        let mut inflate = Default::default();
        for &offset in self.candidates.iter().take_while(|_| Instant::now() < deadline) {
            // Only an earlier commit can be a base, so no chain of deltas is a circle.
            let base = |id: &gix_hash::oid, _: &mut Vec<u8>| {
                offsets
                    .get(id)
                    .map(|offset| pack.entry(*offset).map(ResolvedBase::InPack))
                    .transpose()
            };
            let decoded = pack.entry(offset).and_then(|entry| {
                pack.decode_entry(
                    entry,
                    &mut content,
                    &mut inflate,
                    &base,
                    &mut gix_pack::cache::Never,
                )
            });
            if decoded.is_ok_and(|it| it.kind == gix_object::Kind::Commit)
                && let Some(id) = graph.add(&content, self.hash)
            {
                offsets.entry(id).or_insert(offset);
            }
        }
    }
}
