//! Runs bashkit's CPython on the same files as the shell.
//!
//! bashkit gives Python all of its input first and takes its output last. So `prelude.py` moves the
//! streams to virtual paths that are served here, and then runs the command line.

mod databases;
mod gateway;
mod written;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bashkit::{CPythonLimits, ExecOptions, HttpLimits, Metadata, NetworkAllowlist};
use bulkhead_proto::lock;

use self::databases::Databases;
use self::gateway::Gateway;
use self::written::OpenForWriting;
use crate::job::{CHUNK, Job};
use crate::poll::write_all;
use crate::shell::{self, FOREVER, NO_LIMIT};
use crate::view::{Contents, Overlay, View};
use crate::{escape, notice};

const PRELUDE: &str = include_str!("prelude.py");
/// The most memory that bashkit can give Python.
const MEMORY_BYTES: usize = 1 << 30;

pub fn run(job: &Job, args: &[String]) -> i32 {
    execute(job, args).unwrap_or_else(|error| job.failure("python3", &error))
}

fn execute(job: &Job, args: &[String]) -> io::Result<i32> {
    let overlay =
        PreludeOverlay { job: job.clone(), written: Mutex::default(), databases: Mutex::default() };
    let view = Arc::new(View::new(job, Contents::Bytes, Box::new(overlay)));
    view.hide_probe_denials(args);
    let limits = CPythonLimits::default()
        .max_duration(FOREVER)
        .max_memory(MEMORY_BYTES)
        .max_output(MEMORY_BYTES)
        .max_http_requests(NO_LIMIT);
    let timeout = std::time::Duration::from_secs(600);
    let mut bash = shell::builder(job, view)
        .builtin_filter(|name| name == "python3")
        .cpython_with_limits(limits)
        // The gateway decides each request.
        .network(NetworkAllowlist::allow_all().block_private_ips(false))
        .http_limits(HttpLimits { timeout, max_response_bytes: MEMORY_BYTES / 4 })
        .http_transport(Arc::new(Gateway::new(job)))
        .build();
    // The prelude's first argument has a digit for each standard stream, which is 1 for a terminal.
    let terminals = [&job.stdin, &job.stdout, &job.stderr].map(rustix::termios::isatty);
    let terminals = terminals.map(|is| if is { "1" } else { "0" }).concat();
    let start = "exec(compile(open('/dev/bulkhead/prelude').read(), '<bulkhead>', 'exec'), {})";
    let words = ["-c".to_owned(), start.to_owned(), terminals];
    let options = ExecOptions::new().positional([&words, args].concat());
    let result = shell::block_on(bash.exec_with_options("python3 \"$@\"", options))?;
    let result = result.map_err(io::Error::other)?;
    job.write(result.stdout.as_bytes())?;
    write_all(&job.stderr, result.stderr.as_bytes())?;
    Ok(result.exit_code)
}

/// Decodes a path that the prelude has written in hexadecimal.
fn from_hex(digits: &str) -> PathBuf {
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    let bytes: Vec<u8> = (0..digits.len()).step_by(2).filter_map(byte).collect();
    bulkhead_proto::text::path(&bytes).into()
}

/// Serves the requests that the prelude makes by reading `/dev/bulkhead/CHANNEL[/NUMBER/PATH]`, for what WASI lacks,
/// such as file modes.
struct PreludeOverlay {
    job: Job,
    written: Mutex<OpenForWriting>,
    databases: Mutex<Databases>,
}

impl PreludeOverlay {
    /// SQLite holds its journal in memory, and finds an empty one under that name.
    fn is_journal(&self, path: &Path) -> bool {
        lock(&self.databases).is_journal(&escape::path(path))
    }
}

/// Splits a virtual path into its channel, its number, and the rest without slashes.
fn request(path: &Path) -> Option<(&str, u32, String)> {
    let mut words = path.to_str()?.strip_prefix("/dev/bulkhead/")?.split('/');
    let channel = words.next()?;
    let number = words.next().and_then(|number| number.parse().ok()).unwrap_or(0);
    Some((channel, number, words.collect()))
}

impl Overlay for PreludeOverlay {
    fn stat(&self, path: &Path) -> Option<Metadata> {
        (path.starts_with("/dev/bulkhead") || self.is_journal(path)).then(Metadata::default)
    }

    fn write(&self, path: &Path, content: &[u8]) -> Option<io::Result<()>> {
        let files = self.job.files();
        let mut written = lock(&self.written);
        let Some(request) = request(path) else {
            return lock(&self.databases).write(files, &escape::path(path), content);
        };
        match request {
            ("file", number, _) => Some(written.sync(files, number, content)),
            ("add", number, at) => Some(written.add(files, number, at.parse().ok()?, content)),
            _ => None,
        }
    }

    fn loaded(&self, path: &Path, content: Vec<u8>) -> io::Result<Vec<u8>> {
        lock(&self.databases).load(self.job.files(), &escape::path(path), content)
    }

    fn making_folder(&self, path: &Path) -> io::Result<()> {
        lock(&self.databases).begin(&escape::path(path))
    }

    fn remove(&self, path: &Path) -> Option<io::Result<()>> {
        self.is_journal(path).then_some(Ok(()))
    }

    fn moved(&self, from: &Path, to: Option<&Path>) {
        lock(&self.databases).end(from);
        lock(&self.written).moved(self.job.files(), from, to);
    }

    fn read(&self, path: &Path) -> Option<io::Result<Vec<u8>>> {
        if self.is_journal(path) {
            return Some(Ok(Vec::new()));
        }
        let (channel, number, rest) = request(path)?;
        let files = self.job.files();
        let path = from_hex(&rest);
        let mut written = lock(&self.written);
        Some(match channel {
            "prelude" => Ok(PRELUDE.into()),
            "stat" => files.stat(&path, number == 1).map(|found| found.mode.to_string().into()),
            "chmod" => files.set_mode(&path, number).map(|()| Vec::new()),
            "open" => written.open(files, &path, number).map(|it| it.to_string().into()),
            "file" => written.take_initial_content(number),
            "path" => written.path(number).map(bulkhead_proto::text::bytes),
            "cut" => written.truncate(files, number, rest.parse().ok()?).map(|()| Vec::new()),
            "close" => {
                written.close(number);
                Ok(Vec::new())
            }
            // bashkit answers for `/dev/fd` itself.
            "fd" => {
                std::fs::File::open(format!("/dev/fd/{number}")).and_then(crate::files::read_whole)
            }
            "umask" => Ok(self.job.umask.to_string().into()),
            "input" => {
                let mut chunk = vec![0; CHUNK];
                self.job.read(&mut chunk).map(|length| chunk.into_iter().take(length).collect())
            }
            "denial" => {
                let message = self.job.process.files.take_denial();
                if !message.is_empty() {
                    notice::say(&message);
                }
                Ok(escape::decode(message))
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        })
    }
}
