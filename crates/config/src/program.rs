//! Finds a table's program, and the interpreters that its `#!` line leads to.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::error::Diagnostic;
use crate::forbidden;
use crate::model::Executable;
use crate::paths::{PathBases, Resolved};
use crate::source::open_regular;

/// How much of a `#!` line the kernel reads.
const SHEBANG_BYTES: u64 = 256;

/// No real chain of interpreters is this long. The limit stops a script that names itself.
const MAX_INTERPRETERS: usize = 8;

/// Returns the program that `name`, the first item of `command`, refers to, and its
/// interpreters.
pub(crate) fn find(
    name: &str,
    search_path: &str,
    path_bases: &PathBases<'_>,
) -> Result<(Executable, Vec<Executable>), Diagnostic> {
    let found = if name.contains('/') {
        path_bases.absolute(name)?
    } else {
        search(name, search_path).ok_or_else(|| {
            let cause = format!("`command` element 0 \"{name}\" is not on PATH ({search_path})");
            let fix = if name.contains(' ') {
                "give the program and each argument a string of its own".to_owned()
            } else {
                format!("install it, or write its path; \"./{name}\" is a file beside the config")
            };
            Diagnostic::new(cause, fix)
        })?
    };
    let program = executable(found)?;
    let mut interpreters: Vec<Executable> = Vec::new();
    loop {
        let script = &interpreters.last().unwrap_or(&program).path;
        let next = interpreters_of(script, search_path).map_err(|diagnostic| {
            diagnostic.refusing(&format!("the `#!` line of {}", script.display()))
        })?;
        if next.is_empty() {
            return Ok((program, interpreters));
        }
        interpreters.extend(next);
        if interpreters.len() > MAX_INTERPRETERS {
            let cause = format!("the `#!` lines of {} go on without end", program.path.display());
            return Err(Diagnostic::new(
                cause,
                "name a real interpreter in the script's first line",
            ));
        }
    }
}

/// Finds a program on `search_path`. A relative entry is skipped, since it would find a
/// program in the workspace.
pub fn search(name: &str, search_path: &str) -> Option<PathBuf> {
    let folders = search_path.split(':').map(Path::new).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(name)).find(|file| is_executable(file))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

fn executable(found: PathBuf) -> Result<Executable, Diagnostic> {
    let Resolved { written: found, path, .. } = Resolved::new(found)?;
    if !path.exists() {
        let cause = format!("containment config failed: path does not exist: {}", found.display());
        return Err(Diagnostic::new(cause, "install the program or correct its path"));
    }
    forbidden::check_outside_kernel_trees(&path)?;
    check_runnable(&path)?;
    Ok(Executable { found, path })
}

pub(crate) fn check_runnable(path: &Path) -> Result<(), Diagnostic> {
    let shown = path.display();
    if !is_executable(path) {
        let fix = "name a program, or make this one executable with `chmod +x`";
        return Err(Diagnostic::new(format!("{shown} is not an executable regular file"), fix));
    }
    let set_id = |mode: u32| mode & 0o6000 != 0;
    if path.metadata().is_ok_and(|metadata| set_id(metadata.mode())) {
        let fix = "name a program that needs no privilege; a box gives none";
        return Err(Diagnostic::new(format!("{shown} is a setuid or setgid program"), fix));
    }
    Ok(())
}

/// Returns nothing for a binary and the interpreter for a script. For `#!/usr/bin/env NAME`
/// it returns both `env` and the program that it runs.
fn interpreters_of(script: &Path, search_path: &str) -> Result<Vec<Executable>, Diagnostic> {
    let mut head = Vec::new();
    // A program that can be run but not read is a binary: an interpreter would have to read it.
    if open_regular(script)
        .and_then(|file| file.take(SHEBANG_BYTES).read_to_end(&mut head))
        .is_err()
    {
        return Ok(Vec::new());
    }
    let head = String::from_utf8_lossy(&head);
    let Some((interpreter, argument)) = shebang(&head)? else { return Ok(Vec::new()) };
    let mut chain = vec![executable(interpreter.into())?];
    if interpreter.ends_with("/env") {
        let (name, own_path) = env_program(argument)
            .ok_or_else(|| Diagnostic::new("it gives `env` no program", "name the interpreter"))?;
        let search_path = own_path.unwrap_or(search_path);
        let found = if name.contains('/') {
            Some(PathBuf::from(name)).filter(|path| path.is_absolute())
        } else {
            search(name, search_path)
        };
        chain.push(executable(found.ok_or_else(|| {
            let fix = if name.contains(' ') {
                "write `env -S`, which splits the line into words"
            } else {
                "install it, or set `env.PATH` in the table"
            };
            Diagnostic::new(format!("\"{name}\" is not on PATH ({search_path})"), fix)
        })?)?);
    }
    Ok(chain)
}

