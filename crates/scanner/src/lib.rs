//! Finds card numbers, private keys and API tokens in what a box sends.
//!
//! Trusts nothing that it reads, and takes time and memory in proportion to it. It reports the kind
//! of each finding, never its value. It catches accidents: an agent that means to hide a value can
//! encode it in a way that this does not undo. Its tests are those of `bulkhead-body-scanner`.

mod card;
mod escapes;
mod secrets;

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ApiToken,
    CardNumber,
    PrivateKey,
    /// Part of the request could not be read, so it may hold any of the other kinds.
    Unscannable,
}

/// What has been found so far in the parts of one request.
pub struct Scan<'a> {
    placeholders: &'a [String],
    kinds: BTreeSet<Kind>,
}

impl Kind {
    pub const ALL: [Self; 4] =
        [Self::ApiToken, Self::CardNumber, Self::PrivateKey, Self::Unscannable];

    /// The name that a policy uses for this kind.
    pub fn name(self) -> &'static str {
        match self {
            Self::ApiToken => "api_token",
            Self::CardNumber => "card_number",
            Self::PrivateKey => "private_key",
            Self::Unscannable => "unscannable",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl<'a> Scan<'a> {
    /// `placeholders` are never reported, though they may be made to look like tokens.
    pub fn new(placeholders: &'a [String]) -> Self {
        Self { placeholders, kinds: BTreeSet::new() }
    }

    /// Scans a text, such as a URL, both as it is and with its escapes undone.
    pub fn text(&mut self, text: &[u8]) {
        let (plain, is_whole) = escapes::undo(text);
        self.read(&plain);
        // The raw text is scanned too, since what looks like an escape may not be one, as in
        // `like '%4242…'`.
        if plain.len() != text.len() {
            self.read(text);
        }
        if !is_whole {
            self.skip();
        }
    }

    fn read(&mut self, text: &[u8]) {
        let found = [
            (Kind::ApiToken, secrets::has_token(text, self.placeholders)),
            (Kind::CardNumber, card::is_in(text)),
            (Kind::PrivateKey, secrets::has_private_key(text)),
        ];
        self.kinds
            .extend(found.into_iter().filter(|(_, is_found)| *is_found).map(|(kind, _)| kind));
    }

    /// Scans a header's value, and the user and password in it if it is Basic authentication.
    pub fn header(&mut self, value: &[u8]) {
        self.text(value);
        let basic =
            value.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
        if let Some(Ok(pair)) = basic.map(|(_, coded)| BASE64_STANDARD.decode(coded.trim_ascii())) {
            self.text(&pair);
        }
    }

    /// Records that a part of the request could not be read.
    pub fn skip(&mut self) {
        self.kinds.insert(Kind::Unscannable);
    }

    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.kinds.iter().copied()
    }

    pub fn names(&self) -> Vec<String> {
        self.kinds().map(|kind| kind.name().into()).collect()
    }
}

/// Masks findings in text that is about to be logged. Each part between slashes that has a finding
/// is replaced by the name of its kind. If that leaves a finding, the whole text is replaced.
/// Returns `None` if the text has no finding.
pub fn mask(text: &str) -> Option<String> {
    let mask_whole = |text: &str| {
        let mut scan = Scan::new(&[]);
        scan.text(text.as_bytes());
        scan.kinds.first().map(|kind| format!("<{}>", kind.name()))
    };
    let whole = mask_whole(text)?;
    // A key has slashes of its own, and only its first part would be found.
    if secrets::has_private_key(&escapes::undo(text.as_bytes()).0) {
        return Some(format!("<{}>", Kind::PrivateKey.name()));
    }
    let parts: Vec<_> =
        text.split('/').map(|part| mask_whole(part).unwrap_or_else(|| part.into())).collect();
    Some(parts.join("/")).filter(|masked| mask_whole(masked).is_none()).or(Some(whole))
}
