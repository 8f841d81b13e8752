//! Reads what a process has just loaded.
//!
//! The process is stopped before its first instruction, has one thread and shares no memory, so the
//! path and arguments are the kernel's own copies. Only the meaning of a path can still change, and
//! that is checked against the file that was mapped.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bulkhead_wire::proto::Exec;
use bulkhead_wire::text;

use super::ptrace;

/// The kernel follows four `#!` lines, and each adds at most two words before the script's path.
const WORDS_BEFORE_SCRIPT: usize = 10;

pub(super) fn inspect(pid: i32) -> io::Result<Exec> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let executable = process.join("exe").read_link()?;
    let cwd = process.join("cwd").read_link()?;
    let command_line = fs::read(process.join("cmdline"))?;
    let words = command_line.strip_suffix(b"\0").unwrap_or(&command_line).split(|byte| *byte == 0);
    let argv: Vec<Vec<u8>> = words.map(Vec::from).collect();
    let typed = typed_path(pid, &process)?;

    let (mut located, mut script) = (Vec::new(), None);
    if let Some((place, file)) = resolve(&cwd.join(text::path(&typed))) {
        let named = argv.iter().skip(1).take(WORDS_BEFORE_SCRIPT).any(|word| *word == typed);
        if file == executable {
            located = text::bytes(place);
        } else if named && could_be_script(&file) {
            (located, script) = (text::bytes(place), Some(text::bytes(file)));
        }
    }
    let (executable, cwd) = (text::bytes(executable), text::bytes(cwd));
    Ok(Exec { pid, typed, located, executable, script, argv, cwd, ..Exec::default() })
}

/// The path given to execve, which the kernel leaves on the new stack.
fn typed_path(pid: i32, process: &Path) -> io::Result<Vec<u8>> {
    let vector = fs::read(process.join("auxv"))?;
    let words: Vec<u64> =
        vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    let entry = words.as_chunks().0.iter().find(|[key, _]| *key == libc::AT_EXECFN);
    let [_, start] = *entry.ok_or(io::ErrorKind::Unsupported)?;
    let mut path = Vec::new();
    for address in (start..).step_by(8).take(libc::PATH_MAX as usize / 4) {
        let word = ptrace::peek(pid, address)?;
        path.extend(word.iter().take_while(|byte| **byte != 0));
        if word.contains(&0) {
            break;
        }
    }
    Ok(path)
}

/// The path with its folder resolved, and the file that it leads to.
fn resolve(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let place = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    // Here, /proc/self and /dev/fd would be init's own.
    if place.starts_with("/proc") {
        return None;
    }
    let file = if place.is_symlink() { place.canonicalize().ok()? } else { place.clone() };
    Some((place, file))
}

/// Keeps a link that was swapped after the exec from passing the agent's binary off as a program
/// that it cannot write. Reading a file in the view would be a decision, and the agent may have
/// written that file anyway.
fn could_be_script(file: &Path) -> bool {
    const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
    let mut start = [0; 2];
    rustix::fs::statfs(file).is_ok_and(|filesystem| filesystem.f_type == FUSE_SUPER_MAGIC)
        || (fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(file))
            .and_then(|mut file| file.read_exact(&mut start))
            .is_ok_and(|()| start == *b"#!")
}
