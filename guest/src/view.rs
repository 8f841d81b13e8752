//! Implements bashkit's file system on [`crate::files`], with a few virtual paths in
//! `/dev/bulkhead`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bashkit::{DirEntry, FileSystem, FileSystemExt, FileType, Metadata, Result, async_trait};
use bulkhead_proto::lock;
use bulkhead_proto::v1::file_call::Purpose;
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::FileType as Kind;

use crate::files::{Caller, Opened, is_folder, kind, read_whole};
use crate::job::Job;
use crate::poll::write_all;
use crate::{escape, notice};

/// How many files a view keeps open. This is well below a connection's limit, since each shell and
/// utility has a view.
const HELD_FILES: usize = 8;
/// Files that bashkit's utilities and CPython look for unasked.
const PROBED_NAMES: &[&str] = &[".git", ".gitignore", ".ignore", ".rgignore", "__pycache__"];

/// The answer to a read or an append that may have to wait.
pub type Pending<'a> = Pin<Box<dyn Future<Output = io::Result<Vec<u8>>> + Send + 'a>>;

/// How a file's contents are encoded for their reader. Names are always escaped.
#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Bytes,
    Escaped,
    /// With [`escape::encode_each`].
    EachByte,
}

impl Contents {
    pub fn encode(self, bytes: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Bytes => bytes,
            Self::Escaped => escape::encode(&bytes).into_bytes(),
            Self::EachByte => escape::encode_each(&bytes).into_bytes(),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::Bytes => bytes.to_vec(),
            _ => escape::decode(bytes),
        }
    }
}

/// Serves virtual paths, and observes calls on real ones. A method that returns `None` leaves the
/// call to the real files.
pub trait Overlay: Send + Sync {
    fn stat(&self, path: &Path) -> Option<Metadata>;

    fn read(&self, path: &Path) -> Option<io::Result<Vec<u8>>>;

    fn write(&self, _path: &Path, _content: &[u8]) -> Option<io::Result<()>> {
        None
    }

    /// Takes a read, whose `_content` is empty, or an append, before any other method.
    fn step<'a>(&self, _path: &'a Path, _content: &'a [u8]) -> Option<Pending<'a>> {
        None
    }

    /// Receives the content of each real file that is read, and returns what its reader gets.
    fn loaded(&self, _path: &Path, content: Vec<u8>) -> io::Result<Vec<u8>> {
        Ok(content)
    }

    /// Is called before a real folder is made, and may refuse that.
    fn making_folder(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, _path: &Path) -> Option<io::Result<()>> {
        None
    }

    /// Is called after each rename, and after each removal with no `_to`.
    fn moved(&self, _from: &Path, _to: Option<&Path>) {}

    /// Is called with the attributes of each real file that is examined.
    fn observed(&self, _found: &Attributes) {}

    /// Is called with the entries of each folder that is listed, and may refuse that.
    fn listed(&self, _entries: &[DirEntry]) -> io::Result<()> {
        Ok(())
    }
}

pub struct View {
    job: Job,
    contents: Contents,
    overlay: Box<dyn Overlay>,
    /// The files that are kept open, since bashkit appends a chunk at a time and each open is a
    /// decision.
    held: Mutex<HashMap<PathBuf, Opened>>,
    /// The files that the arguments name. It is set only for a program that also looks for files unasked.
    named: OnceLock<Vec<PathBuf>>,
}

impl View {
    pub fn new(job: &Job, contents: Contents, overlay: Box<dyn Overlay>) -> Self {
        Self { job: job.clone(), contents, overlay, held: Mutex::default(), named: OnceLock::new() }
    }

    /// Hides the denials of files that a program looks for unasked, unless `args` name them.
    pub fn hide_probe_denials(&self, args: &[String]) {
        let cwd = PathBuf::from(escape::word(&self.job.cwd));
        let words =
            args.iter().flat_map(|word| [word.as_str()].into_iter().chain(word.split('=').nth(1)));
        self.named.get_or_init(|| words.map(|it| bashkit::normalize_path(&cwd.join(it))).collect());
    }

