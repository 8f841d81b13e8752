//! Shows where a mistake stands in a file. The diagnostics of the policy and of the config are both
//! drawn here.

use bulkhead_proto::text::printable;
use unicode_width::UnicodeWidthStr;

/// How many characters of a long line are quoted on each side of the position.
const QUOTED_CHARACTERS: usize = 100;

/// A place in a text, with the parts of its line before and after it.
pub struct Position<'a> {
    /// Lines and columns are counted from 1.
    pub line: usize,
    pub column: usize,
    pub before: &'a str,
    pub after: &'a str,
}

/// How a quoted line is laid out.
pub struct ExcerptLayout {
    /// The line's number is padded to at least this width.
    pub margin: usize,
    /// What is shown in the place of a tab.
    pub tab: &'static str,
}

impl<'a> Position<'a> {
    /// `offset` is in bytes. One that lies beyond the text stands for its end.
    pub fn new(text: &'a str, offset: usize) -> Self {
        let (head, tail) = text.split_at(text.floor_char_boundary(offset));
        let before = head.rsplit('\n').next().unwrap_or_default();
        Self {
            line: head.matches('\n').count() + 1,
            column: before.chars().count() + 1,
            before,
            after: tail.lines().next().unwrap_or_default(),
        }
    }

    /// Formats the position as `file:line:column`.
    pub fn in_file(&self, file: impl std::fmt::Display) -> String {
        format!("{file}:{}:{}", self.line, self.column)
    }

    /// Returns the quoted line, and a line with carets under the next `length` bytes. There is at
    /// least one caret. Both lines are safe for a terminal.
    pub fn excerpt(&self, length: usize, layout: &ExcerptLayout) -> [String; 2] {
        let shown = |part: &str| printable(&part.replace('\t', layout.tab));
        let skipped = self.column.saturating_sub(QUOTED_CHARACTERS + 1);
        let before = shown(&self.before.chars().skip(skipped).collect::<String>());
        let after: String = self.after.chars().take(QUOTED_CHARACTERS).collect();
        let (marked, _) = after.split_at(after.floor_char_boundary(length));
        let margin = format!("{:>1$}", self.line, layout.margin);
        let indent = " ".repeat(before.width());
        let carets = "^".repeat(shown(marked).width().max(1));
        [
            format!("{margin} | {before}{}", shown(&after)),
            format!("{} | {indent}{carets}", " ".repeat(margin.len())),
        ]
    }
}
