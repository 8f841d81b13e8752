//! Remembers what the user's own commits have had at the paths that need review.
//!
//! A commit is the user's own if it appeared while no box of the repository was running. So a start reads the new
//! commits, and an end only notes that they are no longer new. After a crash, or beside another box, a start does the
//! same as an end.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bulkhead_config::{Config, HostEnv};
use bulkhead_policy_schema::label_globs;
use bulkhead_preset::plumbing::{Blob, GitError, Repository};
use bulkhead_proto::text::{as_text, bytes, hex};
use bulkhead_proto::v1::review_question::{Change, Content};
use bulkhead_substitutes::unreviewed::leads_in;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use crate::strays::Unguarded;

/// In the operator's state folder, since every box of a repository shares its record.
const FOLDER: &str = "commits";
const VERSION: u32 = 1;
/// Content from older commits, or beyond this many versions, is held like any other.
const MAX_COMMITS: usize = 2000;
const MAX_PUSHED: usize = 10_000;
const MAX_UNGUARDED: usize = 64;
const MAX_VERSIONS: usize = 50_000;
const MAX_COMPARED_BYTES: u64 = 16 << 20;

pub(crate) struct OwnCommits {
    git: PathBuf,
    workspace: PathBuf,
    /// The record's path, without an ending.
    place: PathBuf,
    /// Each running box holds a shared lock on it.
    running: File,
    /// Of the labels that `@review` rules name.
    patterns: Vec<String>,
    versions: BTreeMap<String, BTreeSet<String>>,
    pub box_remotes: BTreeSet<String>,
    pub unguarded: Unguarded,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    /// A box may have made commits that `repositories` lacks.
    is_open: bool,
    /// By git folder.
    repositories: BTreeMap<String, Seen>,
    /// By path from a repository's top, each `<mode> <blob>` that it has had.
    versions: BTreeMap<String, BTreeSet<String>>,
    /// The other blobs that a box has left in the index at such a path. The user may commit one without seeing it.
    staged_by_a_box: BTreeSet<String>,
    /// The names of the remotes that a box has added.
    box_remotes: BTreeSet<String>,
    /// The latest tips that a box has pushed. They come back when the user fetches.
    #[serde(default)]
    pushed: Vec<String>,
    /// The folders in which runs could write git's files with no review, with the latest last.
    #[serde(default)]
    unguarded: Unguarded,
}

/// Where a running box notes what it pushes.
pub struct PushedCommits(PathBuf);

#[derive(Default, Serialize, Deserialize)]
struct Seen {
    tips: BTreeSet<String>,
    /// `Repository::stamps` from before the tips were read.
    stamps: Vec<Option<(u64, i64, i64)>>,
}

impl PushedCommits {
    pub fn note(&self, tips: &[String]) -> Result<(), GitError> {
        let is_an_id =
            |id: &&String| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let add = |Record { pushed, .. }: &mut Record| {
            pushed.retain(|id| !tips.contains(id));
            pushed.extend(tips.iter().filter(is_an_id).cloned());
            pushed.drain(..pushed.len().saturating_sub(MAX_PUSHED));
            Ok(())
        };
        update(&self.0, add).map(drop)
    }
}