    /// Closes the held files. It is called whenever a name may have come to mean another file.
    pub fn release(&self) {
        lock(&self.held).clear();
    }

    /// Returns the caller for this path, which hides the denial of a file that the script did not
    /// ask for.
    fn files(&self, path: &Path) -> Caller<'_> {
        let files = self.job.files();
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_unnamed = |named: &Vec<_>| !named.contains(&bashkit::normalize_path(path));
        if (PROBED_NAMES.contains(&name) && self.named.get().is_some_and(is_unnamed))
            || name.starts_with(".bashkit-")
        {
            files.quietly()
        } else {
            files
        }
    }

    /// Examines a path as `lstat` does, since bashkit follows a last link itself.
    fn inspect(&self, path: &Path) -> Result<Metadata> {
        if let Some(found) = self.overlay.stat(path) {
            return Ok(found);
        }
        if stream(path).is_some() {
            return Ok(Metadata::default());
        }
        let searched = self.job.variable("PATH").unwrap_or_default();
        let is_on_search_path = |folder: &str| {
            path.parent() == Some(folder.as_ref()) || Path::new(folder).starts_with(path)
        };
        let files = if searched.split(':').any(is_on_search_path) {
            self.files(path).quietly()
        } else {
            self.files(path)
        };
        let found = to_bashkit_result(files.stat(&escape::path(path), false))?;
        self.overlay.observed(&found);
        Ok(metadata(&found))
    }

    /// Writes or appends to a file, a standard stream or a virtual path.
    fn put(&self, path: &Path, content: &[u8], purpose: Purpose) -> io::Result<()> {
        if let Some(answer) = self.overlay.write(path, content) {
            return answer;
        }
        let bytes = self.contents.decode(content);
        match stream(path) {
            Some(1) => return write_all(&self.job.stdout, &bytes),
            Some(2) => return write_all(&self.job.stderr, &bytes),
            _ => {}
        }
        let mut held = lock(&self.held);
        // An empty append is a redirection's open, which is decided anew.
        let continues_append = purpose == Purpose::Append && !bytes.is_empty();
        let mut file = match held.remove(path).filter(|file| continues_append && !file.is_stale()) {
            Some(file) => file,
            None => self.files(path).open(&escape::path(path), purpose, 0o666)?,
        };
        file.write_all(&bytes)?;
        // A file that was written whole is done, and may be run next.
        if purpose == Purpose::Append || bytes.is_empty() {
            if held.len() >= HELD_FILES {
                held.clear();
            }
            held.insert(path.to_owned(), file);
        }
        Ok(())
    }
}

/// Returns the number of the standard stream that a path names. Python's prelude has names of its
/// own, which bashkit does not buffer.
pub fn stream(path: &Path) -> Option<u8> {
    match path.to_str()? {
        "/dev/stdin" | "/dev/fd/0" => Some(0),
        "/dev/stdout" | "/dev/fd/1" | "/dev/bulkhead/1" => Some(1),
        "/dev/stderr" | "/dev/fd/2" | "/dev/bulkhead/2" => Some(2),
        _ => None,
    }
}

/// Returns the descriptor that a path such as `/dev/stdin` or `/dev/fd/3` names.
pub fn descriptor(path: &str) -> Option<i32> {
    stream(path.as_ref()).map(i32::from).or(crate::files::substitution(path.as_ref()))
}

fn metadata(found: &Attributes) -> Metadata {
    let seconds = Duration::from_secs(found.modified_seconds.unsigned_abs());
    let modified = if found.modified_seconds < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    let fraction = Duration::from_nanos(found.modified_nanoseconds.into());
    let modified = modified.and_then(|time| time.checked_add(fraction)).unwrap_or(UNIX_EPOCH);
    let file_type = match kind(found) {
        Kind::RegularFile => FileType::File,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        _ => FileType::Fifo,
    };
    Metadata { file_type, size: found.size, mode: found.mode & 0o7777, modified, created: modified }
}

