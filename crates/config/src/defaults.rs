//! The default labels and rules, which `defaults = true` puts beneath a config.

use bulkhead_policy_schema::statements;

use crate::document::{Table, refusing};
use crate::error::Diagnostic;

pub const DEFAULT_CONFIG: &str = include_str!("../defaults/box.toml");
pub const DEFAULT_RULES: &str = include_str!("../defaults/policy.dw");
/// What messages call them, since they are in no file that the operator could open.
pub(crate) const NAME: &str = "<defaults>";

/// The default rules without those in `skip_defaults`. Each rule keeps its line.
pub(crate) fn rules(top: &Table<'_>) -> Result<String, Diagnostic> {
    let mut rules = if top.flag("defaults")? == Some(true) { DEFAULT_RULES } else { "" }.to_owned();
    for text in top.texts("skip_defaults")? {
        let annotation = format!("@id(\"{}\")", text.value);
        let has_the_id = |rule: &str| rule.starts_with(&annotation);
        let spans = statements(&rules).into_iter();
        let mut found = spans.filter(|span| rules.get(span.clone()).is_some_and(has_the_id));
        let Some(span) = found.next() else {
            let fix =
                "name a rule that `bulkhead policy defaults` prints, once, with `defaults = true`";
            let diagnostic = Diagnostic::new("no default rule has that id", fix);
            return Err(refusing("`skip_defaults` entry", &text, diagnostic));
        };
        let lines = rules.get(span.clone()).unwrap_or_default().matches('\n').count();
        rules.replace_range(span, &"\n".repeat(lines));
    }
    Ok(rules)
}

/// Whether the default rules use this label to guard files, and not to permit them.
pub(crate) fn is_a_guarding_label(name: &str) -> bool {
    !["readable", "writable"].contains(&name) && DEFAULT_CONFIG.contains(&format!("\n{name} = ["))
}
