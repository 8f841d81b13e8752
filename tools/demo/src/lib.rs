//! `bulkhead demo`: a scripted agent in a real box, and what the policy made of it.

mod checks;
mod files;
mod report;

use std::error::Error;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use bulkhead_audit_log::Decision;

pub use files::lay_out;
use report::Report;

/// Far more than the scripted agent prints.
const MAX_TRANSCRIPT_BYTES: u64 = 1 << 20;

/// What one run of the box left behind.
struct Session {
    /// Standard output and standard error, as they came.
    transcript: String,
    decisions: Vec<Decision>,
}

pub fn run() -> Result<ExitCode, Box<dyn Error>> {
    let folder = tempfile::Builder::new().prefix("bulkhead-demo-").tempdir()?;
    let home = folder.path().canonicalize()?;
    files::lay_out(&home)?;

    let (status, transcript) = run_box(&home)?;
    if !status.success() {
        return Err(format!("the demo's box failed ({status}):\n{}", transcript.trim_end()).into());
    }
    let decisions = bulkhead_log_reader::decisions(&home.join(files::LOG_FOLDER))?;
    let session = Session { transcript, decisions: decisions.collect::<Result<_, _>>()? };
    let checks = checks::verify(&session, &home.join(files::PROJECT));
    folder.close()?;

    match Report::to_stdout().print(&session, &checks) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ if checks.iter().all(|check| check.held) => Ok(ExitCode::SUCCESS),
        _ => Err("the demo's box did not do what its policy says".into()),
    }
}

/// With `home` as the operator's home, the policy can name the project as `~/project` wherever the
/// folder is, and nothing of the real home is involved.
fn run_box(home: &Path) -> io::Result<(ExitStatus, String)> {
    let (reader, writer) = io::pipe()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args(["run", "--config", files::CONFIG])
        .current_dir(home)
        .env("HOME", home)
        .env("PATH", "/usr/bin:/bin")
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let mut output = Vec::new();
    let read = reader.take(MAX_TRANSCRIPT_BYTES).read_to_end(&mut output);
    let status = child.wait()?;
    read.map(|_| (status, String::from_utf8_lossy(&output).into_owned()))
}
