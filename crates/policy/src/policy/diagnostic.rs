//! A mistake in a policy, and how it is shown: cause, place, source line and fix.

use bulkhead_proto::text::printable;

/// How much of a long line is shown on each side of the caret, in characters.
const CONTEXT: usize = 100;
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

pub struct Source<'a> {
    pub path: &'a str,
    pub text: &'a str,
}

/// A position, with the text of its line before and after it.
struct Place<'a> {
    line: usize,
    before: &'a str,
    after: &'a str,
}

impl Source<'_> {
    pub fn refusal(&self, diagnostic: &Diagnostic) -> String {
        self.report(&format!("policy file {} will not load", self.path), diagnostic)
    }

    /// Formats a diagnostic as several lines, of which the first begins with `heading`.
    pub fn report(&self, heading: &str, diagnostic: &Diagnostic) -> String {
        let mut lines = vec![format!("{heading}: {}", diagnostic.text)];
        if let Some(place) = self.place(diagnostic.at) {
            let skipped = place.before.chars().count().saturating_sub(CONTEXT);
            let before = shown(place.before.chars().skip(skipped));
            let after = shown(place.after.chars().take(CONTEXT));
            let gutter = " ".repeat(place.line.to_string().len());
            lines.push(format!(" {gutter}--> {}", self.position(&place)));
            lines.push(format!(" {} | {before}{after}", place.line));
            lines.push(format!(" {gutter} | {}^", " ".repeat(before.chars().count())));
        }
        lines.push(format!("  fix: {}", diagnostic.fix));
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }

    pub fn warning(&self, diagnostic: &Diagnostic) -> String {
        let position =
            self.place(diagnostic.at).map_or(self.path.into(), |place| self.position(&place));
        printable(&format!("{position}: {}; {}", diagnostic.text, diagnostic.fix))
    }

    /// The line and the column of an offset, each counted from 1.
    pub fn line_and_column(&self, at: Option<usize>) -> Option<(usize, usize)> {
        self.place(at).map(|place| (place.line, place.before.chars().count() + 1))
    }

    fn position(&self, place: &Place<'_>) -> String {
        format!("{}:{}:{}", self.path, place.line, place.before.chars().count() + 1)
    }

    fn place(&self, at: Option<usize>) -> Option<Place<'_>> {
        // Something that is missing at the end is shown after the last word.
        let at = at?.min(self.text.trim_end().len());
        let (head, tail) = self.text.split_at_checked(self.text.floor_char_boundary(at))?;
        Some(Place {
            line: head.matches('\n').count() + 1,
            before: head.rsplit('\n').next()?,
            after: tail.lines().next().unwrap_or_default(),
        })
    }
}

fn shown(characters: impl Iterator<Item = char>) -> String {
    printable(&characters.collect::<String>().replace('\t', "    "))
}
