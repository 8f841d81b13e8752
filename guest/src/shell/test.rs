//! The builtins `test` and `[`. [`crate::condition`] evaluates them, and bashkit answers only for the shell's own state.

use std::io;
use std::sync::{Arc, Weak};

use bashkit::{
    Builtin, BuiltinContext, Error, ExecResult, ExecutionPlan, Result, SubCommand, async_trait,
};

use super::Shell;
use super::dispatch::BUNDLED;
use crate::condition::{self, INVALID, Primary};
use crate::job::Job;
use crate::{escape, notice};

/// The operators that ask about a variable, an option or a descriptor.
const OF_THE_SHELL: &[&str] = &["-R", "-o", "-t", "-v"];

pub fn register(shell: &Arc<Shell>) {
    for name in ["[", "test"] {
        shell.names.registry.insert(name, Arc::new(Test { shell: Arc::downgrade(shell), name }));
    }
}

struct Test {
    shell: Weak<Shell>,
    name: &'static str,
}

fn answer(shell: &Shell, context: &BuiltinContext<'_>, primary: Primary<'_>) -> io::Result<bool> {
    condition::answer(primary, || Job { cwd: escape::path(&*context.cwd), ..shell.job.clone() })
}

fn is_of_the_shell(primary: Primary<'_>) -> bool {
    matches!(primary, Primary::Unary(operator, _) if OF_THE_SHELL.contains(&operator))
}

/// If the expression asks about the shell, returns it with the answer in the place of each other test.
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
    if !primaries.iter().any(|(_, primary)| is_of_the_shell(*primary)) {
        return Ok(None);
    }
    let mut words = words.to_vec();
    for (at, primary) in primaries.into_iter().filter(|(_, primary)| !is_of_the_shell(*primary)) {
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

#[async_trait]
impl Builtin for Test {
    async fn execution_plan(&self, context: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        if !context.args.iter().any(|word| OF_THE_SHELL.contains(&word.as_str())) {
            return Ok(None);
        }
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        // `execute` meets any error again, and reports it.
        let words = condition::expression(self.name, context.args);
        let args = words.and_then(|words| for_bashkit(&shell, context, words)).ok().flatten();
        Ok(args.map(|args| {
            let command = SubCommand {
                name: format!("{BUNDLED}test"),
                args,
                stdin: None,
                assignments: Vec::new(),
            };
            ExecutionPlan::Batch { commands: vec![command] }
        }))
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.shell.upgrade().ok_or(Error::Cancelled)?;
        let result = condition::expression(self.name, context.args).and_then(|words| {
            condition::evaluate(words, |_, it| {
                Ok(is_of_the_shell(it) || answer(&shell, &context, it)?)
            })
        });
        Ok(match result {
            Ok(is_true) => ExecResult::with_code(String::new(), i32::from(!is_true)),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                notice::say(&format!("{}: {error}", self.name));
                ExecResult::with_code(String::new(), INVALID)
            }
            Err(error) => ExecResult::err(format!("bash: {}: {error}\n", self.name), INVALID),
        })
    }
}
