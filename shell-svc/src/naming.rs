//! Names what an exec really ran, in the policy's words. `argv[0]` is the caller's to choose, so it
//! is never believed, except of the agent's own binary.

use bulkhead_checkpoint::programs::{SHELLS, UTILITIES};
use bulkhead_checkpoint::proto::{Exec, ShellSetup};
use bulkhead_checkpoint::text;

/// One program that an exec runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Program<'a> {
    /// The policy's `program`.
    pub name: String,
    /// The canonical path of the program's file.
    pub file: &'a [u8],
    pub args: &'a [Vec<u8>],
    /// Whether it is a standard utility, which raises `shell:exec` and not `shell:spawn`.
    pub standard: bool,
}

impl Program<'_> {
    pub fn is_shell(&self) -> bool {
        self.standard && SHELLS.contains(&self.name.as_str())
    }
}

/// The program that was asked for and, if that is a script, the interpreter that runs it.
pub(crate) fn programs<'a>(
    setup: &ShellSetup,
    exec: &'a Exec,
) -> (Program<'a>, Option<Program<'a>>) {
    let args = exec.argv.get(1..).unwrap_or_default();
    let argv0 = exec.argv.first().map_or(&[][..], Vec::as_slice);
    let Some(script) = &exec.script else {
        let mut program = name(setup, &exec.typed, &exec.located, &exec.executable, args);
        // Some agents carry their search tools inside their own binary.
        let claimed_name = base_name(argv0);
        if exec.executable == setup.agent_binary
            && !program.standard
            && UTILITIES.contains(&claimed_name.as_str())
        {
            program.name = claimed_name;
            program.standard = true;
        }
        return (program, None);
    };
    let own_args =
        args.iter().position(|word| *word == exec.typed).and_then(|at| args.get(at + 1..));
    // The kernel, not the caller, made `argv[0]` from the `#!` line. The script's author wrote that
    // line, so it counts only where it is a link that they could not have made.
    let shebang_path = if argv0.starts_with(b"/") && !argv0.windows(2).any(|pair| pair == b"..") {
        argv0
    } else {
        &[]
    };
    (
        name(setup, &exec.typed, &exec.located, script, own_args.unwrap_or_default()),
        Some(name(setup, argv0, shebang_path, &exec.executable, args)),
    )
}

/// `typed` is the path that was given to execve, `located` is that path with its folder resolved, and
/// `file` is the file that it leads to.
fn name<'a>(
    setup: &ShellSetup,
    typed: &[u8],
    located: &[u8],
    file: &'a [u8],
    args: &'a [Vec<u8>],
) -> Program<'a> {
    let is_system =
        |path: &[u8]| lies_in(path, &setup.system_folders) && !lies_in(path, &setup.writable);
    let on_path = |path: &[u8]| {
        let folder = text::path(path).parent();
        setup.path_folders.iter().any(|listed| Some(text::path(listed)) == folder)
    };
    // A link that the agent could have made says nothing about the program behind it.
    let is_trusted_link = is_system(located)
        || on_path(located) && !(lies_in(located, &setup.writable) && is_system(file));
    let name = if is_trusted_link {
        base_name(located)
    } else if is_system(file) || on_path(file) {
        base_name(file)
    } else {
        // A bare name, given straight to execve, must not read as the system's program.
        let prefix = if typed.contains(&b'/') { "" } else { "./" };
        format!("{prefix}{}", text::as_text(text::path(typed)))
    };
    // A virtual environment's link leads to `python3.12`, say, and a rule on `python3` must see it.
    let name = if is_system(file) && name.starts_with("python3.") && is_python(name.as_bytes()) {
        "python3".into()
    } else {
        name
    };
    if let Some(name) = bundled_utility(setup, file) {
        return Program { name, file, args, standard: true };
    }
    let standard =
        is_system(file) && [UTILITIES, SHELLS].iter().any(|names| names.contains(&name.as_str()));
    Program { name, file, args, standard }
}

/// The utility's name, if this file is a copy of one that an agent brings with it.
fn bundled_utility(setup: &ShellSetup, file: &[u8]) -> Option<String> {
    let name = base_name(file);
    let is_listed = setup.agent_utilities.as_ref()?.bundled.contains(&name);
    (is_listed && !lies_in(file, &setup.writable)).then_some(name)
}

/// Whether a script is one that an agent keeps in its own state, and runs in place of a standard
/// utility.
pub(crate) fn wraps_a_utility(setup: &ShellSetup, script: &[u8]) -> bool {
    setup.agent_utilities.as_ref().is_some_and(|utilities| utilities.wrapper_scripts)
        && UTILITIES.contains(&base_name(script).as_str())
        && lies_in(script, &setup.writable)
        && !text::path(script).starts_with(text::path(&setup.workspace))
}

/// Whether a file is named as CPython is: `python`, `python3`, `python3.13` or `python3.13t`.
pub(crate) fn is_python(file: &[u8]) -> bool {
    base_name(file).strip_prefix("python").is_some_and(|version| {
        let number = version.trim_end_matches(['d', 'm', 't']);
        version.is_empty()
            || number.starts_with('3')
                && number.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
    })
}

pub(crate) fn lies_in(path: &[u8], trees: &[Vec<u8>]) -> bool {
    trees.iter().any(|tree| text::path(path).starts_with(text::path(tree)))
}

