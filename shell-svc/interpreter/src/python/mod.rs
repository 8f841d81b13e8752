//! bashkit's CPython, on the same files as the shell.
//!
//! bashkit gives it all of its input first and takes its output last. So a prelude moves its
//! streams to paths that the view answers for, and then runs the command line.

mod gateway;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bashkit::{CPythonLimits, ExecOptions, HttpLimits, Metadata, NetworkAllowlist};

use self::gateway::Gateway;
use crate::job::{CHUNK, Job, write_all};
use crate::shell::{self, FOREVER, NO_LIMIT};
use crate::view::{Contents, Overlay, View};
use crate::{escape, notice};

const PRELUDE: &str = include_str!("prelude.py");
/// The most that bashkit gives its guest.
const MEMORY_BYTES: usize = 1 << 30;

pub fn run(job: &Job, args: &[String]) -> i32 {
    execute(job, args).unwrap_or_else(|error| job.failure("python3", &error))
}

fn execute(job: &Job, args: &[String]) -> io::Result<i32> {
    let view = Arc::new(View::new(job, Contents::Bytes, Box::new(Channels(job.clone()))));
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

fn from_hex(digits: &str) -> PathBuf {
    let byte = |pair| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
    bulkhead_wire::text::path(&digits.as_bytes().chunks(2).filter_map(byte).collect::<Vec<_>>())
        .into()
}

/// What the prelude asks for by reading `/dev/bulkhead/CHANNEL[/NUMBER/PATH]`. WASI has no modes.
struct Channels(Job);

impl Overlay for Channels {
    fn stat(&self, path: &Path) -> Option<Metadata> {
        path.starts_with("/dev/bulkhead").then(Metadata::default)
    }

    fn read(&self, path: &Path) -> Option<io::Result<Vec<u8>>> {
        let mut words = path.to_str()?.strip_prefix("/dev/bulkhead/")?.split('/');
        let (files, channel) = (self.0.files(), words.next()?);
        let mode = words.next().and_then(|mode| mode.parse().ok()).unwrap_or(0);
        let path = from_hex(&words.collect::<String>());
        Some(match channel {
            "prelude" => Ok(PRELUDE.into()),
            "stat" => files.stat(&path, mode == 1).map(|found| found.mode.to_string().into()),
            "chmod" => files.set_mode(&path, mode).map(|()| Vec::new()),
            "umask" => Ok(self.0.umask.to_string().into()),
            "input" => {
                let mut chunk = vec![0; CHUNK];
                self.0.read(&mut chunk).map(|length| chunk.into_iter().take(length).collect())
            }
            "denial" => {
                let sentence = self.0.process.files.take_denial();
                if !sentence.is_empty() {
                    notice::say(&sentence);
                }
                Ok(escape::decode(sentence))
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        })
    }
}