/// Rewords an error as `strerror` does, since bashkit prints its text as it is.
fn to_bashkit_result<T>(result: io::Result<T>) -> Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), notice::reason(&error)).into())
}

impl FileSystemExt for View {}

#[async_trait]
impl FileSystem for View {
    async fn read_file(&self, path: &Path) -> Result<Vec<u8>> {
        if let Some(answer) = self.overlay.step(path, &[]) {
            return to_bashkit_result(answer.await);
        }
        if let Some(answer) = self.overlay.read(path) {
            return to_bashkit_result(answer);
        }
        let bytes = match stream(path) {
            Some(0) => read_whole(self.job.input()),
            _ => self
                .files(path)
                .read(&escape::path(path))
                .and_then(|it| self.overlay.loaded(path, it)),
        };
        Ok(self.contents.encode(to_bashkit_result(bytes)?))
    }

    async fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        to_bashkit_result(self.put(path, content, Purpose::Replace))
    }

    async fn append_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        if let Some(answer) = self.overlay.step(path, content) {
            return to_bashkit_result(answer.await.map(drop));
        }
        to_bashkit_result(self.put(path, content, Purpose::Append))
    }

    async fn mkdir(&self, path: &Path, recursive: bool) -> Result<()> {
        to_bashkit_result(self.overlay.making_folder(path))?;
        to_bashkit_result(if recursive {
            self.files(path).make_folders(&escape::path(path))
        } else {
            self.files(path).make_folder(&escape::path(path), 0o777)
        })
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        if let Some(answer) = self.overlay.remove(path) {
            return to_bashkit_result(answer);
        }
        self.release();
        let files = self.files(path);
        let path = escape::path(path);
        to_bashkit_result(if recursive {
            files.remove_tree(&path)
        } else if is_folder(&to_bashkit_result(files.stat(&path, false))?) {
            files.remove_folder(&path)
        } else {
            files.remove_file(&path)
        })?;
        self.overlay.moved(&path, None);
        Ok(())
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.inspect(path)
    }

    async fn read_dir(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let entries = to_bashkit_result(self.files(path).list(&escape::path(path)))?;
        let entry =
            |(name, found)| DirEntry { name: escape::word(name), metadata: metadata(&found) };
        let entries: Vec<_> = entries.into_iter().map(entry).collect();
        to_bashkit_result(self.overlay.listed(&entries))?;
        Ok(entries)
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        Ok(self.inspect(path).is_ok())
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.release();
        let files = self.files(to);
        let from = escape::path(from);
        let to = escape::path(to);
        to_bashkit_result(files.rename(&from, &to))?;
        self.overlay.moved(&from, Some(&to));
        Ok(())
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let files = self.files(to);
        let from = escape::path(from);
        let to = escape::path(to);
        to_bashkit_result(
            files.stat(&from, true).and_then(|found| files.copy_file(&from, &to, found.mode)),
        )
    }

    async fn symlink(&self, target: &Path, link: &Path) -> Result<()> {
        to_bashkit_result(self.files(link).symlink(&escape::path(target), &escape::path(link)))
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        Ok(escape::word(to_bashkit_result(self.files(path).read_link(&escape::path(path)))?).into())
    }

    async fn chmod(&self, path: &Path, mode: u32) -> Result<()> {
        to_bashkit_result(self.files(path).set_mode(&escape::path(path), mode))
    }

    async fn set_modified_time(&self, path: &Path, time: SystemTime) -> Result<()> {
        let (seconds, nanoseconds) = match time.duration_since(UNIX_EPOCH) {
            Ok(since) => (since.as_secs() as i64, since.subsec_nanos()),
            Err(before) => (0i64.saturating_sub_unsigned(before.duration().as_secs()), 0),
        };
        to_bashkit_result(self.files(path).set_time(&escape::path(path), seconds, nanoseconds))
    }
}
