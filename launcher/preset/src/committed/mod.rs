//! Finds the repositories in which labelled files are committed, since git can give their content without opening them.
//!
//! What was found is remembered by its blobs. So a later start searches only new commits, and an agent that deletes
//! the refs does not make the objects look harmless.

mod plumbing;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, Label, Operator};
use bulkhead_wire::proto::decider_setup::{self, GitObjects};
use bulkhead_wire::text::lossy;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use crate::ground::{Ground, entries_below, read_text};
use plumbing::{GitError, Repository};

/// In the box directory.
const RECORD: &str = "private/committed.json";
const VERSION: u32 = 1;
/// Repositories are looked for this many folders below the start of a label's pattern.
const MAX_DEPTH: usize = 4;
/// For each label and repository. One that still exists is enough.
const MAX_BLOBS: usize = 1000;

/// Searches a box's repositories, and searches them again when they have changed.
pub struct CommittedLabels {
    git: Option<PathBuf>,
    labels: Vec<Label>,
    roots: Vec<PathBuf>,
    record: PathBuf,
    /// By a label's name and the top of a work tree.
    searches: BTreeMap<(String, PathBuf), Search>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    searches: Vec<Search>,
}

/// One label's search of one repository.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Search {
    top: String,
    patterns: Vec<String>,
    /// These commits and their ancestors have been searched.
    tips: BTreeSet<String>,
    /// Each labelled blob's id, with a path that it has had.
    blobs: BTreeMap<String, String>,
    #[serde(skip)]
    repository: Option<Repository>,
    /// Of the files that git changes when it takes in content, as they were before the last search.
    #[serde(skip)]
    stamps: Option<Vec<Option<(u64, i64, i64)>>>,
    #[serde(skip)]
    found: Option<GitObjects>,
}

impl CommittedLabels {
    pub fn new(config: &Config, operator: &Operator) -> Self {
        Self {
            git: crate::git::program(&Ground::new(config, operator)),
            labels: config.labels.clone(),
            roots: config.roots.iter().chain([&config.workspace]).cloned().collect(),
            record: config.box_dir.join(RECORD),
            searches: BTreeMap::new(),
        }
    }

    /// Finds the repositories for the labels that a history rule of this policy may watch.
    pub fn discover(&mut self, policy: &str) {
        // The decider knows exactly. This only spares git for the labels that no event names.
        let policy: String = policy.split_whitespace().collect();
        let is_named = |label: &&Label| policy.contains(&format!("labels.{}:true", label.name));
        for label in self.labels.iter().filter(is_named) {
            for top in work_trees(label, &self.roots) {
                let key = (label.name.clone(), top.clone());
                self.searches.entry(key).or_insert_with(|| recall(&self.record, label, &top));
            }
        }
    }

    /// Searches the repositories that have changed. Says whether it has found a label in a further one.
    pub fn search(&mut self) -> bool {
        let mut has_news = false;
        for ((_, top), search) in &mut self.searches {
            if search.found.is_none() {
                search.update(self.git.as_deref(), top);
                has_news |= search.found.is_some();
            }
        }
        has_news
    }

    /// Every label, with what has been found.
    pub fn labels(&self) -> Vec<decider_setup::Label> {
        let for_decider = |label: &Label| {
            let own = self.searches.iter().filter(|((name, _), _)| *name == label.name);
            let mut git_objects: Vec<_> = own.filter_map(|(_, it)| it.found.clone()).collect();
            // Work trees share a git folder.
            git_objects.sort_by(|a, b| a.git_folder.cmp(&b.git_folder));
            git_objects.dedup_by(|a, b| a.git_folder == b.git_folder);
            let Label { name, patterns, .. } = label.clone();
            decider_setup::Label { name, patterns, git_objects }
        };
        self.labels.iter().map(for_decider).collect()
    }

    /// The caller must hold the box's lock.
    pub fn remember(&self) -> crate::Result<()> {
        if self.searches.is_empty() {
            return Ok(());
        }
        let mut searches: Vec<_> = self.searches.values().cloned().collect();
        // Another policy may watch these again.
        let mut earlier = read_record(&self.record).searches;
        earlier.retain(|old| !searches.iter().any(|new| new.is_of(&old.top, &old.patterns)));
        searches.extend(earlier);
        let text = serde_json::to_string(&Record { version: VERSION, searches })?;
        crate::project::replace(&self.record, &text)
    }
}