pub(crate) fn base_name(path: &[u8]) -> String {
    text::as_text(text::path(path).file_name().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use bulkhead_checkpoint::proto::shell_setup::AgentUtilities;

    use super::*;

    fn setup() -> ShellSetup {
        ShellSetup {
            system_folders: vec!["/usr".into(), "/bin".into()],
            path_folders: vec!["/home/u/.cargo/bin".into(), "/usr/src/app/bin".into()],
            writable: vec!["/usr/src/app".into()],
            agent_binary: "/home/u/agent".into(),
            agent_utilities: Some(AgentUtilities {
                command_wrappers: Vec::new(),
                bundled: vec!["rg".into()],
                wrapper_scripts: true,
            }),
            ..ShellSetup::default()
        }
    }

    fn exec(typed: &str, located: &str, executable: &str, argv: &str) -> Exec {
        Exec {
            typed: typed.into(),
            located: located.into(),
            executable: executable.into(),
            argv: argv.split(' ').map(Into::into).collect(),
            ..Exec::default()
        }
    }

    #[test]
    fn programs_are_named_by_what_ran() {
        #[rustfmt::skip]
        let cases = [
            // typed, located, executable, argv[0], then the name and whether it is standard
            ("/bin/rm", "/usr/bin/rm", "/usr/bin/rm", "cat", "rm", true),
            ("/usr/bin/awk", "/usr/bin/awk", "/usr/bin/mawk", "awk", "awk", true),
            ("/usr/lib/git-core/git-push", "/usr/lib/git-core/git-push", "/usr/bin/git", "git", "git-push", false),
            ("/home/u/.cargo/bin/cargo", "/home/u/.cargo/bin/cargo", "/home/u/.cargo/bin/rustup", "cargo", "cargo", false),
            ("./cat", "/usr/src/app/cat", "/usr/bin/git", "cat", "git", false),
            ("bin/cat", "/usr/src/app/bin/cat", "/usr/bin/rm", "cat", "rm", true),
            ("bin/cat", "/usr/src/app/bin/cat", "/usr/src/app/bin/cat", "cat", "cat", false),
            ("./cat", "/usr/src/app/cat", "/usr/src/app/cat", "cat", "./cat", false),
            ("git", "/usr/src/app/git", "/usr/src/app/git", "git", "./git", false),
            (".venv/bin/python", "/usr/src/app/.venv/bin/python", "/usr/bin/python3.12", "python", "python3", true),
            ("/usr/bin/python3.12-config", "/usr/bin/python3.12-config", "/usr/bin/python3.12-config", "x", "python3.12-config", false),
            ("/home/u/kit/rg", "/home/u/kit/rg", "/home/u/kit/rg", "rg", "rg", true),
            ("./rg", "/usr/src/app/rg", "/usr/src/app/rg", "rg", "./rg", false),
            ("/dev/fd/3", "", "/usr/bin/git", "ls", "git", false),
            ("/home/u/agent", "/home/u/agent", "/home/u/agent", "rg", "rg", true),
            ("/home/u/agent", "/home/u/agent", "/home/u/agent", "git", "/home/u/agent", false),
        ];
        for (typed, located, executable, argv0, name, standard) in cases {
            let exec = exec(typed, located, executable, argv0);
            let (program, interpreter) = programs(&setup(), &exec);
            assert_eq!(
                (program.name.as_str(), program.standard, interpreter),
                (name, standard, None),
                "{typed}"
            );
        }
    }

    #[test]
    fn the_set_up_says_which_utilities_an_agent_may_bring() {
        let listing = |name: &str, wrapper_scripts| ShellSetup {
            workspace: "/usr/src/app/project".into(),
            agent_utilities: Some(AgentUtilities {
                bundled: vec![name.into()],
                wrapper_scripts,
                command_wrappers: Vec::new(),
            }),
            ..setup()
        };
        let is_standard = |setup: &ShellSetup, file: &str| {
            programs(setup, &exec(file, file, file, "any")).0.standard
        };
        let unset = ShellSetup { agent_utilities: None, ..listing("rg", true) };
        assert!(is_standard(&listing("jq", false), "/home/u/kit/jq"));
        assert!(!is_standard(&listing("jq", false), "/home/u/kit/rg"));
        assert!(!is_standard(&unset, "/home/u/kit/rg"));

        let wrapper = b"/usr/src/app/state/rm";
        assert!(wraps_a_utility(&listing("rg", true), wrapper));
        assert!(!wraps_a_utility(&listing("rg", true), b"/usr/src/app/project/rm"));
        assert!(!wraps_a_utility(&listing("rg", false), wrapper));
        assert!(!wraps_a_utility(&unset, wrapper));
    }

    #[test]
    fn a_script_and_its_interpreter_are_both_named() {
        let mut exec =
            exec("./go.sh", "/usr/src/app/go.sh", "/usr/bin/dash", "/bin/sh -e ./go.sh fast");
        exec.script = Some("/usr/src/app/go.sh".into());
        let (script, interpreter) = programs(&setup(), &exec);
        assert_eq!((script.name.as_str(), script.args), ("./go.sh", &exec.argv[3..]));
        let interpreter = interpreter.unwrap();
        assert_eq!((interpreter.name.as_str(), interpreter.args), ("sh", &exec.argv[1..]));
    }

    #[test]
    fn the_manual_lists_every_standard_utility() {
        let manual = include_str!("../../docs/commands.md");
        let listed: Vec<&str> = manual.split(|c: char| c.is_whitespace() || c == '`').collect();
        for name in [UTILITIES, SHELLS].concat() {
            assert!(listed.contains(&name), "{name}");
        }
    }
}
