//! Config errors. Each gives the cause, the position in the file and the fix.

use std::ops::Range;
use std::path::Path;

use bulkhead_policy_schema::{ExcerptLayout, Position};
use bulkhead_proto::text::printable;

const LAYOUT: ExcerptLayout = ExcerptLayout { margin: 4, tab: " " };

/// Byte offsets into a file's text.
pub(crate) type Span = Range<usize>;

/// Why a config is refused. It prints as several lines that are safe for a terminal.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// An error before it is rendered. It has a span, but does not know the file or its text.
#[derive(Debug)]
pub(crate) struct Diagnostic {
    cause: String,
    fix: Option<String>,
    span: Option<Span>,
    quote_line: bool,
}

impl Diagnostic {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..Self::plain(cause) }
    }

    /// Makes an error with no separate fix, for a cause that already says what to do.
    pub fn plain(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: None, span: None, quote_line: true }
    }

    pub fn at(self, span: &Span) -> Self {
        Self { span: Some(span.clone()), ..self }
    }

    /// Puts what is refused in front of the reason.
    pub fn refusing(self, subject: &str) -> Self {
        Self { cause: format!("{subject} is refused: {}", self.cause), ..self }
    }

    /// Keeps the line out of the message, because someone may have pasted a secret there.
    pub fn unquoted(self) -> Self {
        Self { quote_line: false, ..self }
    }

    pub fn span(&self) -> Option<&Span> {
        self.span.as_ref()
    }

    pub fn into_cause(self) -> String {
        self.cause
    }

    /// Renders the error on one line, for a setting that is in no file, such as a flag.
    pub fn in_one_line(self, origin: &str) -> ConfigError {
        let fix = self.fix.map(|fix| format!("; {fix}")).unwrap_or_default();
        ConfigError(printable(&format!("{origin}: {}{fix}", self.cause)))
    }

    pub fn in_file(self, file: &Path, text: &str) -> ConfigError {
        let place = match self.span.as_ref().filter(|span| span.start <= text.len()) {
            Some(span) => point_at(file, text, span, self.quote_line),
            None => vec![format!("  --> {}", file.display())],
        };
        self.render(place)
    }

    fn render(self, place: Vec<String>) -> ConfigError {
        let fix = self.fix.map(|fix| format!("  fix: {fix}"));
        let lines = [self.cause].into_iter().chain(place).chain(fix);
        ConfigError(lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n"))
    }
}

impl From<Diagnostic> for ConfigError {
    fn from(diagnostic: Diagnostic) -> Self {
        diagnostic.render(Vec::new())
    }
}

/// Returns the line that holds `offset`, as the parts before and after it.
pub(crate) fn line_around(text: &str, offset: usize) -> (&str, &str) {
    let position = Position::new(text, offset);
    (position.before, position.after)
}

fn point_at(file: &Path, text: &str, span: &Span, quote_line: bool) -> Vec<String> {
    let position = Position::new(text, span.start);
    let mut lines = vec![format!("  --> {}", position.in_file(file.display()))];
    if quote_line {
        lines.extend(position.excerpt(span.len(), &LAYOUT));
    }
    lines
}
