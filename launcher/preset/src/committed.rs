//! Finds the repositories in which labelled files are committed, since git can give their content without opening them.
//!
//! The ids of the labelled blobs are stored between runs. So a later start searches only new
//! commits, and an agent cannot hide the objects by deleting the refs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, HostEnv, Label};
use bulkhead_policy_schema::label_globs;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::decider_setup::{self, GitObjects};
use serde::{Deserialize, Serialize};

use crate::git_storage::object_stores;
use crate::host_files::{TrustedPaths, entries_below, read_text};
use crate::plumbing::{GitError, Repository};

/// The file that stores the searches' progress, relative to the box directory.
const RECORD: &str = "private/committed.json";
const VERSION: u32 = 1;
/// Repositories are looked for this many folders below the start of a label's pattern.
const MAX_DEPTH: usize = 4;
/// The most blobs that are stored for each label and repository. One that still exists is
/// enough to label the repository.
const MAX_BLOBS: usize = 1000;

/// Labelled files on disk are hashed, to find their content among git's objects. These limit
/// their number and their total size.
const MAX_HASHED_FILES: usize = 1000;
const MAX_HASHED_BYTES: u64 = 16 << 20;

/// Searches a box's repositories, and searches them again when they have changed.
pub struct CommittedLabels {
    git: Option<PathBuf>,
    labels: Vec<Label>,
    roots: Vec<PathBuf>,
    record: PathBuf,
    /// The searches, keyed by a label's name and a repository's own git folder.
    searches: BTreeMap<(String, PathBuf), Search>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    searches: Vec<Progress>,
}

/// One label's search of one repository.
struct Search {
    repository: Repository,
    progress: Progress,
    /// Where the label's files lie on disk. They are hashed in the first search only.
    folders: Vec<PathBuf>,
    /// `Repository::stamps` from before the last search.
    stamps: Vec<Option<(u64, i64, i64)>>,
    /// The git folder and the stores that it has elsewhere, once it is known to hold the label.
    found: Vec<GitObjects>,
}

/// The part of a search that is stored between runs.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    git_folder: String,
    patterns: Vec<String>,
    /// These commits and their ancestors have been searched, down to those in `shallow`.
    tips: BTreeSet<String>,
    shallow: String,
    /// Each labelled blob's id, with a path that it has had.
    blobs: BTreeMap<String, String>,
}

impl CommittedLabels {
    pub fn new(config: &Config, host_env: &HostEnv) -> Self {
        Self {
            git: crate::git::program(&TrustedPaths::new(config, host_env)),
            labels: config.labels.clone(),
            roots: config.roots.iter().chain([&config.workspace]).cloned().collect(),
            record: config.shared_dir.join(RECORD),
            searches: BTreeMap::new(),
        }
    }

    /// Finds the repositories for the labels that a history rule of this policy may watch.
    pub fn discover(&mut self, policy: &str) {
        // This text match is only a first filter, which saves running git for a label that no event
        // pattern names. The decider makes the exact check.
        let policy: String = policy.split_whitespace().collect();
        let is_named = |label: &&Label| policy.contains(&format!("labels.{}:true", label.name));
        for label in self.labels.iter().filter(is_named) {
            let folders = visible_places(label, &self.roots);
            for repository in repositories(label, &folders) {
                let key = (label.name.clone(), repository.own.clone());
                self.searches.entry(key).or_insert_with(|| Search {
                    progress: stored_progress(&self.record, label, &repository),
                    repository,
                    folders: folders.clone(),
                    stamps: Vec::new(),
                    found: Vec::new(),
                });
            }
        }
    }

    /// Searches the repositories that have changed. Returns whether a label was found in one
    /// where it had not been before.
    pub fn search(&mut self) -> bool {
        let mut found_new = false;
        for search in self.searches.values_mut() {
            if search.found.is_empty() {
                search.update(self.git.as_deref());
                found_new |= !search.found.is_empty();
            }
        }
        found_new
    }

    /// Returns every label for the decider, with the git folders that are known to hold its
    /// content.
    pub fn labels(&self) -> Vec<decider_setup::Label> {
        let for_decider = |label: &Label| {
            let own = self.searches.iter().filter(|((name, _), _)| *name == label.name);
            let mut git_objects: Vec<_> = own.flat_map(|(_, it)| it.found.clone()).collect();
            // Work trees share a git folder.
            git_objects.sort_by(|a, b| a.git_folder.cmp(&b.git_folder));
            git_objects.dedup_by(|a, b| a.git_folder == b.git_folder);
            decider_setup::Label { git_objects, ..label_for_decider(label) }
        };
        self.labels.iter().map(for_decider).collect()
    }

    /// Stores the searches' progress for the next run. The caller must hold the box's lock.
    pub fn remember(&self) -> crate::Result<()> {
        if self.searches.is_empty() {
            return Ok(());
        }
        let mut searches: Vec<_> = self.searches.values().map(|it| it.progress.clone()).collect();
        // Stored searches that this run did not use are kept, since a later policy may watch them
        // again.
        let mut earlier = read_record(&self.record).searches;
        earlier.retain(|old| !searches.iter().any(|new| new.is_same_search(old)));
        searches.extend(earlier);
        let text = serde_json::to_string(&Record { version: VERSION, searches })?;
        crate::project::replace(&self.record, &text)
    }
}

/// Returns a label as the decider's set-up has it, before any repository has been searched.
pub fn label_for_decider(label: &Label) -> decider_setup::Label {
    decider_setup::Label {
        name: label.name.clone(),
        patterns: label.patterns.clone(),
        git_objects: Vec::new(),
    }
}

impl Progress {
    fn is_same_search(&self, other: &Self) -> bool {
        self.git_folder == other.git_folder && self.patterns == other.patterns
    }
}

