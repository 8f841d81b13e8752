//! Searches git's index for an entry that would make git enter an [unreviewed](crate::unreviewed) folder, or
//! leave the work tree.
//!
//! Git runs `git status` in each submodule that its index names, and so obeys the config there. Git itself cannot be
//! asked, since the answer must hold for a file that is half written, and under any settings that the box may give the
//! repository later. So this reads only modes and names, in every way that git might, and is as lenient as git is.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use bulkhead_proto::text;

use crate::unreviewed::{is_a_shared_index, leads_in};

/// A larger file is not searched, and so counts as leading anywhere.
pub const MAX_BYTES: u64 = 256 << 20;

const HEADER_BYTES: usize = 12;
/// SHA-1 and SHA-256. Only the repository's config says which it is.
const HASH_BYTES: [usize; 2] = [20, 32];
const MODE_OFFSET: usize = 24;
const HASH_OFFSET: usize = 40;
const KIND: u32 = 0o170_000;
const SUBMODULE: u32 = 0o160_000;
const SPARSE_FOLDER: u32 = 0o040_000;
const NAME_LENGTH: usize = 0x0fff;
const HAS_MORE_FLAGS: usize = 0x4000;
const KNOWN_MORE_FLAGS: usize = 0x6000;
/// A table of the offsets at which git's threads start to read.
const OFFSET_TABLE: &[u8] = b"IEOT";
/// How many bytes of entries and names a search may go through, for each byte of the file.
const MAX_WORK: usize = 32;

/// How an index may lead git into such a folder.
#[derive(Debug, PartialEq)]
pub enum Route {
    Submodule(Vec<u8>),
    /// The other part of a split index can turn any entry into a submodule, without naming it.
    SharedEntry(Vec<u8>),
    /// Git takes the entries of this folder from objects that the box can write.
    SparseFolder,
    TooLarge,
}

struct Search<'a> {
    content: &'a [u8],
    is_shared: bool,
    /// In version 4, each name is the start of the one before and a new end.
    shares_names: bool,
    work: usize,
}

/// `path` is the name under which git will find the content.
pub fn find_route(path: &Path, content: &[u8]) -> Option<Route> {
    if !content.starts_with(b"DIRC") {
        return None;
    }
    let mut search = Search {
        content,
        is_shared: is_a_shared_index(path),
        shares_names: number::<4>(content, 4) == 4,
        work: 0,
    };
    let tables = memchr::memmem::find_iter(content, OFFSET_TABLE)
        .filter(|at| number::<4>(content, at + 8) == 1);
    let blocks = tables.flat_map(|at| {
        let end = content.len().min((at + 8).saturating_add(number::<4>(content, at + 4)));
        let block = |at| (number::<4>(content, at), number::<4>(content, at + 4));
        (at + 12..end).step_by(8).map(block)
    });
    let mut blocks = [(HEADER_BYTES, number::<4>(content, 8))].into_iter().chain(blocks);
    blocks.find_map(|block| HASH_BYTES.iter().find_map(|hash| search.block(block, *hash)))
}

impl Search<'_> {
    /// Finds nothing in a block at which git would give up, as it soon does under the wrong hash.
    fn block(&mut self, (mut at, count): (usize, usize), hash_bytes: usize) -> Option<Route> {
        let mut found = None;
        let mut name = Vec::new();
        let mut previous_length = None;
        self.work += 1;
        for _ in 0..count {
            if self.is_exhausted() || at >= self.content.len() {
                break;
            }
            let mode = number::<4>(self.content, at + MODE_OFFSET) as u32;
            at = self.entry(at, hash_bytes, &mut name, &mut previous_length).continue_value()?;
            self.work += HASH_OFFSET + name.len();
            found = found.or_else(|| self.route_of(mode, &name));
        }
        found.or_else(|| self.is_exhausted().then_some(Route::TooLarge))
    }

    fn is_exhausted(&self) -> bool {
        self.work / MAX_WORK > self.content.len() + NAME_LENGTH
    }

    /// Puts the entry's name in `name`, with the byte that should end it. Returns where the next entry starts.
    fn entry(
        &self,
        start: usize,
        hash_bytes: usize,
        name: &mut Vec<u8>,
        previous_length: &mut Option<usize>,
    ) -> ControlFlow<(), usize> {
        let content = self.content;
        let mut at = start + HASH_OFFSET + hash_bytes;
        let flags = number::<2>(content, at);
        at += 2;
        if flags & HAS_MORE_FLAGS != 0 {
            if number::<2>(content, at) & !KNOWN_MORE_FLAGS != 0 {
                return ControlFlow::Break(());
            }
            at += 2;
        }
        let mut kept = 0;
        if self.shares_names {
            let (dropped, after) = variable_number(content, at).unwrap_or((0, at));
            at = after;
            match previous_length.map(|length| length.checked_sub(dropped)) {
                Some(None) => return ControlFlow::Break(()),
                length => kept = length.flatten().unwrap_or(0),
            }
        }
        let rest = content.get(at..).unwrap_or_default();
        let length = match flags & NAME_LENGTH {
            NAME_LENGTH => kept + up_to_nul(rest).len(),
            length => length,
        };
        let Some(added) = (length + 1).checked_sub(kept) else { return ControlFlow::Break(()) };
        name.truncate(kept);
        name.extend(rest.get(..added).unwrap_or(rest));
        name.resize(length + 1, 0);
        *previous_length = Some(length);
        let padded = start + (at - start + added).next_multiple_of(8);
        ControlFlow::Continue(if self.shares_names { at + added } else { padded })
    }

    fn route_of(&self, mode: u32, name: &[u8]) -> Option<Route> {
        let is_a_submodule = mode & KIND == SUBMODULE;
        if mode == SPARSE_FOLDER {
            return Some(Route::SparseFolder);
        }
        let name = (is_a_submodule || self.is_shared).then(|| up_to_nul(name))?;
        let route = if is_a_submodule { Route::Submodule } else { Route::SharedEntry };
        // Git writes no such name but follows one, and the box has a home and other folders outside the project.
        let leads_out =
            name.starts_with(b"/") || name.split(|it| *it == b'/').any(|it| it == b"..");
        (leads_in(name) || is_a_submodule && leads_out).then(|| route(name.into()))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |name: &[u8]| {
            text::printable(&text::as_text(text::path(name.get(..200).unwrap_or(name))))
        };
        match self {
            Self::Submodule(name) => write!(formatter, "record '{}' as a submodule", shown(name)),
            Self::SharedEntry(name) => {
                write!(formatter, "record '{}' in a split index", shown(name))
            }
            Self::SparseFolder => formatter.write_str("be a sparse index"),
            Self::TooLarge => formatter.write_str("be too large to check"),
        }
    }
}