/// The interpreter and its one argument, split as the kernel splits them.
fn shebang(head: &str) -> Result<Option<(&str, &str)>, Diagnostic> {
    if head.starts_with("\u{feff}#!") {
        let fix = "save the script as UTF-8 without one";
        return Err(Diagnostic::new("a byte order mark hides it from the kernel", fix));
    }
    let Some(rest) = head.strip_prefix("#!") else { return Ok(None) };
    let blank = [' ', '\t'];
    let line = rest.split(['\n', '\0']).next().unwrap_or_default().trim_matches(blank);
    let (interpreter, argument) = line.split_once(blank).unwrap_or((line, ""));
    let argument = argument.trim_start_matches(blank);
    // `env -S` takes a carriage return for a space. The kernel does not.
    if line.ends_with('\r') && split_string(argument).is_none() {
        return Err(Diagnostic::new(
            "it ends in a carriage return",
            "save the script with LF endings",
        ));
    }
    if !interpreter.starts_with('/') {
        let cause = format!("\"{interpreter}\" is not an absolute path");
        return Err(Diagnostic::new(cause, "write one, or `#!/usr/bin/env NAME`"));
    }
    Ok(Some((interpreter, argument)))
}

/// What follows `-S`, if the argument of `env` starts with it.
fn split_string(argument: &str) -> Option<&str> {
    let short = || argument.strip_prefix('-')?.trim_start_matches(['i', 'v']).strip_prefix('S');
    argument.strip_prefix("--split-string=").or_else(short)
}

/// The program that `env` would run, and the PATH that the line itself sets.
fn env_program(argument: &str) -> Option<(&str, Option<&str>)> {
    let Some(words) = split_string(argument) else {
        return (!argument.is_empty()).then_some((argument, None));
    };
    let mut words = words.split_ascii_whitespace().map(|word| word.trim_matches(['"', '\'']));
    let mut own_path = None;
    loop {
        match words.next()? {
            "-u" | "--unset" | "-C" | "--chdir" | "-a" | "--argv0" => _ = words.next(),
            word if word.starts_with("PATH=") => own_path = word.strip_prefix("PATH="),
            word if word.starts_with('-') || word.contains('=') => {}
            name => return Some((name, own_path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn env_finds_its_program_past_options_and_assignments() {
        for (argument, expected) in [
            ("node", Some(("node", None))),
            ("python3 -u", Some(("python3 -u", None))),
            ("-S python3 -u", Some(("python3", None))),
            ("-vSnode --flag", Some(("node", None))),
            ("--split-string=node x", Some(("node", None))),
            ("-S -i -u HOME A=1 PATH=/x 'deno' run", Some(("deno", Some("/x")))),
            ("-S A=1", None),
            ("", None),
        ] {
            assert_eq!(env_program(argument), expected, "{argument}");
        }
    }

    #[test]
    fn a_shebang_survives_any_spacing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut blanks = |least| -> String {
                (0..random.u8(least..4)).map(|_| if random.bool() { ' ' } else { '\t' }).collect()
            };
            let head = format!("#!{}/bin/é{}-a -b{}\nrest", blanks(0), blanks(1), blanks(0));
            assert_eq!(shebang(&head).unwrap(), Some(("/bin/é", "-a -b")), "{head:?}");
        }
        assert_eq!(shebang("\x7fELF").unwrap(), None);
    }
}