impl OwnCommits {
    pub fn open(config: &Config, host_env: &HostEnv, git: &Path) -> Result<Self, GitError> {
        let folder = host_env.state_home.join(FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let place = place_in(&folder, &config.workspace);
        let mut this = Self {
            git: git.into(),
            workspace: config.workspace.clone(),
            running: File::create(place.with_extension("running"))?,
            place,
            patterns: reviewed_patterns(config),
            versions: BTreeMap::new(),
            box_remotes: BTreeSet::new(),
            unguarded: Vec::new(),
        };
        let record = update(&this.place, |record| {
            let are_the_users = !std::mem::replace(&mut record.is_open, true);
            let (now, ever) = (bulkhead_preset::unguarded_patterns(config), &mut record.unguarded);
            ever.retain(|it| !now.contains(it));
            ever.extend(now);
            ever.drain(..ever.len().saturating_sub(MAX_UNGUARDED));
            this.running.lock_shared()?;
            this.catch_up(record, are_the_users)
        })?;
        this.versions = record.versions;
        this.box_remotes = record.box_remotes;
        this.unguarded = record.unguarded;
        Ok(this)
    }

    /// By git folder, the paths among packages and cargo's output in the commits that have appeared during the run. A
    /// repository for which that is not known is left out. Call it before `close`.
    pub fn new_unreviewed_paths(&self, deadline: Instant) -> BTreeMap<PathBuf, BTreeSet<PathBuf>> {
        let record = update(&self.place, |_| Ok(())).unwrap_or_default();
        let search = |repository: Repository| {
            let timeout = deadline.saturating_duration_since(Instant::now()) / 2;
            let repository = Repository { timeout, ..repository };
            let seen = record.repositories.get(&as_text(&repository.common))?;
            let mut paths = BTreeSet::new();
            if seen.stamps != repository.stamps() {
                let range = [&repository.tips(&self.git).ok()?, &seen.tips];
                let mut note = |_: Option<Blob<'_>>, _: Option<Blob<'_>>, path: &Path| {
                    paths.extend(leads_in(&bytes(path)).then(|| path.to_path_buf()))
                };
                repository.changes(&self.git, range, MAX_COMMITS, &mut note).ok()?;
            }
            Some((repository.common, paths))
        };
        self.repositories().into_iter().filter_map(search).collect()
    }

    /// Returns the files whose staged content is new, and neither the user's nor on the host.
    pub fn close(self) -> Result<Vec<PathBuf>, GitError> {
        // The box may have put another repository in the project's place, which has a record of its own.
        let place = place_in(self.place.parent().unwrap_or(&self.place), &self.workspace);
        if place != self.place {
            update(&place, |record| self.catch_up(record, false))?;
        }
        let mut unseen = Vec::new();
        update(&self.place, |record| {
            unseen = self.note_staged(record)?;
            self.catch_up(record, false)?;
            self.running.unlock()?;
            record.is_open = self.running.try_lock().is_err();
            Ok(self.running.unlock()?)
        })?;
        Ok(unseen)
    }

    pub fn pushed(&self) -> PushedCommits {
        PushedCommits(self.place.clone())
    }

    pub fn note_box_remotes(&mut self, names: &BTreeSet<String>) -> Result<(), GitError> {
        if !names.is_subset(&self.box_remotes) {
            let add = |record: &mut Record| {
                record.box_remotes.extend(names.iter().cloned());
                Ok(())
            };
            self.box_remotes = update(&self.place, add)?.box_remotes;
        }
        Ok(())
    }

    fn repositories(&self) -> Vec<Repository> {
        repositories_of(&self.workspace)
    }

    fn note_staged(&self, record: &mut Record) -> Result<Vec<PathBuf>, GitError> {
        let mut unseen = Vec::new();
        for repository in self.repositories() {
            // The stamps include the index's.
            if record
                .repositories
                .get(&as_text(&repository.common))
                .is_some_and(|it| it.stamps == repository.stamps())
            {
                continue;
            }
            let globs = label_globs(&self.patterns).unwrap_or_default();
            repository.staged(&self.git, &mut |id, path| {
                let file = repository.top.join(path);
                let is_the_users = || {
                    record
                        .versions
                        .get(&as_text(path))
                        .into_iter()
                        .flatten()
                        .any(|it| it.ends_with(id))
                };
                if globs.is_match(&file)
                    && !is_the_users()
                    && !has_blob(&file, id)
                    && record.staged_by_a_box.len() < MAX_VERSIONS
                    && record.staged_by_a_box.insert(id.into())
                {
                    unseen.push(file);
                }
            })?;
        }
        Ok(unseen)
    }

    /// Whether the change leaves what an own commit had there. A deletion counts if git makes it, as in a checkout.
    pub fn has(&self, path: &Path, change: &Change) -> bool {
        let top =
            path.ancestors().skip(1).find(|folder| folder.join(".git").symlink_metadata().is_ok());
        let known = top.and_then(|top| self.versions.get(&as_text(path.strip_prefix(top).ok()?)));
        let is_known = |content: &Option<Content>| {
            known
                .zip(content.as_ref())
                .is_some_and(|(known, it)| versions_of(it).iter().any(|it| known.contains(it)))
        };
        let is_a_deletion = change.after.as_ref().is_some_and(|after| after.data.is_none());
        if is_a_deletion {
            change.is_by_git && is_known(&change.before)
        } else {
            is_known(&change.after)
        }
    }

    /// Notes each repository's tips. If the new commits are the user's, it first takes their versions.
    fn catch_up(&self, record: &mut Record, are_the_users: bool) -> Result<(), GitError> {
        for repository in self.repositories() {
            let key = as_text(&repository.common);
            let stamps = repository.stamps();
            let seen = record.repositories.get(&key);
            // A box can add a tip without changing a stamp.
            if are_the_users && seen.is_some_and(|seen| seen.stamps == stamps) {
                continue;
            }
            let tips = repository.tips(&self.git)?;
            let searched = seen.map(|seen| seen.tips.clone());
            if are_the_users && searched.as_ref().is_none_or(|searched| !tips.is_subset(searched)) {
                self.search(&repository, &tips, searched.as_ref(), record);
            }
            record.repositories.insert(key, Seen { tips, stamps });
        }
        Ok(())
    }

    /// What a failure of git leaves unknown is held.
    fn search(
        &self,
        repository: &Repository,
        tips: &BTreeSet<String>,
        searched: Option<&BTreeSet<String>>,
        Record { versions, staged_by_a_box, pushed, .. }: &mut Record,
    ) {
        let globs = label_globs(&self.patterns).unwrap_or_default();
        let mut count: usize = versions.values().map(BTreeSet::len).sum();
        let mut note = |Blob { mode, id }: Blob<'_>, path: &Path| {
            let file = repository.top.join(path);
            if count < MAX_VERSIONS
                && globs.is_match(&file)
                && (!staged_by_a_box.contains(id) || has_blob(&file, id))
            {
                count += usize::from(
                    versions.entry(as_text(path)).or_default().insert(format!("{mode} {id}")),
                );
            }
        };
        // What a new commit has replaced or kept may be a box's, unless no box has run yet.
        let is_first = searched.is_none();
        if is_first {
            let _ = repository.checked_out(&self.git, &mut note);
        }
        let left_out = searched.into_iter().flatten().chain(&*pushed).cloned().collect();
        let _ =
            repository.changes(&self.git, [tips, &left_out], MAX_COMMITS, &mut |old, new, path| {
                old.filter(|_| is_first).into_iter().chain(new).for_each(|blob| note(blob, path))
            });
    }
}