/// A big-endian number. Git maps the file, and so finds zeros after its end.
fn number<const BYTES: usize>(content: &[u8], at: usize) -> usize {
    let byte = |index| usize::from(content.get(at.saturating_add(index)).copied().unwrap_or(0));
    (0..BYTES).fold(0, |value, index| value << 8 | byte(index))
}

/// Returns the number and where it ends, unless it is too large.
fn variable_number(content: &[u8], start: usize) -> Option<(usize, usize)> {
    let mut value = 0;
    for at in start.. {
        let byte = number::<1>(content, at);
        value |= byte & 0x7f;
        if byte & 0x80 == 0 {
            return Some((value, at + 1));
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
    None
}

fn up_to_nul(bytes: &[u8]) -> &[u8] {
    memchr::memchr(0, bytes).and_then(|end| bytes.get(..end)).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(mode: u32, name: &str, hash_bytes: usize) -> Vec<u8> {
        let length = (name.len() as u16).to_be_bytes();
        let rest = vec![0; 12 + hash_bytes];
        let mut entry =
            [&[0; 24][..], &mode.to_be_bytes(), &rest, &length, name.as_bytes()].concat();
        entry.resize((entry.len() + 1).next_multiple_of(8), 0);
        entry
    }

    fn index(count: u8, rest: &[u8]) -> Vec<u8> {
        [&b"DIRC\0\0\0\x02\0\0\0"[..], &[count], rest].concat()
    }

    fn route(content: &[u8]) -> Option<Route> {
        find_route(Path::new("index"), content)
    }

    #[test]
    fn only_a_submodule_in_such_a_folder_is_a_route() {
        let inside = [
            "node_modules",
            "a/NODE_MODULES/b",
            "ſite-packages/a",
            "target/a-b-c/debug/a",
            "target/./debug",
            "/a",
            "a/../../b",
        ];
        let outside = ["lib", "node_modules.old/a", "target", "target/doc/debug", "src/debug"];
        for hash_bytes in HASH_BYTES {
            let of = |mode, name| route(&index(1, &entry(mode, name, hash_bytes)));
            for name in inside {
                assert_eq!(of(0xffff_e1a4, name), Some(Route::Submodule(name.into())));
                assert_eq!(of(0o100_644, name), None);
            }
            assert_eq!(outside.map(|name| of(SUBMODULE, name)), [const { None }; 5]);
        }
    }

    #[test]
    fn an_entry_that_only_a_table_of_offsets_leads_to_is_found() {
        let entries = [entry(0o100_644, "a", 20), entry(SUBMODULE, "node_modules", 20)].concat();
        let table = b"IEOT\0\0\0\x0c\0\0\0\x01\0\0\0\x4c\0\0\0\x01";
        assert_eq!(route(&index(1, &entries)), None);
        assert!(route(&index(1, &[&entries[..], table].concat())).is_some());
    }

    #[test]
    fn a_cut_or_garbled_index_is_searched_as_far_as_it_goes() {
        let whole = index(9, &entry(SUBMODULE, "node_modules", 20));
        for length in 0..=whole.len() {
            assert_eq!(route(&whole[..length]).is_some(), length >= 86, "{length}");
        }
        let mut found = 0;
        for version in 2..5 {
            for at in 8..whole.len() {
                for byte in [0, 0x4f, 0xff] {
                    let mut garbled = whole.clone();
                    (garbled[7], garbled[at]) = (version, byte);
                    found += usize::from(route(&garbled).is_some());
                }
            }
        }
        assert!(found > 300);
    }

    #[test]
    fn tables_that_repeat_each_other_end_the_search() {
        let table = b"IEOT\x7f\0\0\0\0\0\0\x01\0\0\0\0".repeat(2000);
        assert_eq!(route(&index(0, &table)), Some(Route::TooLarge));
    }
}
