//! Tells escape sequences from plain bytes, in what goes to a terminal and in what comes from it.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
/// CAN and SUB end any sequence.
const CANCELS: [u8; 2] = [0x18, 0x1a];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Plain,
    Escape,
    /// After `ESC (` and its like, or `ESC O` from a keyboard.
    Intermediate,
    Control,
    /// A title, a clipboard's content or another text, up to its terminator.
    Text,
    /// The three bytes that end an old mouse report.
    Mouse(u8),
}

impl State {
    pub fn after(self, byte: u8, is_input: bool) -> Self {
        match (self, byte) {
            (Self::Mouse(1), _) => Self::Plain,
            (Self::Mouse(left), _) => Self::Mouse(left - 1),
            (_, ESCAPE) => Self::Escape,
            (Self::Plain, _) | (Self::Text, BELL) => Self::Plain,
            (_, byte) if !is_input && CANCELS.contains(&byte) => Self::Plain,
            (Self::Escape, b'[') => Self::Control,
            (Self::Escape, b']' | b'P' | b'X' | b'^' | b'_') | (Self::Text, _) => Self::Text,
            (Self::Escape, b'O') if is_input => Self::Intermediate,
            (Self::Escape | Self::Intermediate, 0x20..=0x2f) if !is_input => Self::Intermediate,
            (Self::Control, 0x40..=0x7e) => Self::Plain,
            (Self::Control, _) => Self::Control,
            (state, ..0x20) if !is_input => state,
            _ => Self::Plain,
        }
    }
}

/// A piece of a terminal's input.
#[derive(Debug, PartialEq)]
pub(super) enum Input {
    /// A key that a person has pressed, as the byte that a plain terminal sends for it.
    Key(u8),
    /// The cursor's row, from 1.
    CursorRow(u16),
    /// A reply, pasted text, a key's release, or a key that has no byte.
    Other,
}

#[derive(Default)]
pub(super) struct Keyboard {
    state: State,
    is_pasting: bool,
    /// The start of a sequence that the last read did not finish.
    begun: Vec<u8>,
}

impl Keyboard {
    /// The pieces, which together are all of `typed`. A sequence that two reads share is never a key.
    pub fn split<'a>(&mut self, typed: &'a [u8]) -> Vec<(Input, &'a [u8])> {
        if typed == [ESCAPE] && self.state == State::Plain && !self.is_pasting {
            // It may still be a reply's first byte, so what follows at once is read as its rest.
            (self.state, self.begun) = (State::Escape, vec![ESCAPE]);
            return vec![(Input::Key(ESCAPE), typed)];
        }
        let mut pieces = Vec::new();
        let mut rest = typed;
        while !rest.is_empty() {
            let is_whole = self.state == State::Plain;
            let end = rest.iter().position(|byte| self.ends_a_piece(*byte));
            let (piece, after) = rest.split_at(end.map_or(rest.len(), |last| last + 1));
            let is_meant = is_whole && end.is_some() && !self.is_pasting;
            pieces
                .push((is_meant.then(|| meaning(piece)).flatten().unwrap_or(Input::Other), piece));
            rest = after;
        }
        pieces
    }

    /// After a pause: Esc, or Alt with `]`, was a key and began no sequence.
    pub fn settle(&mut self) {
        self.state = State::Plain;
        self.begun.clear();
    }

    fn ends_a_piece(&mut self, byte: u8) -> bool {
        self.state = self.state.after(byte, true);
        if byte == ESCAPE {
            self.begun.clear();
        }
        if self.begun.len() < 8 {
            self.begun.push(byte);
        }
        match self.begun.as_slice() {
            b"\x1b[200~" => self.is_pasting = true,
            b"\x1b[201~" => self.is_pasting = false,
            b"\x1b[M" => self.state = State::Mouse(3),
            _ => {}
        }
        if self.state == State::Plain {
            self.begun.clear();
        }
        self.state == State::Plain
    }
}

/// Knows the encodings that agents turn on: kitty's keyboard protocol and xterm's `modifyOtherKeys`.
fn meaning(piece: &[u8]) -> Option<Input> {
    if let [byte] = piece {
        return Some(Input::Key(*byte));
    }
    let (last, parameters) = piece.strip_prefix(b"\x1b[")?.split_last()?;
    let parameters: Vec<_> = str::from_utf8(parameters).ok()?.split(';').collect();
    let (code, modifiers) = match (last, parameters.as_slice()) {
        (b'R', [row, _]) => return row.parse().ok().map(Input::CursorRow),
        (b'u', [code]) => (*code, "1"),
        (b'u', [code, modifiers, ..]) | (b'~', ["27", modifiers, code]) => (*code, *modifiers),
        _ => return None,
    };
    let (modifiers, event) = modifiers.split_once(':').unwrap_or((modifiers, "1"));
    let code: u8 = code.split(':').next()?.parse().ok()?;
    // Caps Lock and Num Lock are the two highest bits.
    match (modifiers.parse::<u16>().unwrap_or(1).checked_sub(1)? & 0x3f, event) {
        (0, "1") => Some(Input::Key(code)),
        (4, "1") => Some(Input::Key(code & 0x1f)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(reads: &[&[u8]]) -> Vec<u8> {
        let mut keyboard = Keyboard::default();
        let mut keys = Vec::new();
        for read in reads {
            let pieces = keyboard.split(read);
            assert_eq!(pieces.iter().flat_map(|it| it.1).copied().collect::<Vec<_>>(), *read);
            keys.extend(
                pieces
                    .iter()
                    .filter_map(|it| if let Input::Key(key) = it.0 { Some(key) } else { None }),
            );
        }
        keys
    }

    #[test]
    fn a_key_is_known_in_each_encoding_and_its_release_is_not() {
        let typed =
            b"\x1d\x1b[93;5u\x1b[93;5:3u\x1b[27;5;93~a\x1b[97u\x1b[97;129u\x1b[97;1:3u\x1b[97;3u";
        assert_eq!(keys(&[typed]), b"\x1d\x1d\x1daaa");
    }

    #[test]
    fn no_reply_and_no_pasted_text_holds_a_key_however_it_is_split() {
        let replies: [&[u8]; 8] = [
            b"\x1b]l\x1da\x1b\\",
            b"\x1b]52;c;aaro\x07",
            b"\x1bP>|tmux 3.5a\x1b\\",
            b"\x1b[0n",
            b"\x1b[?97u",
            b"\x1b[M aa",
            b"\x1bOa",
            b"\x1b[200~\x1da\x1b[97u\x1b[201~",
        ];
        let mut random = fastrand::Rng::with_seed(20);
        for _ in 0..2000 {
            let mut all: Vec<u8> =
                (0..4).flat_map(|_| random.choice(replies).unwrap()).copied().collect();
            all.push(b'z');
            let reads: Vec<_> = all.chunks(random.usize(1..20)).collect();
            let mut found = keys(&reads);
            // Esc closes a question, and answers none.
            found.retain(|key| *key != ESCAPE);
            assert_eq!(found, b"z", "{}", all.escape_ascii());
        }
    }
}
