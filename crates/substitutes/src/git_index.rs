//! Searches git's index for an entry that would make git enter an [unreviewed](crate::unreviewed) folder, or
//! leave the work tree.
//!
//! Git runs `git status` in each submodule that its index names, and so obeys the config there. Git itself cannot be
//! asked, since the answer must hold for a file that is half written, and under any settings that the box may give the
//! repository later. So this reads only modes and names, in every way that git might, and is as lenient as git is.

use std::collections::{BTreeMap, BTreeSet};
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
/// An index with more counts as too large.
const MAX_ROUTES: usize = 1000;
/// How many readings a search can take up again. Any further one starts anew.
const MAX_CURSORS: usize = 256;

/// How an index may lead git into such a folder.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Route {
    Submodule(Vec<u8>),
    /// The other part of a split index can turn any entry into a submodule, without naming it.
    SharedEntry(Vec<u8>),
    /// Git takes the entries of this folder from objects that the box can write.
    SparseFolder,
    TooLarge,
}

/// How far a file has been searched, so that one that grows is not searched from its start each time.
#[derive(Default)]
pub struct Progress {
    /// Where the name of a table of offsets occurs, in the first `length` bytes.
    tables: Vec<usize>,
    length: usize,
    /// By a block's start and count, and the size of a hash.
    cursors: BTreeMap<(usize, usize, usize), Cursor>,
}

/// One reading of one block of entries.
#[derive(Clone, Default)]
struct Cursor {
    at: usize,
    left: usize,
    name: Vec<u8>,
    previous_length: Option<usize>,
    routes: BTreeSet<Route>,
    work: usize,
}

struct Search<'a> {
    content: &'a [u8],
    is_shared: bool,
    /// In version 4, each name is the start of the one before and a new end.
    shares_names: bool,
    /// An entry that starts before this lies wholly in `content`.
    settled_end: usize,
    work: usize,
}

/// `path` is the name under which git will find the content.
pub fn find_routes(path: &Path, content: &[u8]) -> BTreeSet<Route> {
    Progress::default().find_routes(path, content)
}

impl Progress {
    /// Gives what [`find_routes`] gives. `content` must start with that of the call before, and have the same `path`.
    pub fn find_routes(&mut self, path: &Path, content: &[u8]) -> BTreeSet<Route> {
        let mut routes = BTreeSet::new();
        if !content.starts_with(b"DIRC") {
            return routes;
        }
        let mut search = Search {
            content,
            is_shared: is_a_shared_index(path),
            shares_names: number::<4>(content, 4) == 4,
            // A name's length is either in the flags, or it ends at a NUL.
            settled_end: memchr::memrchr(0, content).unwrap_or(0).saturating_sub(2 * NAME_LENGTH),
            work: 0,
        };
        let from = self.length.saturating_sub(OFFSET_TABLE.len() - 1);
        let new = memchr::memmem::find_iter(content.get(from..).unwrap_or_default(), OFFSET_TABLE);
        self.tables.extend(new.map(|at| from + at));
        self.length = content.len();
        let tables = self.tables.iter().filter(|at| number::<4>(content, *at + 8) == 1);
        let blocks = tables.flat_map(|at| {
            let end = content.len().min((at + 8).saturating_add(number::<4>(content, at + 4)));
            let block = |at| (number::<4>(content, at), number::<4>(content, at + 4));
            (at + 12..end).step_by(8).map(block)
        });
        for (at, left) in [(HEADER_BYTES, number::<4>(content, 8))].into_iter().chain(blocks) {
            for hash_bytes in HASH_BYTES {
                let key = (at, left, hash_bytes);
                let new = || Cursor { at, left, ..Cursor::default() };
                let mut cursor = self.cursors.remove(&key).unwrap_or_else(new);
                routes.extend(search.block(&mut cursor, hash_bytes).unwrap_or_default());
                if self.cursors.len() < MAX_CURSORS {
                    self.cursors.insert(key, cursor);
                }
                if search.is_exhausted() || routes.len() > MAX_ROUTES {
                    routes.insert(Route::TooLarge);
                    return routes;
                }
            }
        }
        routes
    }
}

impl Search<'_> {
    /// Finds nothing in a block at which git would give up, as it soon does under the wrong hash. `settled` moves past
    /// the entries that no further bytes could change.
    fn block(&mut self, settled: &mut Cursor, hash_bytes: usize) -> Option<BTreeSet<Route>> {
        self.work += settled.work + 1;
        self.read_up_to(self.settled_end, settled, hash_bytes)?;
        let mut rest = settled.clone();
        self.read_up_to(self.content.len(), &mut rest, hash_bytes)?;
        Some(rest.routes)
    }

    /// Reads the entries that start before `end`. It stays before one at which git would give up.
    fn read_up_to(&mut self, end: usize, cursor: &mut Cursor, hash_bytes: usize) -> Option<()> {
        while cursor.left > 0 && cursor.at < end && !self.is_exhausted() {
            let Cursor { at, left, name, previous_length, routes, work } = cursor;
            let mode = number::<4>(self.content, *at + MODE_OFFSET) as u32;
            *at = self.entry(*at, hash_bytes, name, previous_length).continue_value()?;
            *left -= 1;
            *work += HASH_OFFSET + name.len();
            self.work += HASH_OFFSET + name.len();
            if routes.len() <= MAX_ROUTES {
                routes.extend(self.route_of(mode, name));
            }
        }
        Some(())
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
        let is_a_route = leads_in(name) || is_a_submodule && leads_out(name);
        is_a_route
            .then(|| if name.len() > NAME_LENGTH { Route::TooLarge } else { route(name.into()) })
    }
}

