//! The builtins `test` and `[`, and the tests of files and options in `[[`. [`crate::condition`]
//! evaluates them, and this adds what only the shell knows.

use std::io;
use std::sync::{Arc, Weak};

use bashkit::{Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, async_trait};

use super::dispatch::BUNDLED;
use super::steps::process_of;
use super::stream::Stream;
use super::{Shell, wrapped};
use crate::condition::{self, Descriptor, INVALID, Primary, Tester};
use crate::escape;

/// `test`, under a name that no function of the script has.
pub const TEST: &str = "bulkhead-test";
/// The operators that `[[` hands over.
#[rustfmt::skip]
pub const UNARY: &[&str] = &[
    "-G", "-L", "-N", "-O", "-R", "-S", "-a", "-b", "-c", "-d", "-e", "-f", "-g", "-h", "-k", "-o",
    "-p", "-r", "-s", "-t", "-u", "-w", "-x",
];
pub const BINARY: &[&str] = &["-ef", "-nt", "-ot"];
/// The options of `set -o` that bashkit keeps under a letter.
#[rustfmt::skip]
const LETTERS: &[(&str, &str)] = &[
    ("allexport", "a"), ("braceexpand", "B"), ("errexit", "e"), ("errtrace", "E"), ("functrace", "T"),
    ("hashall", "h"), ("histexpand", "H"), ("keyword", "k"), ("monitor", "m"), ("noclobber", "C"),
    ("noexec", "n"), ("noglob", "f"), ("notify", "b"), ("nounset", "u"), ("physical", "P"),
    ("verbose", "v"), ("xtrace", "x"),
];

pub fn register(shell: &Arc<Shell>) {
    for name in ["test", "[", TEST] {
        shell.names.registry.insert(name, Arc::new(Test(Arc::downgrade(shell), name)));
    }
}

/// Returns the letter that `$-` shows for this option.
pub fn letter(option: &str) -> Option<&'static str> {
    LETTERS.iter().find(|(name, _)| *name == option).map(|(_, letter)| *letter)
}

struct Test(Weak<Shell>, &'static str);

#[async_trait]
impl Builtin for Test {
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        if !context.args.iter().any(|word| word == "-v" || word == "-R") {
            return Ok(None);
        }
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        // `execute` meets any error again, and reports it.
        let words = condition::expression(self.1, context.args);
        let args = words.and_then(|words| for_bashkit(&shell, context, words)).ok().flatten();
        Ok(args.map(|args| wrapped::run(&shell, context, format!("{BUNDLED}test"), args, None)))
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let result = condition::expression(self.1, context.args)
            .and_then(|words| condition::evaluate(words, |_, it| answer(&shell, &context, it)));
        let status = match result {
            Ok(holds) => i32::from(!holds),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                shell.stop_at(&error, "Use another test, such as -w, -nt or cmp.");
                INVALID
            }
            Err(error) => {
                shell.complain(process_of(&context), &format!("bash: {}: {error}\n", self.1)).await;
                INVALID
            }
        };
        if self.1 == TEST {
            shell.with(process_of(&context), |process| process.verdict = Some(status == 0))?;
        }
        Ok(ExecResult::with_code(String::new(), status))
    }
}

fn answer(shell: &Shell, context: &BuiltinContext<'_>, primary: Primary<'_>) -> io::Result<bool> {
    let descriptor = |number| {
        let stream = shell.stream(process_of(context), number).ok()?;
        let is_terminal = matches!(&*stream, Stream::Local(it) if rustix::termios::isatty(it));
        Some(Descriptor { attributes: stream.attributes(), is_terminal })
    };
    match primary {
        // Its operand is no name, or bashkit would have been asked.
        Primary::Unary("-v" | "-R", _) => Ok(false),
        Primary::Unary("-o", option) => {
            let name = format!("SHOPT_{}", letter(option).unwrap_or(option));
            let is_default = matches!(option, "braceexpand" | "hashall" | "interactive-comments");
            Ok(context.variables.get(&name).map_or(is_default, |it| it == "1"))
        }
        _ => {
            let cwd = &escape::path(&*context.cwd);
            Tester { job: &shell.job, cwd, descriptor: &descriptor }.answer(primary)
        }
    }
}

/// Only bashkit knows whether an array or an element is set.
fn asks_for_a_variable(primary: Primary<'_>) -> bool {
    matches!(primary, Primary::Unary("-v" | "-R", name)
        if name.starts_with(|it: char| it == '_' || it.is_alphanumeric()))
}

/// If the expression asks for a variable, returns it with the answer in the place of each other test.
fn for_bashkit(
    shell: &Shell,
    context: &BuiltinContext<'_>,
    words: &[String],
) -> io::Result<Option<Vec<String>>> {
    let mut primaries = Vec::new();
    condition::evaluate(words, |at, primary| {
        primaries.push((at, primary));
        Ok(true)
    })?;
    if !primaries.iter().any(|(_, primary)| asks_for_a_variable(*primary)) {
        return Ok(None);
    }
    let mut words = words.to_vec();
    for (at, primary) in primaries.into_iter().filter(|(_, primary)| !asks_for_a_variable(*primary))
    {
        let constant: &[&str] = match (primary, answer(shell, context, primary)?) {
            (Primary::Unary(..), true) => &["-n", "x"],
            (Primary::Unary(..), false) => &["-z", "x"],
            (Primary::Binary(..), true) => &["x", "=", "x"],
            (Primary::Binary(..), false) => &["x", "!=", "x"],
        };
        words.iter_mut().skip(at).zip(constant).for_each(|(word, new)| *word = (*new).into());
    }
    Ok(Some(words))
}
