//! A mistake in a policy, and how it is shown: cause, place, source line and fix.

use bulkhead_policy_schema::{ExcerptLayout, Origin, Part, Position, parts, statements};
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
#[error("{}", Source { path, text }.refusal(diagnostic))]
pub struct LoadError {
    pub path: String,
    pub text: String,
    pub diagnostic: Diagnostic,
}

/// A policy's whole text, which the offsets in diagnostics refer to, and the name of its first part.
pub struct Source<'a> {
    pub path: &'a str,
    pub text: &'a str,
}

impl<'a> Source<'a> {
    /// Formats a diagnostic as several lines, of which the first begins with `heading`.
    pub fn report(&self, heading: &str, diagnostic: &Diagnostic) -> String {
        let mut lines = vec![format!("{heading}: {}", diagnostic.text)];
        if let Some((file, position)) = self.place(diagnostic.at) {
            let gutter = " ".repeat(position.line.to_string().len());
            lines.push(format!(" {gutter}--> {}", position.in_file(file)));
            lines.extend(position.excerpt(0, &LAYOUT).map(|line| format!(" {line}")));
        }
        lines.push(format!("  fix: {}", diagnostic.fix));
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }

    /// Formats each diagnostic as one line.
    pub fn warnings(&self, diagnostics: &[Diagnostic]) -> Vec<String> {
        let line = |Diagnostic { text, at, fix }: &Diagnostic| {
            let place = self.place(*at).map_or(self.path.into(), |(file, it)| it.in_file(file));
            printable(&format!("{place}: {text}; {fix}"))
        };
        diagnostics.iter().map(line).collect()
    }

    /// The file and the position in it. Something that is missing at a file's end is placed after its last word.
    pub fn place(&self, at: Option<usize>) -> Option<(&'a str, Position<'a>)> {
        let Part { name, start, text, .. } = self.part_at(at?)?;
        Some((name, Position::new(text, (at? - start).min(text.trim_end().len()))))
    }

    /// The file and the line of an offset, unless it is in what a run has added.
    pub fn line_of(&self, at: usize) -> Option<(&'a str, usize)> {
        let (file, position) = self.place(Some(at))?;
        (self.part_at(at)?.origin != Origin::Run).then_some((file, position.line))
    }

    /// Refuses a file that leaves a rule open, which the next file could then change.
    pub(super) fn check_parts_are_whole(&self) -> Result<(), Diagnostic> {
        for Part { start, text, .. } in parts(self.path, self.text).iter().rev().skip(1).rev() {
            let last = statements(&format!("{text}\n;")).pop().filter(|it| it.start < text.len());
            if let Some(open) = last {
                let cause = "the file ends before this rule does";
                let fix = "close its quotes and brackets, and end it with `;`";
                return Err(Diagnostic::new(cause, Some(start + open.start), fix));
            }
        }
        Ok(())
    }

    fn refusal(&self, diagnostic: &Diagnostic) -> String {
        let file = self.place(diagnostic.at).map_or(self.path, |(file, _)| file);
        self.report(&format!("policy file {file} will not load"), diagnostic)
    }

    fn part_at(&self, at: usize) -> Option<Part<'a>> {
        parts(self.path, self.text).into_iter().rfind(|part| part.start <= at)
    }
}