/// Git writes no such name but follows one, and the box has a home and other folders outside the project.
fn leads_out(name: &[u8]) -> bool {
    let mut names = name.split(|it| *it == b'/').filter(|it| !matches!(*it, b"" | b"."));
    if names.clone().any(|it| it == b"..") {
        return true;
    }
    // Under the wrong hash, a name is made of an entry's times and hash, and may start with a slash by chance. The box
    // can make nothing in `/`, and so must name a folder that a system could have there.
    let first = names.next().filter(|_| name.starts_with(b"/"));
    first.and_then(|it| str::from_utf8(it).ok()).is_some_and(|first| {
        let is_a_word = || {
            first.len() > 2 && first.chars().all(|it| it.is_alphanumeric() || "._-".contains(it))
        };
        !first.contains(char::is_control) && (names.next().is_some() || is_a_word())
    })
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
        find_routes(Path::new("index"), content).pop_first()
    }

    #[test]
    fn only_a_submodule_in_such_a_folder_is_a_route() {
        let inside = [
            "node_modules",
            "a/NODE_MODULES/b",
            "ſite-packages/a",
            "target/a-b-c/debug/a",
            "target/./debug",
            "/srv",
            "/u/a",
            "//./Données (2)/\u{1}",
            "a/../../b",
        ];
        let outside = ["lib", "node_modules.old/a", "target", "target/doc/debug", "src/debug"];
        for hash_bytes in HASH_BYTES {
            let of = |mode, name| route(&index(1, &entry(mode, name, hash_bytes)));
            for name in inside {
                let forged = index(1, &entry(0xffff_e1a4, name, hash_bytes));
                let routes = find_routes(Path::new("index"), &forged);
                assert!(routes.contains(&Route::Submodule(name.into())), "{name}");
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

    /// An index as git writes it, with times and hashes that follow from `seed`.
    fn honest(seed: u32, count: u8) -> Vec<u8> {
        let entries = (0..count).flat_map(|number| {
            let random = |part: u8| {
                let mut hasher = std::hash::DefaultHasher::new();
                std::hash::Hash::hash(&(seed, number, part), &mut hasher);
                std::hash::Hasher::finish(&hasher)
            };
            let name = ["README.md", "a", "src/main.rs", "Makefile", "docs/notes.txt"];
            let mut entry = entry(0o100_644, name[random(0) as usize % name.len()], 20);
            // For an hour in every eighteen, the time looks like a submodule's mode.
            let seconds = 0x6b00_0000 | SUBMODULE | random(1) as u32 & 0xff_0fff;
            let time = [seconds, random(2) as u32 % 1_000_000_000].map(u32::to_be_bytes).concat();
            entry[..16].copy_from_slice(&time.repeat(2));
            let hash = [3, 4, 5].map(|part| random(part).to_be_bytes()).concat();
            entry[40..60].copy_from_slice(&hash[..20]);
            entry
        });
        index(count, &entries.collect::<Vec<_>>())
    }

    #[test]
    fn chance_makes_no_route_of_an_honest_index() {
        let refused = |seed: &u32| route(&honest(*seed, 2 + (seed % 7) as u8)).is_some();
        assert_eq!((0..60_000).filter(refused).collect::<Vec<_>>(), [0; 0]);
        for name in ["/", "/x", "/\u{1}a/b", "/a$~"] {
            assert_eq!(route(&index(1, &entry(SUBMODULE, name, 32))), None);
        }
    }

    #[test]
    fn a_growing_index_is_searched_once_and_gives_the_same() {
        let mut whole = honest(0, 250);
        whole[11] += 1;
        whole.extend(entry(SUBMODULE, "node_modules", 20));
        whole.extend(entry(SUBMODULE, "site-packages", 20));
        let last = (whole.len() as u32 - 80).to_be_bytes();
        whole.extend([&b"IEOT\0\0\0\x0c\0\0\0\x01"[..], &last, b"\0\0\0\x01"].concat());
        let (path, mut progress) = (Path::new("index"), Progress::default());
        for length in (0..whole.len() - 200).step_by(97).chain(whole.len() - 200..=whole.len()) {
            let start = &whole[..length];
            assert_eq!(progress.find_routes(path, start), find_routes(path, start), "{length}");
        }
        assert_eq!(find_routes(path, &whole).len(), 2);
        assert!(progress.cursors[&(HEADER_BYTES, 251, 20)].at + 3 * NAME_LENGTH > whole.len());
    }

    #[test]
    fn tables_that_repeat_each_other_end_the_search() {
        let table = b"IEOT\x7f\0\0\0\0\0\0\x01\0\0\0\0".repeat(2000);
        assert_eq!(route(&index(0, &table)), Some(Route::TooLarge));
    }
}
