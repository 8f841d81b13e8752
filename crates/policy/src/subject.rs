//! Describes a request for the log and for denials, with long values cut and possible secrets redacted.

use bulkhead_audit_log::Rename;
use bulkhead_proto::text::printable;
use bulkhead_proto::v1::Score;

use crate::action::{Action, Tool};

const MAX_VALUE_BYTES: usize = 4096;
/// How much of an MCP server's text a message shows.
const MAX_SHOWN_BYTES: usize = 128;
pub const MAX_ARGS: usize = 64;
const MAX_OPTION_NAME_BYTES: usize = 32;
pub const REDACTED: &str = "<redacted>";

/// What was asked for. Every text in it has been through [`clip`].
#[derive(Clone)]
pub struct Subject {
    pub action: Action,
    pub resource: String,
    pub caller: String,
    pub details: Details,
    pub parent: Option<Parent>,
    pub signals: Option<Box<ContentSignals>>,
}

/// What was learned of a request's content.
#[derive(Clone)]
pub struct ContentSignals {
    pub findings: Vec<String>,
    pub scores: Vec<Score>,
}

/// The caller's span.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Parent {
    pub trace: u128,
    pub span: u64,
}

impl Parent {
    /// Parses a W3C `traceparent`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut part = |digits: usize| {
            let is_hex = |part: &&str| {
                part.len() == digits
                    && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            };
            u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
        };
        let version = part(2)?;
        let trace = part(32)?;
        let span = part(16)?;
        let _flags = part(2)?;
        // A later version may add fields.
        let is_whole = version != 0xff && (version != 0 || parts.next().is_none());
        (is_whole && trace != 0 && span != 0).then_some(Self { trace, span: span as u64 })
    }
}

#[derive(Clone)]
pub enum Details {
    None,
    File {
        operation: &'static str,
        rename: Option<Box<Rename>>,
    },
    Network {
        id: String,
        host: String,
        port: u32,
        method: Option<String>,
    },
    Command {
        args: Vec<String>,
        subcommand: Option<String>,
        cwd: String,
    },
    /// `tool` is set if a rule of its action decided.
    Mcp {
        request_id: Option<String>,
        tool: Option<Tool>,
    },
}

impl Subject {
    pub fn attribute_to(&mut self, decisive: &Tool) {
        if let Details::Mcp { tool, .. } = &mut self.details {
            *tool = Some(Tool::new(&decisive.namespace, &clip(&decisive.name)));
        }
    }

    /// Marks this as a step of the rename that `last` stands for, if it stands for one.
    pub fn join_rename(&mut self, last: &Self) {
        if let (Details::File { rename, .. }, Details::File { rename: whole, .. }) =
            (&mut self.details, &last.details)
        {
            rename.clone_from(whole);
        }
    }

    /// As logged: the action's name and its category.
    pub(super) fn names(&self) -> (&str, &str) {
        match &self.details {
            Details::Mcp { tool: Some(tool), .. } => (&tool.name, &tool.namespace),
            _ => (self.action.name(), self.action.category()),
        }
    }
}

/// Cuts a value to the length that the log holds.
pub fn clip(value: &str) -> String {
    match value.split_at_checked(value.floor_char_boundary(MAX_VALUE_BYTES)) {
        Some((kept, rest)) if !rest.is_empty() => format!("{kept}… (truncated)"),
        _ => value.into(),
    }
}

/// `expanded` holds the indexes of words that may have come from a file or a variable.
pub fn logged_args(args: &[String], expanded: &[u32]) -> Vec<String> {
    let logged = |(index, word): (u32, &String)| {
        if expanded.contains(&index) { redact(word) } else { clip(word) }
    };
    let mut words: Vec<_> = (0..).zip(args).take(MAX_ARGS).map(logged).collect();
    if args.len() > MAX_ARGS {
        words.push(format!("{} more… (truncated)", args.len() - MAX_ARGS));
    }
    words
}

/// Keeps only what has the shape of an option's name.
pub fn redact(word: &str) -> String {
    let is_long_option = |option: &str| {
        option.strip_prefix("--").is_some_and(|name| {
            name.len() <= MAX_OPTION_NAME_BYTES
                && name.starts_with(|first: char| first.is_ascii_lowercase())
                && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
        })
    };
    let is_short_option = matches!(word.as_bytes(), [b'-', letter] if letter.is_ascii_alphabetic());
    match word.split_once('=') {
        Some((option, _)) if is_long_option(option) => format!("{option}={REDACTED}"),
        None if is_short_option || is_long_option(word) => word.into(),
        _ => REDACTED.into(),
    }
}

/// A server's text, short and safe for a terminal.
pub fn shown(text: &str) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(MAX_SHOWN_BYTES));
    let kept = printable(&kept.replace('\\', r"\\").replace('"', "\\\""));
    if rest.is_empty() { kept } else { kept + "..." }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expanded_word_keeps_only_an_options_name() {
        for kept in ["-x", "--dry-run"] {
            assert_eq!(redact(kept), kept);
        }
        assert_eq!(redact("--token=a=b"), "--token=<redacted>");
        let long = format!("--{}", "a".repeat(33));
        for hidden in ["secret", "-psecret", "-1", "--", "--Ab", "--a1", "---a", "a=b", "", &long] {
            assert_eq!(redact(hidden), "<redacted>", "{hidden}");
        }
    }

    #[test]
    fn only_a_valid_traceparent_is_a_parent() {
        let valid = "00-0af7651916cd43dd8448eb211c80319c-00000000000000ff-00";
        assert_eq!(
            Parent::parse(valid),
            Some(Parent { trace: 0x0af7651916cd43dd8448eb211c80319c, span: 255 })
        );
        assert!(Parent::parse(&format!("01{}-more", &valid[2..])).is_some());
        for invalid in [
            "",
            &valid[1..],
            &valid.to_uppercase(),
            &valid.replace("ff", "00"),
            &valid.replacen("00", "ff", 1),
            &valid.replace("-00000", "-+0000"),
            &format!("{valid}-more"),
        ] {
            assert_eq!(Parent::parse(invalid), None, "{invalid}");
        }
    }

    #[test]
    fn long_lists_and_values_are_cut() {
        let mut args = vec!["word".to_string(); 70];
        args[0] = format!("a{}", "é".repeat(3000));
        let logged = logged_args(&args, &[1]);
        assert_eq!(logged[0], format!("a{}… (truncated)", "é".repeat(2047)));
        assert_eq!(logged[1..3], ["<redacted>", "word"]);
        assert_eq!(logged[64..], ["6 more… (truncated)"]);
    }
}
