//! What a descriptor of the shell leads to.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bulkhead_proto::lock;
use bulkhead_proto::v1::file_call::Purpose;
use bulkhead_proto::v1::file_reply::Attributes;
use rustix::fs::FileType;
use rustix::io::Errno;
use tokio::sync::oneshot;

use crate::files::{Opened, WHOLE_BYTES, attributes, read_whole};
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::poll::write_all;

/// An empty pipe takes this much without a reader.
const PIPE_BYTES: usize = 4096;

pub enum Stream {
    /// A stream of the shell's job, or a file that is not governed.
    Local(Arc<File>),
    /// `/dev/null`, or a pipe whose other end this shell may serve.
    Shared(Arc<File>),
    /// A governed file that is open for writing, and its path.
    Output(Mutex<Opened>, PathBuf),
    /// A governed file that is open for reading. A program needs a descriptor, and commands must
    /// share a position, so they read a copy that is extended before each of them.
    Input(Mutex<Opened>, Arc<File>),
    Capture(Capture),
}

/// Collects output, and hands it over when the last descriptor is closed.
pub struct Capture {
    bytes: Mutex<Vec<u8>>,
    done: Option<oneshot::Sender<Vec<u8>>>,
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            let _ = done.send(std::mem::take(&mut lock(&self.bytes)));
        }
    }
}

impl Stream {
    pub fn null() -> io::Result<Arc<Self>> {
        let file = File::options().read(true).write(true).open("/dev/null")?;
        Ok(Arc::new(Self::Shared(file.into())))
    }

    /// Returns the reading end, then the writing end.
    pub fn pipe() -> io::Result<(Arc<Self>, Arc<Self>)> {
        let end = |end: OwnedFd| Arc::new(Self::Shared(File::from(end).into()));
        let (reader, writer) = io::pipe()?;
        Ok((end(reader.into()), end(writer.into())))
    }

    pub fn capture() -> (Arc<Self>, oneshot::Receiver<Vec<u8>>) {
        let (done, captured) = oneshot::channel();
        (Arc::new(Self::Capture(Capture { bytes: Mutex::default(), done: Some(done) })), captured)
    }

    /// Makes an input that holds these bytes.
    pub fn of(bytes: &[u8]) -> io::Result<Arc<Self>> {
        let file = if bytes.len() <= PIPE_BYTES {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(bytes)?;
            OwnedFd::from(reader).into()
        } else {
            let mut file = tempfile::tempfile()?;
            file.write_all(bytes)?;
            file.rewind()?;
            file
        };
        Ok(Arc::new(Self::Local(file.into())))
    }

    /// Opens a redirection's target. It waits if that is a named pipe.
    pub fn open(job: &Job, path: PathBuf, purpose: Purpose, umask: u32) -> io::Result<Arc<Self>> {
        job.process.files.make_room();
        Ok(Arc::new(match job.files().with_umask(umask).open(&path, purpose, 0o666)? {
            Opened::Local(file) if file.metadata()?.is_file() => Self::Local(file.into()),
            Opened::Local(file) => Self::Shared(file.into()),
            opened if purpose == Purpose::Read => {
                Self::Input(opened.into(), tempfile::tempfile()?.into())
            }
            opened => Self::Output(opened.into(), path),
        }))
    }

    /// Returns the file that a command reads.
    pub fn reader(&self) -> io::Result<Arc<File>> {
        match self {
            Self::Local(file) | Self::Shared(file) => Ok(file.clone()),
            Self::Input(source, copy) => {
                let mut source = lock(source);
                // All that the file held was copied before the checkpoint went.
                if !(source.is_stale() && copy.metadata()?.len() > 0) {
                    copy.write_all_at(&read_whole(&mut *source)?, copy.metadata()?.len())?;
                }
                Ok(copy.clone())
            }
            Self::Output(..) | Self::Capture(_) => Err(Errno::BADF.into()),
        }
    }

    /// Describes it for `test`. Of a governed file, only the kind is known.
    pub fn attributes(&self) -> Attributes {
        let of_kind =
            |kind: FileType| Attributes { mode: kind.as_raw_mode() as _, ..Attributes::default() };
        match self {
            Self::Output(..) => of_kind(FileType::RegularFile),
            Self::Capture(_) => of_kind(FileType::Fifo),
            _ => self.reader().and_then(|it| it.metadata()).map(attributes).unwrap_or_default(),
        }
    }

    pub async fn write(&self, job: &Job, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Local(file) => write_all(file, bytes),
            // The reader may need this thread.
            Self::Shared(file) => {
                let (file, bytes) = (file.clone(), bytes.to_vec());
                tokio::task::spawn_blocking(move || write_all(&file, &bytes)).await?
            }
            Self::Output(file, path) => {
                let mut file = lock(file);
                if file.is_stale() {
                    *file = job.files().open(path, Purpose::Append, 0o666)?;
                }
                file.write_all(bytes)
            }
            Self::Input(..) => Err(Errno::BADF.into()),
            Self::Capture(capture) => {
                let mut held = lock(&capture.bytes);
                if (held.len() + bytes.len()) as u64 > WHOLE_BYTES {
                    let error = unsupported("capturing over 1 GiB of output");
                    notice::say(&error.to_string());
                    return Err(error);
                }
                held.extend_from_slice(bytes);
                Ok(())
            }
        }
    }
}
