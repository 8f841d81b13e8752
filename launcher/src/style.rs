//! Colour, for a terminal whose user has not declined it.

use std::io::IsTerminal;

/// Each value is the style's ANSI code.
#[derive(Clone, Copy)]
pub enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// What one stream can show.
#[derive(Clone, Copy)]
pub struct Palette {
    colour: bool,
}

impl Palette {
    pub fn of(stream: &impl IsTerminal) -> Self {
        let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { colour: stream.is_terminal() && !declined && !dumb }
    }

    pub fn paint(self, style: Style, text: &str) -> String {
        if self.colour { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.to_owned() }
    }
}
