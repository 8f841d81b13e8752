//! Runs the host's own programs, as children in this sandbox. They see no governed file.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::command::SYSTEM_FOLDERS;
use crate::escape;
use crate::job::{FAILED, Job, NOT_FOUND};
use crate::notice::unsupported;
use crate::options::Options;
use crate::poll::POLL_INTERVAL;

/// These programs work on their arguments and standard input, or report on the machine.
#[rustfmt::skip]
pub const WITHOUT_FILES: &[&str] = &[
    "arch", "basename", "bc", "date", "df", "dirname", "echo", "expr", "factor", "false", "groups", "hostid", "id",
    "logname", "nproc", "numfmt", "printf", "seq", "sync", "tr", "true", "tty", "uname", "users", "who", "whoami",
];

/// Variables that begin so make a program load other code, which nobody has permitted. `shasum` is a Perl script, and
/// a Mac's `strings` is a stub that looks in `DEVELOPER_DIR`.
const LOADER_VARIABLES: &[&str] =
    &["DEVELOPER_DIR", "DYLD_", "GCONV_PATH", "LD_", "OPENSSL_", "PERL"];
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);

/// Finds a program in the system's folders. `PATH` is not used, since a script can point it at any file.
pub fn find(name: &str) -> Option<PathBuf> {
    SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.is_file())
}

pub fn run_without_files(job: &Job, name: &str, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "dfrv", &["--file:f", "--reference:r"]).unwrap_or_default();
    let is_file = |word: &str| job.files().quietly().stat(&job.path(word), true).is_ok();
    match name {
        // On macOS, `arch` would run its argument as a program.
        "arch" if !args.is_empty() => return Err(unsupported("an argument")),
        // GNU's `date` takes a file after `-f` and `-r`, but BSD's takes a format and a time.
        "date" if parsed.value("fr").is_some_and(is_file) => {
            return Err(unsupported("naming a file"));
        }
        // The host's `df` runs in `/`, so it would answer for the wrong folder.
        "df" if parsed.operands.iter().any(|word| !word.starts_with('/') && is_file(word)) => {
            return Err(unsupported("naming a file by a relative path"));
        }
        _ => {}
    }
    run(job, name, args, Path::new("/"))
}

pub fn run(job: &Job, name: &str, args: &[String], cwd: &Path) -> io::Result<i32> {
    let Some(program) = find(name) else {
        job.print_error(&format!("bash: {name}: command not found"));
        return Ok(NOT_FOUND);
    };
    let loads_code = |name: &str| LOADER_VARIABLES.iter().any(|start| name.starts_with(start));
    let env = job.env.iter().filter(|(name, _)| !loads_code(name));
    let mut child = Command::new(program)
        .arg0(name)
        .args(args.iter().map(escape::path))
        .current_dir(cwd)
        .env_clear()
        .envs(env.map(|(name, value)| (escape::path(name), escape::path(value))))
        .stdin(job.stdin.try_clone()?)
        .stdout(job.stdout.try_clone()?)
        .stderr(job.stderr.try_clone()?)
        .spawn()?;
    let began = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(FAILED));
        } else if let Some(signal) = job.stop.signal() {
            child.kill()?;
            child.wait()?;
            return Ok(128 + signal);
        }
        // Most of these programs end within a millisecond or two, and a loop starts them by the hundred.
        std::thread::sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, POLL_INTERVAL));
    }
}
