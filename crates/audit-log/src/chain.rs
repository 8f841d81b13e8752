//! The hash chain. Each line carries its number, the hash of the line before it, and its own hash,
//! in a stamp. The stamp is the first attribute of the line's resource, so that the line is still an
//! ordinary OTLP request.

use ring::digest::{Context, SHA256};

use crate::names;

const ATTRIBUTES: &[u8] = br#""attributes":["#;
const STAMP_END: &[u8] = br#""}},"#;

/// A line's place in the chain. Line 0 comes before the first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mark {
    pub number: u64,
    /// SHA-256, in hexadecimal.
    pub hash: String,
}

impl Mark {
    pub fn origin() -> Self {
        Self { number: 0, hash: "0".repeat(64) }
    }

    /// Appends the line with its stamp, and returns its mark. Fails if it has no resource.
    pub(crate) fn seal(&self, line: &[u8], out: &mut Vec<u8>) -> Option<Self> {
        let (before, after) = split(line)?;
        let next = self.followed_by(&[before, after]);
        let stamp = format!("{}{}:{}:{}", stamp_start(), next.number, self.hash, next.hash);
        [before, stamp.as_bytes(), STAMP_END, after].iter().for_each(|part| out.extend(*part));
        Some(next)
    }

    /// Reads a line's stamp, and returns the previous line's mark and its own. Returns `None` if the
    /// line has no stamp or does not match its hash.
    pub fn read(line: &[u8]) -> Option<(Self, Self)> {
        let (before, rest) = split(line)?;
        let rest = rest.strip_prefix(stamp_start().as_bytes())?;
        let (stamp, rest) = rest.split_at(rest.iter().position(|byte| *byte == b'"')?);
        let (number, hashes) = str::from_utf8(stamp).ok()?.split_once(':')?;
        let (previous, hash) = hashes.split_once(':')?;
        let previous =
            Self { number: number.parse::<u64>().ok()?.checked_sub(1)?, hash: previous.into() };
        let own = previous.followed_by(&[before, rest.strip_prefix(STAMP_END)?]);
        (own.hash == hash && own.number.to_string() == number).then_some((previous, own))
    }

    /// The number in a line's stamp, which is not checked against its hash.
    pub fn number_of(line: &[u8]) -> Option<u64> {
        let stamp = split(line)?.1.strip_prefix(stamp_start().as_bytes())?;
        str::from_utf8(stamp.split(|byte| *byte == b':').next()?).ok()?.parse().ok()
    }

    /// The mark of the next line, which is made of these parts.
    pub fn followed_by(&self, parts: &[&[u8]]) -> Self {
        let number = self.number.saturating_add(1);
        let mut context = Context::new(&SHA256);
        context.update(format!("{number}:{}:", self.hash).as_bytes());
        parts.iter().for_each(|part| context.update(part));
        Self { number, hash: bulkhead_proto::text::hex(context.finish()) }
    }
}

/// Whether this is a single line whose first attribute says that the agent is its source. Such a
/// line is never read as a decision.
pub fn is_agents_line(line: &[u8]) -> bool {
    let signal = ["Logs", "Spans", "Metrics"].into_iter().find_map(|signal| {
        line.strip_prefix(
            format!(r#"{{"resource{signal}":[{{"resource":{{"attributes":["#).as_bytes(),
        )
    });
    let source = format!(r#"{{"key":"{}","value":{{"stringValue":"agent"}}}}"#, names::SOURCE);
    signal.is_some_and(|rest| without_stamp(rest).starts_with(source.as_bytes()))
        && line.iter().position(|byte| *byte == b'\n').is_some_and(|at| at + 1 == line.len())
}

/// A resource's attributes, after the stamp if they have one.
fn without_stamp(attributes: &[u8]) -> &[u8] {
    let rest = attributes.strip_prefix(stamp_start().as_bytes()).and_then(|stamp| {
        stamp.get(stamp.iter().position(|byte| *byte == b'"')?..)?.strip_prefix(STAMP_END)
    });
    rest.unwrap_or(attributes)
}

fn stamp_start() -> String {
    format!(r#"{{"key":"{}","value":{{"stringValue":""#, names::CHAIN)
}

/// Splits a line at the start of its resource's attributes.
fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = line.windows(ATTRIBUTES.len()).take(64).position(|window| window == ATTRIBUTES)?;
    line.split_at_checked(at + ATTRIBUTES.len())
}