/// The project's repository and its submodules.
pub(crate) fn repositories_of(workspace: &Path) -> Vec<Repository> {
    let main = Repository::around(workspace);
    main.map(|main| [main.submodules(), vec![main]].concat()).unwrap_or_default()
}

/// The path of a project's record, without an ending.
fn place_in(folder: &Path, workspace: &Path) -> PathBuf {
    let common =
        Repository::around(workspace).map_or_else(|| workspace.join(".git"), |it| it.common);
    folder.join(bulkhead_config::folder_name("git", &common))
}

/// Changes a stored record, and returns it. One that cannot be read trusts no commit that exists.
fn update(
    place: &Path,
    change: impl FnOnce(&mut Record) -> Result<(), GitError>,
) -> Result<Record, GitError> {
    let lock = File::create(place.with_extension("lock"))?;
    lock.lock()?;
    let path = place.with_extension("json");
    let mut record = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Record::default(),
        bytes => {
            let record =
                serde_json::from_slice::<Record>(&bytes?).ok().filter(|it| it.version == VERSION);
            record.unwrap_or(Record { is_open: true, ..Record::default() })
        }
    };
    // Even after a failure, the record must say that a box has started.
    let changed = change(&mut record);
    record.version = VERSION;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(&serde_json::to_vec(&record).map_err(io::Error::from)?)?;
    file.persist(&path).map_err(io::Error::from)?;
    changed.map(|()| record)
}

/// Whether the host's file has this content.
fn has_blob(file: &Path, id: &str) -> bool {
    let is_small =
        file.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_COMPARED_BYTES);
    let data = if is_small { fs::read(file).ok() } else { file.read_link().ok().map(bytes) };
    versions_of(&Content { data, mode: 0 }).iter().any(|version| version.ends_with(id))
}

/// The patterns of the labels that a `@review` rule names. A label after its first `unless` is an exception.
/// `.gitmodules` is among them, since it names remotes.
fn reviewed_patterns(config: &Config) -> Vec<String> {
    let policy = config.rules();
    let rules = policy
        .split("@review")
        .skip(1)
        .map(|rest| rest.split_once(";\n").map_or(rest, |(rule, _)| rule));
    let rules: Vec<_> = rules.collect();
    let conditions: Vec<_> =
        rules.iter().map(|rule| rule.split("unless").next().unwrap_or(rule)).collect();
    let is_named =
        |name: &str| conditions.iter().any(|text| text.contains(&format!("labels.{name}")));
    config
        .labels
        .iter()
        .filter(|label| is_named(&label.name))
        .flat_map(|label| label.patterns.clone())
        .chain(["/**/.gitmodules".into()])
        .collect()
}

/// Each `<mode> <blob>` that git may have for a file: under either hash, and with either line end.
fn versions_of(Content { data, mode }: &Content) -> Vec<String> {
    let Some(data) = data else { return Vec::new() };
    let mode = if mode & 0o111 == 0 { "100644" } else { "100755" };
    let lines = data.split_inclusive(|byte| *byte == b'\n');
    let with_lf =
        lines.flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |text| [text, b"\n"]));
    let with_lf = with_lf.collect::<Vec<_>>().concat();
    let mut versions = Vec::new();
    for data in [data, &with_lf] {
        let object = [format!("blob {}\0", data.len()).as_bytes(), data].concat();
        let hashes = [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256].map(|hash| digest::digest(hash, &object));
        versions.extend(hashes.map(|hash| format!("{mode} {}", hex(hash))));
    }
    versions
}