impl Search {
    /// Searches the repository if it has changed. One that cannot be searched counts as holding
    /// the label.
    fn update(&mut self, git: Option<&Path>) {
        let stamps = self.repository.stamps();
        if std::mem::replace(&mut self.stamps, stamps) == self.stamps {
            return;
        }
        let reason = match git.ok_or(GitError::NotInstalled).and_then(|git| self.find(git)) {
            Ok(None) => return,
            Ok(Some(path)) => format!("they hold a copy of {path:?}"),
            Err(error) => format!("they could not be searched for such files ({error})"),
        };
        let common = &self.repository.common;
        let stores = object_stores(common).into_iter().map(|store| store.path);
        let objects = |folder| GitObjects { git_folder: as_text(folder), reason: reason.clone() };
        self.found = [common.clone()].into_iter().chain(stores).map(objects).collect();
    }

    /// The path of some labelled file whose content the repository holds.
    fn find(&mut self, git: &Path) -> Result<Option<String>, GitError> {
        let Self { repository, progress, folders, .. } = self;
        // The config has refused any pattern that does not compile.
        let globs = label_globs(&progress.patterns).unwrap_or_default();
        let is_labelled = |path: &Path| globs.is_match(path);
        let shallow = repository.shallow();
        if std::mem::replace(&mut progress.shallow, shallow) != progress.shallow {
            progress.tips.clear();
        }
        let tips = repository.tips(git)?;
        let mut note = |blob: &str, path: &Path| {
            if is_labelled(&repository.top.join(path)) {
                progress.blobs.entry(blob.into()).or_insert_with(|| as_text(path));
            }
        };
        repository.staged(git, &mut note)?;
        if !tips.is_subset(&progress.tips) {
            repository.committed(git, &tips, &progress.tips, &mut note)?;
        }
        // A file that was staged and then reset is among the objects under no name.
        let on_disk = labelled_files(std::mem::take(folders), is_labelled);
        let on_disk: Vec<_> = on_disk.iter().map(String::as_str).collect();
        if !on_disk.is_empty() {
            for (blob, path) in repository.hash(git, &on_disk)?.iter().zip(on_disk) {
                note(blob, Path::new(path).strip_prefix(&repository.top).unwrap_or(path.as_ref()));
            }
        }
        progress.tips = tips;
        let existing = repository.existing(git, progress.blobs.keys())?;
        if progress.blobs.len() > MAX_BLOBS {
            let kept: BTreeSet<_> = existing.iter().take(MAX_BLOBS).collect();
            progress.blobs.retain(|blob, _| kept.contains(blob));
        }
        Ok(existing.iter().filter_map(|blob| progress.blobs.get(blob)).min().cloned())
    }
}

/// The parts of the label's places that the box can see.
fn visible_places(label: &Label, roots: &[PathBuf]) -> Vec<PathBuf> {
    let mut visible = BTreeSet::new();
    for place in &label.places {
        for root in roots {
            if place.starts_with(root) {
                visible.insert(place.clone());
            } else if root.starts_with(place) {
                visible.insert(root.clone());
            }
        }
    }
    visible.into_iter().collect()
}

/// Returns the repositories that contain one of the label's places, those inside a visible
/// place, and the submodules of both.
fn repositories(label: &Label, visible: &[PathBuf]) -> Vec<Repository> {
    let around = label.places.iter().chain(visible).flat_map(|place| place.ancestors());
    let mut tops: BTreeSet<_> = around.map(PathBuf::from).collect();
    let below = visible.iter().flat_map(|place| entries_below(place.clone(), MAX_DEPTH + 1));
    let entries = below.filter(|entry| entry.ends_with(".git"));
    tops.extend(entries.filter_map(|entry| entry.parent().map(PathBuf::from)));
    let found: Vec<_> = tops.iter().filter_map(|top| Repository::at(top)).collect();
    let overlaps = |submodule: &Repository| {
        let top = &submodule.top;
        label.places.iter().any(|place| place.starts_with(top) || top.starts_with(place))
    };
    let submodules: Vec<_> =
        found.iter().flat_map(Repository::submodules).filter(overlaps).collect();
    [found, submodules].concat()
}

/// Returns the readable labelled files in `folders`, up to the limits on hashing.
fn labelled_files(folders: Vec<PathBuf>, is_labelled: impl Fn(&Path) -> bool) -> Vec<String> {
    let mut room = MAX_HASHED_BYTES;
    let mut fits = |path: &PathBuf| {
        let size = path.symlink_metadata().ok().filter(|found| found.is_file())?.len();
        rustix::fs::access(path, rustix::fs::Access::READ_OK).ok()?;
        room = room.checked_sub(size)?;
        // Git reads one path from each line.
        path.to_str().filter(|text| !text.contains(['\n', '\r'])).map(String::from)
    };
    let entries =
        folders.into_iter().flat_map(|it| [vec![it.clone()], entries_below(it, MAX_DEPTH)]);
    let labelled = entries.flatten().filter(|path| is_labelled(path));
    labelled.filter_map(|path| fits(&path)).take(MAX_HASHED_FILES).collect()
}

fn stored_progress(record: &Path, label: &Label, repository: &Repository) -> Progress {
    let git_folder = as_text(&repository.own);
    let blank = Progress { git_folder, patterns: label.patterns.clone(), ..Progress::default() };
    read_record(record)
        .searches
        .into_iter()
        .find(|known| known.is_same_search(&blank))
        .unwrap_or(blank)
}

/// Without a record that can be read, every commit is searched again.
fn read_record(path: &Path) -> Record {
    let record = read_text(path).and_then(|text| serde_json::from_str::<Record>(&text).ok());
    record.filter(|record| record.version == VERSION).unwrap_or_default()
}
