//! The hash chain. Each line carries its number, the hash of the line before it, and its own hash,
//! in a stamp. The stamp is the first attribute of the line's resource, so that the line is still an
//! ordinary OTLP request.

use std::fmt::{self, Display, Formatter};
use std::io;
use std::path::Path;

use ring::digest::{Context, SHA256};

use crate::names;

/// Says where the chain begins and ends, so that lines cannot go missing there unnoticed.
pub(crate) const HEAD_NAME: &str = "records.head";
const HEAD_VERSION: &str = "1";
const ATTRIBUTES: &[u8] = br#""attributes":["#;
const STAMP_END: &[u8] = br#""}},"#;

/// A line's place in the chain. Line 0 comes before the first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mark {
    pub number: u64,
    /// SHA-256, in hexadecimal.
    pub hash: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Head {
    /// Lines before this one were rotated away.
    pub first: u64,
    /// The last line that is known to be on disk.
    pub last: Mark,
}

impl Mark {
    pub(crate) fn origin() -> Self {
        Self { number: 0, hash: "0".repeat(64) }
    }

    /// Appends the line with its stamp, and returns its mark. Fails if it has no resource.
    pub(crate) fn seal(&self, line: &[u8], out: &mut Vec<u8>) -> Option<Self> {
        let (before, after) = split(line)?;
        let next = self.followed_by(before, after);
        let stamp = format!("{}{}:{}:{}", stamp_start(), next.number, self.hash, next.hash);
        [before, stamp.as_bytes(), STAMP_END, after].iter().for_each(|part| out.extend(*part));
        Some(next)
    }

    /// Reads a line's stamp, and returns the previous line's mark and its own. Returns `None` if the
    /// line has no stamp or does not match its hash.
    pub(crate) fn read(line: &[u8]) -> Option<(Self, Self)> {
        let (before, rest) = split(line)?;
        let rest = rest.strip_prefix(stamp_start().as_bytes())?;
        let (stamp, rest) = rest.split_at(rest.iter().position(|byte| *byte == b'"')?);
        let (number, hashes) = str::from_utf8(stamp).ok()?.split_once(':')?;
        let (previous, hash) = hashes.split_once(':')?;
        let previous =
            Self { number: number.parse::<u64>().ok()?.checked_sub(1)?, hash: previous.into() };
        let own = previous.followed_by(before, rest.strip_prefix(STAMP_END)?);
        (own.hash == hash && own.number.to_string() == number).then_some((previous, own))
    }

    fn followed_by(&self, before: &[u8], after: &[u8]) -> Self {
        let number = self.number.saturating_add(1);
        let mut context = Context::new(&SHA256);
        [format!("{number}:{}:", self.hash).as_bytes(), before, after]
            .iter()
            .for_each(|part| context.update(part));
        Self { number, hash: bulkhead_proto::text::hex(context.finish()) }
    }
}

impl Head {
    /// `None` if it is absent or not understood.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        let text = match std::fs::read(folder.join(HEAD_NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => String::from_utf8_lossy(&other?).into_owned(),
        };
        let parse = || match text.split_whitespace().collect::<Vec<_>>().as_slice() {
            [HEAD_VERSION, first, number, hash]
                if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
            {
                Some(Self {
                    first: first.parse().ok()?,
                    last: Mark { number: number.parse().ok()?, hash: (*hash).into() },
                })
            }
            _ => None,
        };
        Ok(parse())
    }
}

/// Always the same length, and within one sector, so that a write replaces it whole.
impl Display for Head {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "{HEAD_VERSION} {:020} {:020} {}",
            self.first, self.last.number, self.last.hash
        )
    }
}

/// A resource's attributes, after the stamp if they have one.
pub(crate) fn without_stamp(attributes: &[u8]) -> &[u8] {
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
