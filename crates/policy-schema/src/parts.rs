//! The policy in force is one text, joined from several files. Each part after the first begins with a comment that
//! names it, so whoever has the text can tell where a rule comes from.

const HEADING: &str = "\n//:bulkhead ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The box's own policy.
    Own,
    /// The machine's or the user's policy. Nothing in another part lifts its forbids.
    Binding,
    Defaults,
    /// What `bulkhead allow` has remembered.
    Grants,
    /// What a run's flags and preset add. It is in no file.
    Run,
}

pub struct Part<'a> {
    pub origin: Origin,
    pub name: &'a str,
    /// The offset of `text` in the whole.
    pub start: usize,
    pub text: &'a str,
}

impl Origin {
    const WORDS: [(Self, &str); 5] = [
        (Self::Own, "own"),
        (Self::Binding, "binding"),
        (Self::Defaults, "defaults"),
        (Self::Grants, "grants"),
        (Self::Run, "run"),
    ];

    /// Returns `rules` with their heading, to be appended to a policy. With no rules it is empty.
    pub fn part(self, name: &str, rules: &str) -> String {
        let Some((_, word)) = Self::WORDS.iter().find(|it| it.0 == self && !rules.is_empty())
        else {
            return String::new();
        };
        format!("{HEADING}{word} {}\n{rules}", bulkhead_proto::text::printable(name))
    }
}

/// There is always a first part, which is called `path`.
pub fn parts<'a>(path: &'a str, text: &'a str) -> Vec<Part<'a>> {
    let mut parts = vec![Part { origin: Origin::Own, name: path, start: 0, text }];
    for (at, _) in text.match_indices(HEADING) {
        let heading = || {
            let (line, rest) = text.get(at + HEADING.len()..)?.split_once('\n')?;
            let (word, name) = line.split_once(' ')?;
            let (origin, _) = Origin::WORDS.into_iter().find(|it| it.1 == word)?;
            Some(Part { origin, name, start: text.len() - rest.len(), text: rest })
        };
        if let (Some(next), Some(last)) = (heading(), parts.last_mut()) {
            last.text = text.get(last.start..at).unwrap_or_default();
            parts.push(next);
        }
    }
    parts
}