impl Search {
    fn is_of(&self, top: &str, patterns: &[String]) -> bool {
        self.top == top && self.patterns == patterns
    }

    /// A repository that cannot be searched counts as holding the label.
    fn update(&mut self, git: Option<&Path>, top: &Path) {
        let Some(repository) = self.repository.clone().or_else(|| Repository::at(top)) else {
            return;
        };
        self.repository = Some(repository.clone());
        let stamp = |path: PathBuf| {
            path.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
        };
        let stamps = Some(repository.signs_of_change().map(stamp).to_vec());
        if std::mem::replace(&mut self.stamps, stamps) == self.stamps {
            return;
        }
        let searched =
            git.ok_or(GitError::NotInstalled).and_then(|git| self.find(git, &repository));
        let reason = match searched {
            Ok(None) => return,
            Ok(Some(path)) => format!("{path:?} is committed or staged there"),
            Err(error) => format!("it could not be searched for such files ({error})"),
        };
        self.found = Some(GitObjects { git_folder: lossy(&repository.common), reason });
    }

    /// The path of some labelled file whose content the repository holds.
    fn find(&mut self, git: &Path, repository: &Repository) -> Result<Option<String>, GitError> {
        let globs = globs(&self.patterns);
        let tips = repository.tips(git)?;
        let mut note = |blob: &str, path: &Path| {
            let absolute = repository.top.join(path);
            if absolute.ancestors().any(|path| globs.is_match(path)) {
                self.blobs.entry(blob.into()).or_insert_with(|| lossy(path));
            }
        };
        repository.staged(git, &mut note)?;
        if !tips.is_subset(&self.tips) {
            repository.committed(git, &tips, &self.tips, &mut note)?;
        }
        self.tips = tips;
        let existing = repository.existing(git, self.blobs.keys())?;
        if self.blobs.len() > MAX_BLOBS {
            let kept: BTreeSet<_> = existing.iter().take(MAX_BLOBS).collect();
            self.blobs.retain(|blob, _| kept.contains(blob));
        }
        Ok(existing.iter().filter_map(|blob| self.blobs.get(blob)).min().cloned())
    }
}

/// The tops of the work trees around the label's places, and of those within them that the box can see.
fn work_trees(label: &Label, roots: &[PathBuf]) -> BTreeSet<PathBuf> {
    let mut starts = BTreeSet::new();
    let mut tops = BTreeSet::new();
    for place in &label.places {
        tops.extend(place.ancestors().filter(|it| it.join(".git").exists()).map(PathBuf::from));
        for root in roots {
            if place.starts_with(root) {
                starts.insert(place);
            } else if root.starts_with(place) {
                starts.insert(root);
                tops.extend(root.ancestors().filter(|it| it.join(".git").exists()).map(Into::into));
            }
        }
    }
    let below = starts.into_iter().flat_map(|start| entries_below(start.clone(), MAX_DEPTH + 1));
    let entries = below.filter(|entry| entry.ends_with(".git"));
    tops.extend(entries.filter_map(|entry| entry.parent().map(PathBuf::from)));
    tops
}

/// A pattern also covers all that is below what it matches, so a path is tested with its ancestors.
fn globs(patterns: &[String]) -> GlobSet {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let folder = pattern.strip_suffix("/**").unwrap_or(pattern);
        // The config has refused any pattern that does not compile.
        if let Ok(glob) = GlobBuilder::new(folder).literal_separator(true).build() {
            set.add(glob);
        }
    }
    set.build().unwrap_or_default()
}

fn recall(record: &Path, label: &Label, top: &Path) -> Search {
    let top = lossy(top);
    let known = read_record(record).searches.into_iter().find(|it| it.is_of(&top, &label.patterns));
    known.unwrap_or_else(|| Search { top, patterns: label.patterns.clone(), ..Search::default() })
}

/// Without a record that can be read, every commit is searched again.
fn read_record(path: &Path) -> Record {
    let record = read_text(path).and_then(|text| serde_json::from_str::<Record>(&text).ok());
    record.filter(|record| record.version == VERSION).unwrap_or_default()
}
