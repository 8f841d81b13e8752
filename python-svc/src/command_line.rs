//! Reads a command line as CPython does, to find the script, the module or the code that it runs.

use std::path::{Component, Path, PathBuf};

use bulkhead_checkpoint::proto::PythonInput;
use bulkhead_checkpoint::text;

/// `args` are without `argv[0]`. The result is empty if Python will read standard input.
pub fn what_runs(args: &[Vec<u8>], cwd: &[u8]) -> PythonInput {
    let mut words = args.iter().map(|word| text::path(word));
    while let Some(typed) = words.next() {
        let word = text::as_text(typed);
        let letters = match word.as_str() {
            "--" => return script(words.next(), cwd),
            "--check-hash-based-pycs" => {
                words.next();
                continue;
            }
            long if long.starts_with("--") => continue,
            _ => word.strip_prefix('-').filter(|letters| !letters.is_empty()),
        };
        let Some(letters) = letters else { return script(Some(typed), cwd) };
        // `-c`, `-m`, `-W` and `-X` take the rest of the word as their value, or else the next word.
        let Some(at) = letters.find(['c', 'm', 'W', 'X']) else { continue };
        let (option, rest) = letters.split_at(at + 1);
        let value =
            if rest.is_empty() { words.next().map(text::as_text) } else { Some(rest.into()) };
        match option.as_bytes().last() {
            Some(b'c') => return PythonInput { code: value, ..PythonInput::default() },
            Some(b'm') => return PythonInput { module: value, ..PythonInput::default() },
            _ => {}
        }
    }
    PythonInput::default()
}

/// Makes the script's path absolute and removes its dot segments. Links are not resolved, since this
/// process sees no project file.
fn script(word: Option<&Path>, cwd: &[u8]) -> PythonInput {
    let absolute = |word: &Path| {
        let mut path = PathBuf::from("/");
        for component in text::path(cwd).join(word).components() {
            match component {
                Component::ParentDir => drop(path.pop()),
                Component::Normal(name) => path.push(name),
                _ => {}
            }
        }
        text::as_text(path)
    };
    PythonInput {
        script: word.filter(|word| word.as_os_str() != "-").map(absolute),
        ..PythonInput::default()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn what_is_named_is_what_cpython_runs() {
        let folder = tempfile::tempdir().unwrap();
        let cwd = folder.path().canonicalize().unwrap();
        std::fs::create_dir(cwd.join("sub")).unwrap();
        for (name, says) in [("job.py", "script"), ("-c", "dash"), ("mod.py", "module")] {
            std::fs::write(cwd.join(name), format!("print('{says}')")).unwrap();
        }
        #[rustfmt::skip]
        let (options, targets): (&[&[&str]], &[&[&str]]) = (
            &[&["-u"], &["-Bs"], &["-Wmodule"], &["-uW", "once"], &["-X", "-c"], &["-Xc"], &["--check-hash-based-pycs", "never"]],
            &[&["-c", "print('code')"], &["-Bcprint('code')"], &["-m", "mod"], &["-ummod"], &["job.py"], &["sub/.././job.py"], &["--", "-c"], &["-"], &["--", "-"]],
        );
        let mut random = fastrand::Rng::with_seed(11);
        for target in targets.iter().cycle().take(45) {
            let mut args: Vec<&str> = (0..random.usize(..3))
                .flat_map(|_| options[random.usize(..options.len())])
                .copied()
                .collect();
            args.extend(*target);
            args.extend(targets[random.usize(..targets.len())]);
            let mut python = Command::new("/usr/bin/python3");
            python.args(&args).current_dir(&cwd).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut python = python.spawn().unwrap();
            drop(python.stdin.take().unwrap().write_all(b"print('stdin')"));
            let ran = String::from_utf8(python.wait_with_output().unwrap().stdout).unwrap();
            let script = |name| Some(text::as_text(cwd.join(name)));
            let (script, module, code) = match ran.trim() {
                "script" => (script("job.py"), None, None),
                "dash" => (script("-c"), None, None),
                "module" => (None, Some("mod".into()), None),
                "code" => (None, None, Some("print('code')".into())),
                "stdin" => (None, None, None),
                other => panic!("{args:?} printed {other:?}"),
            };
            let words: Vec<_> = args.iter().map(text::bytes).collect();
            assert_eq!(
                what_runs(&words, &text::bytes(&cwd)),
                PythonInput { script, module, code },
                "{args:?}"
            );
        }
    }
}
