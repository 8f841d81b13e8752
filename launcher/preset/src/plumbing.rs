//! Reads a repository with git's plumbing commands.
//!
//! Git runs with the operator's rights on a repository that a box may have written. So it gets no variable of the
//! operator's, and every setting by which these commands could start a program or reach a remote is overridden.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use bulkhead_proto::text::as_text;

use crate::host_files::{children, read_text};

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_WATCHED_PATHS: usize = 10_000;
const OVERRIDES: [&str; 3] =
    ["core.fsmonitor=false", "core.hooksPath=/dev/null", "protocol.allow=never"];
const VARIABLES: [(&str, &str); 7] = [
    ("PATH", "/usr/bin:/bin"),
    ("GIT_ALLOW_PROTOCOL", "none"),
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_GRAFT_FILE", "/dev/null"),
    ("GIT_NO_LAZY_FETCH", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_OPTIONAL_LOCKS", "0"),
];

#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("git is not on PATH")]
    NotInstalled,
    #[error("`git {0}` failed")]
    Failed(&'static str),
    #[error("`git {0}` took too long")]
    TimedOut(&'static str),
    #[error("git could not be run: {0}")]
    Io(#[from] io::Error),
}

#[derive(Clone)]
pub struct Repository {
    /// The top of the work tree, which need not exist.
    pub top: PathBuf,
    /// The work tree's own git folder.
    pub own: PathBuf,
    /// The git folder that holds the objects, which all work trees share.
    pub common: PathBuf,
    /// How long each command may take.
    pub timeout: Duration,
}

/// One side of a change that a commit has made.
#[derive(Clone, Copy)]
pub struct Blob<'a> {
    /// In octal, as git writes it.
    pub mode: &'a str,
    pub id: &'a str,
}

impl Repository {
    /// Opens the repository whose work tree is `top`. Returns `None` if its `.git` leads to no
    /// folder of objects.
    pub fn at(top: &Path) -> Option<Self> {
        let (own, common) = crate::git::folders_of(top)?;
        Some(Self { top: top.into(), own, common, timeout: TIMEOUT })
    }

    /// The innermost repository whose work tree has this path.
    pub fn around(path: &Path) -> Option<Self> {
        Self::at(path.ancestors().find(|folder| folder.join(".git").symlink_metadata().is_ok())?)
    }

    /// Has git parse the text of a config, without its includes. A key without a value is true.
    pub fn parse_config(
        git: &Path,
        text: &[u8],
        timeout: Duration,
    ) -> Result<Vec<(String, String)>, GitError> {
        let nowhere = Self { top: "/".into(), own: "/".into(), common: "/".into(), timeout };
        let options = ["--file", "-", "--no-includes", "--null", "--list"];
        let mut entries = Vec::new();
        for entry in
            BufReader::new(nowhere.run(git, "config", &options, file_with(text)?)?).split(0)
        {
            let entry = as_text(OsStr::from_bytes(&entry?));
            let (key, value) = entry.split_once('\n').unwrap_or((&entry, "true"));
            entries.push((key.into(), value.into()));
        }
        Ok(entries)
    }

    /// Returns the submodules, whose objects stay in the git folder even when they are not
    /// checked out. A submodule's name is taken as its path.
    pub fn submodules(&self) -> Vec<Self> {
        let submodule = |folder: PathBuf| {
            let name = as_text(folder.strip_prefix(self.common.join("modules")).ok()?);
            let top = self.top.join(name.replace("/modules/", "/"));
            Some(Self { top, own: folder.clone(), common: folder, timeout: self.timeout })
        };
        crate::git::submodules(&self.common).into_iter().filter_map(submodule).collect()
    }

    /// Returns paths of which git changes at least one when it stages, commits, stashes, fetches
    /// or is pushed to.
    fn watched_paths(&self) -> Vec<PathBuf> {
        let mut watched = Vec::new();
        for own in children(&self.common.join("worktrees")).iter().chain([&self.common, &self.own])
        {
            watched.extend(["HEAD", "index", "logs/HEAD"].map(|name| own.join(name)));
        }
        watched.extend(["objects/pack", "packed-refs", "reftable"].map(|it| self.common.join(it)));
        let mut folders = vec![self.common.join("refs")];
        while let Some(folder) = folders.pop()
            && watched.len() < MAX_WATCHED_PATHS
        {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.extend(below.map(|entry| entry.path()));
            watched.push(folder);
        }
        watched
    }

    /// The commits whose parents a shallow clone lacks.
    pub fn shallow(&self) -> String {
        read_text(&self.common.join("shallow")).unwrap_or_default()
    }

    /// The id that each file's content would have as a blob.
    pub fn hash(&self, git: &Path, files: &[&str]) -> Result<Vec<String>, GitError> {
        let options = ["--no-filters", "--stdin-paths"];
        let output = self.run(git, "hash-object", &options, input(files)?)?;
        Ok(BufReader::new(output).lines().collect::<Result<_, _>>()?)
    }

    /// The commits that a ref or a reflog names.
    pub fn tips(&self, git: &Path) -> Result<BTreeSet<String>, GitError> {
        let options = ["--no-walk", "--all", "--reflog"];
        let output = self.run(git, "rev-list", &options, input([""; 0])?)?;
        Ok(BufReader::new(output).lines().collect::<Result<_, _>>()?)
    }

    /// The inode and change time of each of the `watched_paths`.
    pub fn stamps(&self) -> Vec<Option<(u64, i64, i64)>> {
        let stamp =
            |path: &PathBuf| path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        self.watched_paths().iter().map(stamp).collect()
    }

    /// Calls `note` with each blob of the index and its path.
    pub fn staged(&self, git: &Path, note: &mut impl FnMut(&str, &Path)) -> Result<(), GitError> {
        let output = self.run(git, "ls-files", &["--stage", "-z"], input([""; 0])?)?;
        for entry in BufReader::new(output).split(0) {
            // Each is `<mode> <blob> <stage>`, a tab and the path.
            let entry = entry?;
            let mut parts = entry.splitn(2, |byte| *byte == b'\t');
            if let (Some(head), Some(path)) = (parts.next(), parts.next()) {
                note(word(head, 1), Path::new(OsStr::from_bytes(path)));
            }
        }
        Ok(())
    }

    /// Calls `note` with each path that is in the index or not ignored. A repository in the work tree is one path.
    /// `ignored` is the text of the user's own ignore file.
    pub fn addable(
        &self,
        git: &Path,
        ignored: &str,
        note: &mut impl FnMut(&Path),
    ) -> Result<(), GitError> {
        // Git reads it from this default place only if the repository's config names no other, as with the user's own.
        let settings = tempfile::tempdir()?;
        std::fs::create_dir(settings.path().join("git"))?;
        std::fs::write(settings.path().join("git/ignore"), ignored)?;
        let mut command = Command::new(git);
        command.env_clear().env("XDG_CONFIG_HOME", settings.path());
        let options = ["--cached", "--others", "--exclude-standard", "-z"];
        let output = self.run_in(&self.top, &mut command, "ls-files", &options, input([""; 0])?)?;
        for path in BufReader::new(output).split(0) {
            let path = path?;
            note(Path::new(OsStr::from_bytes(path.strip_suffix(b"/").unwrap_or(&path))));
        }
        Ok(())
    }

    /// Calls `note` with each blob and path that a commit has added or changed, for the commits
    /// that are reachable from `tips` and not from `searched`.
    pub fn committed(
        &self,
        git: &Path,
        tips: &BTreeSet<String>,
        searched: &BTreeSet<String>,
        note: &mut impl FnMut(&str, &Path),
    ) -> Result<(), GitError> {
        self.changes(git, [tips, searched], usize::MAX, &mut |_, new, path| {
            if let Some(new) = new {
                note(new.id, path);
            }
        })
    }

    /// The same with each path's old and new blob, for no more than the newest `max_commits`.
    pub fn changes(
        &self,
        git: &Path,
        [tips, searched]: [&BTreeSet<String>; 2],
        max_commits: usize,
        note: &mut impl FnMut(Option<Blob<'_>>, Option<Blob<'_>>, &Path),
    ) -> Result<(), GitError> {
        let range = tips.iter().cloned().chain(searched.iter().map(|tip| format!("^{tip}")));
        let limit = format!("--max-count={}", i32::try_from(max_commits).unwrap_or(-1));
        let commits =
            self.run(git, "rev-list", &[&limit, "--ignore-missing", "--stdin"], input(range)?)?;
        let options = ["--stdin", "--root", "-m", "-r", "-z", "--no-commit-id", "--no-renames"];
        let mut fields = BufReader::new(self.run(git, "diff-tree", &options, commits)?).split(0);
        // Each is `:<old mode> <new mode> <old blob> <new blob> <status>`, and then the path.
        while let (Some(head), Some(path)) = (fields.next(), fields.next()) {
            let head = head?;
            let blob = |side: usize, absent: &str| {
                let mode = word(&head, side).trim_start_matches(':');
                (word(&head, 4) != absent).then(|| Blob { mode, id: word(&head, side + 2) })
            };
            note(blob(0, "A"), blob(1, "D"), Path::new(OsStr::from_bytes(&path?)));
        }
        Ok(())
    }

    /// Calls `note` with each blob of the current commit.
    pub fn checked_out(
        &self,
        git: &Path,
        note: &mut impl FnMut(Blob<'_>, &Path),
    ) -> Result<(), GitError> {
        let output =
            self.run(git, "ls-tree", &["-r", "-z", "--full-tree", "HEAD"], input([""; 0])?)?;
        for entry in BufReader::new(output).split(0) {
            // Each is `<mode> <type> <blob>`, a tab and the path.
            let entry = entry?;
            let mut parts = entry.splitn(2, |byte| *byte == b'\t');
            if let (Some(head), Some(path)) = (parts.next(), parts.next()) {
                note(
                    Blob { mode: word(head, 0), id: word(head, 2) },
                    Path::new(OsStr::from_bytes(path)),
                );
            }
        }
        Ok(())
    }

    /// The newest commits that are reachable from `tips` and not from `known`, as `cat-file --batch` prints them. All of
    /// those are ids in hexadecimal.
    pub fn commits(&self, git: &Path, tips: &[String], known: &str) -> Result<File, GitError> {
        let range = tips.iter().cloned().chain([format!("^{known}")]);
        let options = ["--max-count=100000", "--ignore-missing", "--stdin"];
        let ids = self.run(git, "rev-list", &options, input(range)?)?;
        self.run(git, "cat-file", &["--batch", "--buffer"], ids)
    }

    /// The content that the index has for a path below the top. It fails if there is none.
    pub fn staged_content(&self, git: &Path, path: &Path) -> Result<File, GitError> {
        let path = path.to_str().ok_or(GitError::Failed("cat-file"))?;
        self.run(git, "cat-file", &["blob", &format!(":0:{path}")], input([""; 0])?)
    }

    /// Those of the blobs that the repository has. An empty one, such as a `.gitkeep`, holds no data and is left out.
    pub fn existing<'a>(
        &self,
        git: &Path,
        blobs: impl ExactSizeIterator<Item = &'a String>,
    ) -> Result<Vec<String>, GitError> {
        if blobs.len() == 0 {
            return Ok(Vec::new());
        }
        let options = ["--batch-check=%(objectname) %(objecttype) %(objectsize)", "--buffer"];
        let output = self.run(git, "cat-file", &options, input(blobs)?)?;
        let lines = BufReader::new(output).lines().collect::<Result<Vec<_>, _>>()?;
        let found = lines.iter().filter_map(|line| line.split_once(" blob "));
        Ok(found.filter(|(_, size)| *size != "0").map(|(blob, _)| blob.into()).collect())
    }

    /// Runs a git command that does not read the work tree, for which the git folder then stands in.
    fn run(
        &self,
        git: &Path,
        verb: &'static str,
        options: &[&str],
        input: File,
    ) -> Result<File, GitError> {
        self.run_in(&self.own, Command::new(git).env_clear(), verb, options, input)
    }

    /// Its input and output are temporary files, so that a full pipe cannot block either side.
    fn run_in(
        &self,
        work_tree: &Path,
        command: &mut Command,
        verb: &'static str,
        options: &[&str],
        input: File,
    ) -> Result<File, GitError> {
        let mut output = tempfile::tempfile()?;
        command.envs(VARIABLES).current_dir(work_tree);
        command.args(OVERRIDES.iter().flat_map(|setting| ["-c", setting]));
        command.arg("--git-dir").arg(&self.own).arg("--work-tree").arg(work_tree);
        command.args(["--no-pager", verb]).args(options);
        command.stdin(input).stdout(output.try_clone()?).stderr(std::process::Stdio::null());
        let mut child = command.spawn()?;
        let deadline = Instant::now() + self.timeout;
        loop {
            match child.try_wait()? {
                Some(status) if status.success() => break,
                Some(_) => return Err(GitError::Failed(verb)),
                None if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
                None => {
                    child.kill()?;
                    child.wait()?;
                    return Err(GitError::TimedOut(verb));
                }
            }
        }
        output.rewind()?;
        Ok(output)
    }
}

fn input(lines: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<File> {
    let text: String = lines.into_iter().map(|line| format!("{}\n", line.as_ref())).collect();
    file_with(text.as_bytes())
}

pub fn file_with(bytes: &[u8]) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn word(head: &[u8], index: usize) -> &str {
    let word = head.split(|byte| *byte == b' ').nth(index).unwrap_or_default();
    str::from_utf8(word).unwrap_or_default()
}
