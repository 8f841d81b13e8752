//! Asks the decider in advance about the lookups, reads or listings of all that is in a folder, once a caller seems to be scanning it.
//!
//! Hard denies and direct grants are checked first, as for any access. A lease only replaces the decider's verdict.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use bulkhead_checkpoint::proto::{Ask, FileInput, FileOperation, ask};
use bulkhead_checkpoint::{Client, LEASE_TIME, Lease, MAX_STEPS, text};
use rustix::fs::{Dir, DirEntry, OFlags};

use crate::{disk, lock};

/// Leasing this many files takes about as long as one verdict. A folder is leased once its verdicts have cost as much
/// as its leases would, so leases that go unused at most double the time spent there.
const FILES_FOR_A_VERDICT: usize = 32;
/// A larger folder has its files decided one by one.
const MAX_FILES: usize = 16 * MAX_STEPS;
/// The paths in a deeper folder might not fit one message.
const MAX_FOLDER_BYTES: usize = 1024;
/// At this many folders the expired ones are dropped, and all are if that makes no room.
const MAX_FOLDERS: usize = 512;

#[derive(Default)]
pub(crate) struct Leases(Mutex<HashMap<Key, Folder>>);

/// The callers, the operation, whether it is on subfolders, and the folder.
type Key = (String, i32, bool, String);

/// What the leases of a folder say of a name in it.
enum Coverage {
    Leased(Lease),
    Refused,
    /// The folder has no leases yet.
    Unknown,
}

struct Folder {
    since: Instant,
    /// How many accesses in the folder have needed a verdict.
    verdicts: usize,
    /// The count of verdicts at which the folder is next considered for a lease.
    next_attempt: usize,
    /// Each lease, with the names that it covers.
    leases: Vec<(Lease, HashSet<String>)>,
}

impl Leases {
    /// Whether a lease covers the access, so that it needs no verdict. If so, its use will be logged.
    pub fn admit(&self, bus: &Client, ask: &Ask) -> bool {
        matches!(self.coverage(bus, ask, &[&ask.caller]), Coverage::Leased(it) if it.admits(ask))
    }

    /// A lease that covers the access for each of these callers. It has not been used yet.
    #[cfg(target_os = "linux")]
    pub fn for_all(&self, bus: &Client, ask: &Ask, callers: &[&str]) -> Option<Lease> {
        match self.coverage(bus, ask, callers) {
            Coverage::Leased(lease) => Some(lease),
            Coverage::Refused => None,
            Coverage::Unknown => {
                let (folder, name) = place_of(ask)?;
                request_leases(bus, ask, callers, folder, &[name.into()])
                    .pop()
                    .and_then(|(lease, names)| names.contains(name).then_some(lease))
            }
        }
    }

    fn coverage(&self, bus: &Client, ask: &Ask, callers: &[&str]) -> Coverage {
        let Some((ask::Input::File(file), (path, name))) = ask.input.as_ref().zip(place_of(ask))
        else {
            return Coverage::Refused;
        };
        let of_folders = file.folder || file.operation() == FileOperation::Enumerate;
        // No caller has a line break in its name.
        let key = (callers.join("\n"), file.operation, of_folders, path.to_owned());
        let mut folders = lock(&self.0);
        if folders.len() >= MAX_FOLDERS {
            folders.retain(|_, folder| !folder.is_expired());
            if folders.len() >= MAX_FOLDERS * 3 / 4 {
                folders.clear();
            }
        }
        let folder = match folders.get_mut(&key).filter(|folder| !folder.is_expired()) {
            Some(folder) => folder,
            None => folders.entry(key.clone()).insert_entry(Folder::new()).into_mut(),
        };
        if !folder.leases.is_empty() {
            return folder.coverage(name);
        }
        folder.verdicts += 1;
        let verdicts = folder.verdicts;
        if verdicts != folder.next_attempt {
            return Coverage::Unknown;
        }
        drop(folders);

        let most = MAX_FILES.min(verdicts * FILES_FOR_A_VERDICT);
        let names = names_in(Path::new(path), of_folders, most);
        let next_attempt = if names.is_some() { 0 } else { 2 * verdicts };
        let leases =
            names.map(|names| request_leases(bus, ask, callers, path, &names)).unwrap_or_default();
        lock(&self.0).get_mut(&key).map_or(Coverage::Unknown, |folder| {
            folder.next_attempt = next_attempt;
            folder.leases = leases;
            folder.coverage(name)
        })
    }
}

