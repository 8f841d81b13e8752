//! Shows functions and traps as they were typed, without what [`super::rewrite`] has added.

use std::collections::BTreeMap;
use std::sync::Weak;

use bashkit::{Builtin, BuiltinContext, Error, ExecResult, Result, async_trait};

use super::{Shell, traps};

/// The builtin that prints a listing as it was typed. Its arguments are bashkit's listing and the
/// status to return.
pub const TYPED: &str = "bulkhead-typed";

/// Each function's body. It is absent if the text does not tell which of several is in force.
pub type Bodies = BTreeMap<String, Option<String>>;

/// Whether this command prints the text of functions or traps.
pub fn is_listing(words: &[String]) -> bool {
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["declare" | "typeset", "-f" | "-fp" | "-pf", ..] | ["trap"] | ["trap", "-p", ..] => true,
        ["type", first, ..] => !first.starts_with('-'),
        _ => false,
    }
}

pub struct Typed(pub Weak<Shell>);

#[async_trait]
impl Builtin for Typed {
    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let [listed, status] = context.args else { return Ok(ExecResult::default()) };
        let listed = if listed.is_empty() { String::new() } else { format!("{listed}\n") };
        let typed = as_typed(&traps::without_own(&listed), &shell.names.bodies());
        Ok(ExecResult::with_code(typed, status.parse().unwrap_or(0)))
    }
}

/// Replaces each rewritten function body in the listing with its original.
fn as_typed(mut listed: &str, bodies: &Bodies) -> String {
    let mut typed = String::new();
    while let Some((before, after)) = listed.split_once(" () \n{ \n") {
        let Some((body, rest)) = after.split_once("\n}\n") else { break };
        let name = before.rsplit('\n').next().unwrap_or_default();
        // A here-document may hold a line that only looks like the end.
        let is_plain = |own: &&String| !own.contains("<<") && body.contains("bulkhead");
        typed += &match bodies.get(name).and_then(Option::as_ref).filter(is_plain) {
            Some(own) => format!("{before} () \n{own}\n"),
            None => format!("{before} () \n{{ \n{body}\n}}\n"),
        };
        listed = rest;
    }
    typed + listed
}
