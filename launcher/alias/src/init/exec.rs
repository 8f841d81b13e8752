//! Reads what a process has just loaded.
//!
//! The process is stopped before its first instruction, has one thread and shares no memory, so the
//! path and arguments are the kernel's own copies. Only the meaning of a path can still change, and
//! that is checked against the file that was mapped.

use std::fs;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::procfs::ProcFile;
use bulkhead_proto::text;
use bulkhead_proto::v1::Exec;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::{folder, ptrace};

/// The kernel follows four `#!` lines, and each adds at most two words before the script's path.
const WORDS_BEFORE_SCRIPT: usize = 10;
/// As much of a `#!` line as the kernel uses.
const LINE_BYTES: u64 = 255;

pub(super) fn inspect(pid: i32) -> io::Result<Exec> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let executable = process.join("exe").read_link()?;
    let cwd = folder::path_behind(&process.join("cwd"))?;
    let argv = arguments(pid)?;
    let typed = typed_path(pid, &process)?;

    let mut located = Vec::new();
    let mut script = None;
    if let Some((place, file)) = resolve(&cwd.join(text::path(&typed))) {
        let at = argv.iter().skip(1).take(WORDS_BEFORE_SCRIPT).position(|word| *word == typed);
        let before = at.and_then(|at| argv.get(..=at));
        if file == executable {
            located = text::bytes(place);
        } else if before.is_some_and(|words| leads_to(&file, words, &cwd, &executable)) {
            located = text::bytes(place);
            script = Some(text::bytes(file));
        }
    }
    let executable = text::bytes(executable);
    let cwd = text::bytes(cwd);
    Ok(Exec { pid, typed, located, executable, script, argv, cwd, ..Exec::default() })
}

pub(super) fn arguments(pid: i32) -> io::Result<Vec<Vec<u8>>> {
    let command_line = fs::read(format!("/proc/{pid}/cmdline"))?;
    let words = command_line.strip_suffix(b"\0").unwrap_or(&command_line).split(|byte| *byte == 0);
    Ok(words.map(Vec::from).collect())
}

/// The path given to execve, which the kernel leaves on the new stack.
fn typed_path(pid: i32, process: &Path) -> io::Result<Vec<u8>> {
    let vector = fs::read(process.join("auxv"))?;
    let words: Vec<u64> =
        vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    let entry = words.as_chunks().0.iter().find(|[key, _]| *key == libc::AT_EXECFN);
    // The kernel always gives this entry, so it is missing only if the words have another size.
    let [_, start] = *entry.ok_or_else(|| io::Error::other("it is a 32-bit program"))?;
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
    let place = canonical(path.parent()?)?.join(path.file_name()?);
    let file = if place.is_symlink() { canonical(&place)? } else { place.clone() };
    Some((place, file))
}

/// Fails on links such as `/proc/self/cwd` and `/dev/fd/3`, which mean something else to init.
fn canonical(path: &Path) -> Option<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let found = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).ok()?;
    let real = fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()?;
    (!real.starts_with("/proc")).then_some(real)
}

/// Whether running `script` would have put these words before its path, and loaded `executable`.
///
/// Without this, a link that is swapped after the exec would pass any program off as the interpreter
/// of a permitted script, under any name.
fn leads_to(script: &Path, words: &[Vec<u8>], cwd: &Path, executable: &Path) -> bool {
    let file_of = |word: &[u8]| canonical(&cwd.join(text::path(word)));
    // Reading a file in the view would be a decision. A permit to run one covers all that it starts.
    let earlier = if is_in_view(script) {
        Some(&[][..])
    } else {
        interpreter_line(script).and_then(|line| words.strip_suffix(line.as_slice()))
    };
    let Some((earlier, interpreter)) =
        earlier.and_then(|earlier| Some((earlier, file_of(words.get(earlier.len())?)?)))
    else {
        return false;
    };
    match earlier {
        [] => interpreter == executable,
        _ => leads_to(&interpreter, earlier, cwd, executable),
    }
}

fn is_in_view(file: &Path) -> bool {
    const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
    rustix::fs::statfs(file).is_ok_and(|filesystem| filesystem.f_type == FUSE_SUPER_MAGIC)
}

fn interpreter_line(script: &Path) -> Option<Vec<Vec<u8>>> {
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(script).ok()?;
    let mut start = Vec::new();
    file.take(LINE_BYTES).read_to_end(&mut start).ok()?;
    parse_line(&start)
}

/// As Linux reads it: the interpreter, then the rest as one argument.
fn parse_line(start: &[u8]) -> Option<Vec<Vec<u8>>> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trimmed = |text: &'_ [u8]| -> Option<Vec<u8>> {
        let first = text.iter().position(|byte| !is_blank(byte))?;
        let last = text.iter().rposition(|byte| !is_blank(byte))?;
        text.get(first..=last).map(Vec::from)
    };
    let line = trimmed(start.strip_prefix(b"#!")?.split(|byte| matches!(byte, b'\n' | 0)).next()?)?;
    Some(line.splitn(2, is_blank).filter_map(trimmed).collect())
}

/// Whether SIGHUP, SIGINT, SIGQUIT or SIGTERM is pending. Just after an exec a process has no handlers,
/// so such a signal will kill it unless it is blocked or ignored.
pub(super) fn has_been_told_to_end(pid: i32) -> bool {
    const ENDING: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
    let status = ProcFile::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = |key| status.signals(key).unwrap_or_default();
    let pending = (mask("SigPnd") | mask("ShdPnd")) & !mask("SigBlk") & !mask("SigIgn");
    ENDING.iter().any(|signal| pending & 1 << (signal - 1) != 0)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_first_line_is_split_as_the_kernel_splits_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(5);
        for number in 0..60 {
            let mut some = |parts: &[&str], most| {
                (0..random.usize(..most))
                    .map(|_| parts[random.usize(..parts.len())])
                    .collect::<String>()
            };
            let line = format!(
                "#!{}/bin/echo {}\nrest",
                some(&[" ", "\t"], 3),
                some(&[" ", "\t", "a", "é", "\r"], 7)
            );
            let script = folder.path().join(number.to_string());
            fs::write(&script, &line).unwrap();
            fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
            let echoed = std::process::Command::new(&script).output().unwrap().stdout;
            let mut words = parse_line(line.as_bytes()).unwrap();
            assert_eq!(words.remove(0), b"/bin/echo");
            words.push([&text::bytes(&script)[..], b"\n"].concat());
            assert_eq!(words.join(&b' '), echoed, "{line:?}");
        }
    }

    #[test]
    fn a_script_vouches_only_for_its_own_interpreter() {
        let folder = tempfile::tempdir().unwrap();
        let inner = folder.path().join("inner");
        let outer = folder.path().join("outer");
        fs::write(&inner, "#!/bin/sh -e\n").unwrap();
        fs::write(&outer, "#!./inner\n").unwrap();
        let check = |script, words: &str, executable: &str| {
            let words: Vec<Vec<u8>> = words.split(' ').map(Into::into).collect();
            leads_to(script, &words, folder.path(), &fs::canonicalize(executable).unwrap())
        };
        assert!(
            check(&inner, "/bin/sh -e", "/bin/sh")
                && check(&outer, "/bin/sh -e ./inner", "/bin/sh")
        );
        assert!(
            !check(&inner, "/bin/sh -e", "/bin/cat") && !check(&inner, "/bin/cat -e", "/bin/cat")
        );
        assert!(
            !check(&inner, "/bin/sh -c", "/bin/sh")
                && !check(&outer, "/bin/cat ./inner", "/bin/cat")
        );
    }
}