impl Folder {
    fn new() -> Self {
        Self { since: Instant::now(), verdicts: 0, next_attempt: 2, leases: Vec::new() }
    }

    fn is_expired(&self) -> bool {
        self.leases
            .first()
            .map_or_else(|| self.since.elapsed() > LEASE_TIME, |(lease, _)| lease.has_ended())
    }

    fn coverage(&self, name: &str) -> Coverage {
        match self.leases.iter().find(|(_, names)| names.contains(name)) {
            Some((lease, _)) => Coverage::Leased(lease.clone()),
            None if self.leases.is_empty() => Coverage::Unknown,
            None => Coverage::Refused,
        }
    }
}

/// The file's folder and name. Returns `None` unless the ask is a plain lookup, read or listing.
fn place_of(ask: &Ask) -> Option<(&str, &str)> {
    let Some(ask::Input::File(file)) = &ask.input else { return None };
    let reads = matches!(
        file.operation(),
        FileOperation::ReadContent | FileOperation::ReadMetadata | FileOperation::Enumerate
    );
    let is_plain = ask.floor.is_none()
        && !(ask.intermediate || ask.no_outcome || file.fresh || file.respelled || file.known);
    if !reads || !is_plain {
        return None;
    }
    file.path.rsplit_once('/').filter(|(folder, _)| folder.len() <= MAX_FOLDER_BYTES)
}

/// The names of a folder's subfolders, or of all else in it. `None` if it has more entries than `most`.
fn names_in(folder: &Path, of_folders: bool, most: usize) -> Option<Vec<String>> {
    const DOTS: usize = 2;
    let listing = Dir::new(disk::open(folder, OFlags::RDONLY | OFlags::DIRECTORY).ok()?).ok()?;
    let entries: Vec<_> = listing.map_while(Result::ok).take(most + DOTS + 1).collect();
    let is_wanted = |entry: &&DirEntry| {
        entry.file_type().is_dir() == of_folders && ![c".", c".."].contains(&entry.file_name())
    };
    let name_of = |entry: &DirEntry| text::as_text(text::path(entry.file_name().to_bytes()));
    (entries.len() <= most + DOTS).then(|| entries.iter().filter(is_wanted).map(name_of).collect())
}

/// Requests leases for the same operation as `model` on each name. A name is covered if it is granted to all `callers`.
fn request_leases(
    bus: &Client,
    model: &Ask,
    callers: &[&str],
    folder: &str,
    names: &[String],
) -> Vec<(Lease, HashSet<String>)> {
    let Some(ask::Input::File(file)) = &model.input else { return Vec::new() };
    let ask = |name: &String, caller: &str| {
        let file = FileInput {
            path: format!("{folder}/{name}"),
            operation: file.operation,
            folder: file.folder,
            diverts: file.diverts,
            ..FileInput::default()
        };
        Ask { caller: caller.into(), input: Some(ask::Input::File(file)), ..Ask::default() }
    };
    let lease = |names: &[String]| -> Option<(Lease, HashSet<String>)> {
        let asks = names.iter().flat_map(|name| callers.iter().map(|caller| ask(name, caller)));
        let (lease, granted) = bus.request_leases(asks.collect())?;
        let granted = granted.chunks_exact(callers.len()).map(|each| !each.contains(&false));
        let granted = names.iter().zip(granted).filter(|(_, is_granted)| *is_granted);
        Some((lease, granted.map(|(name, _)| name.clone()).collect()))
    };
    names.chunks((MAX_STEPS / callers.len().max(1)).max(1)).map_while(lease).collect()
}
