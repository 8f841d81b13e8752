//! A mistake in a policy, and how it is shown: cause, place, source line and fix.

use bulkhead_policy_schema::{ExcerptLayout, Position};
use bulkhead_proto::text::printable;

const LAYOUT: ExcerptLayout = ExcerptLayout { margin: 0, tab: "    " };
pub const INVALID: &str = "policy fails schema validation: ";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Diagnostic {
    pub text: String,
    /// A byte offset into the source.
    pub at: Option<usize>,
    pub fix: String,
}

impl Diagnostic {
    pub fn new(text: impl Into<String>, at: Option<usize>, fix: impl Into<String>) -> Self {
        Self { text: text.into(), at, fix: fix.into() }
    }

    /// What is wrong, without the words that say which check found it.
    pub fn cause(&self) -> &str {
        self.text.strip_prefix(INVALID).unwrap_or(&self.text)
    }

    pub fn led_by(&self, consequence: &str) -> Self {
        Self::new(format!("{consequence}: {}", self.cause()), self.at, &self.fix)
    }

    /// The diagnostic for a failure that no policy should be able to cause.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(format!("policy cannot be prepared: {cause}"), None, "report this as a bug")
    }
}

/// A policy that will not load. It prints as several lines that are safe for a terminal.
#[derive(Debug, thiserror::Error)]
#[error("{}", Source { path, text }.report(&format!("policy file {path} will not load"), diagnostic))]
pub struct LoadError {
    pub path: String,
    pub text: String,
    pub diagnostic: Diagnostic,
}

/// A policy's file, which the offsets in diagnostics refer to.
pub struct Source<'a> {
    pub path: &'a str,
    pub text: &'a str,
}

impl Source<'_> {
    /// Formats a diagnostic as several lines, of which the first begins with `heading`.
    pub fn report(&self, heading: &str, diagnostic: &Diagnostic) -> String {
        let mut lines = vec![format!("{heading}: {}", diagnostic.text)];
        if let Some(position) = self.position(diagnostic.at) {
            let gutter = " ".repeat(position.line.to_string().len());
            lines.push(format!(" {gutter}--> {}", position.in_file(self.path)));
            lines.extend(position.excerpt(0, &LAYOUT).map(|line| format!(" {line}")));
        }
        lines.push(format!("  fix: {}", diagnostic.fix));
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }

    /// Formats each diagnostic as one line.
    pub fn warnings(&self, diagnostics: &[Diagnostic]) -> Vec<String> {
        let line = |Diagnostic { text, at, fix }: &Diagnostic| {
            let place = self.position(*at).map_or(self.path.into(), |it| it.in_file(self.path));
            printable(&format!("{place}: {text}; {fix}"))
        };
        diagnostics.iter().map(line).collect()
    }

    /// Something that is missing at the end of the text is placed after its last word.
    pub fn position(&self, at: Option<usize>) -> Option<Position<'_>> {
        Some(Position::new(self.text, at?.min(self.text.trim_end().len())))
    }
}
