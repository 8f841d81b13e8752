//! Draws over the job's screen, and puts back what was there.
//!
//! A terminal cannot be asked what it shows, so the job's output also goes to a model of one.

use std::num::NonZeroU16;

use bulkhead_proto::text::printable;
use unicode_width::UnicodeWidthChar;
use vt100::{Cell, Color, Parser};

use super::sequences::State;

/// The model needs two rows and columns, and takes 32 bytes for each cell.
const SIDES: std::ops::RangeInclusive<u16> = 2..=1000;
const USUAL_SIZE: (u16, u16) = (24, 80);

pub(super) struct Screen {
    model: Parser,
    state: State,
    /// The bytes that the job's last character still lacks.
    missing_bytes: u32,
    /// The terminal keeps one saved cursor, and the job is using it.
    has_saved_cursor: bool,
    cover: Cover,
}

#[derive(Clone, Copy, PartialEq)]
enum Cover {
    None,
    LastRow,
    AllRows,
    AlternateScreen,
}

impl Screen {
    pub fn new() -> Self {
        let model = Parser::new(side(USUAL_SIZE.0), side(USUAL_SIZE.1), 0);
        Self {
            model,
            state: State::Plain,
            missing_bytes: 0,
            has_saved_cursor: false,
            cover: Cover::None,
        }
    }

    pub fn resize(&mut self, rows: u16, columns: u16, out: &mut Vec<u8>) {
        let (rows, columns) = if rows == 0 || columns == 0 { USUAL_SIZE } else { (rows, columns) };
        self.uncover(out);
        self.model.set_size(side(rows), side(columns));
    }

    pub fn show(&mut self, output: &[u8], out: &mut Vec<u8>) {
        self.uncover(out);
        for &byte in output {
            if self.state == State::Escape && matches!(byte, b'7' | b'8') {
                self.has_saved_cursor = byte == b'7';
            }
            self.state = self.state.after(byte, false);
            self.missing_bytes = match byte.leading_ones() {
                1 => self.missing_bytes.saturating_sub(1),
                ones => ones.saturating_sub(1),
            };
        }
        self.model.process(output);
        out.extend(output);
    }

    /// Whether the job's output ends between sequences and characters, so that nothing drawn now becomes part of one.
    pub fn can_be_drawn_on(&self) -> bool {
        self.state == State::Plain && self.missing_bytes == 0
    }

    /// Ends a sequence that the job has left open, which would otherwise hide the notice for good.
    pub fn end_sequence(&mut self, out: &mut Vec<u8>) {
        self.show(b"\x18\x1b\\", out);
    }

    pub fn is_covered(&self) -> bool {
        self.cover != Cover::None
    }

    /// The model starts on its first row and the job wherever the operator's shell was. This moves the model to match.
    pub fn align(&mut self, cursor_row: u16) {
        let (row, column) = self.model.screen().cursor_position();
        let (distance, way) =
            (cursor_row.abs_diff(row + 1), if cursor_row > row { 'T' } else { 'S' });
        if distance > 0 {
            self.model.process(
                format!("\x1b[{distance}{way}\x1b[{cursor_row};{}H", column + 1).as_bytes(),
            );
        }
    }

    pub fn notice(&mut self, text: &str, out: &mut Vec<u8>) {
        let (rows, columns) = self.size();
        let line = wrapped(text, columns).swap_remove(0);
        self.draw(&format!("\x1b[{rows}H\x1b[0m\x1b[2K\x1b[7m{line}"), out);
        self.cover = Cover::LastRow;
    }

    /// Fills the screen. If that is too short, `body` is cut and `footer` stays.
    pub fn page(&mut self, body: &[String], footer: &[String], out: &mut Vec<u8>) {
        if !matches!(self.cover, Cover::AllRows | Cover::AlternateScreen) {
            self.uncover(out);
            self.cover = Cover::AllRows;
            if !self.model.screen().alternate_screen() {
                // The rows from before the run are not in the model, so the terminal has to keep them.
                self.cover = Cover::AlternateScreen;
                out.extend(b"\x1b[?1049h");
            }
        }
        let (rows, columns) = self.size();
        let wrap =
            |lines: &[String]| lines.iter().flat_map(|it| wrapped(it, columns)).collect::<Vec<_>>();
        let (mut lines, footer) = (wrap(body), wrap(footer));
        let room = usize::from(rows).saturating_sub(footer.len()).max(2);
        if lines.len() > room {
            lines.truncate(room - 1);
            lines.extend(
                wrapped("(cut: `bulkhead approve` shows it all)", columns).into_iter().take(1),
            );
        }
        let mut lines = lines.into_iter().chain(footer);
        let row = |row| format!("\x1b[{row}H\x1b[0m\x1b[2K{}", lines.next().unwrap_or_default());
        let text: String = (1..=rows).map(row).collect();
        // Even if that costs the job its saved cursor, since its modes must not decide what the question shows.
        out.extend(with_plain_modes(&text).bytes());
    }

    pub fn uncover(&mut self, out: &mut Vec<u8>) {
        let (rows, _) = self.size();
        match std::mem::replace(&mut self.cover, Cover::None) {
            Cover::None => {}
            Cover::LastRow => self.draw(&self.row(rows - 1), out),
            Cover::AllRows => {
                self.draw(&(0..rows).map(|row| self.row(row)).collect::<String>(), out)
            }
            Cover::AlternateScreen => out.extend(b"\x1b[?1049l"),
        }
    }

    fn size(&self) -> (u16, u16) {
        let (rows, columns) = self.model.screen().size();
        (rows.get(), columns.get())
    }

    /// Leaves the cursor and the colours as the job has them.
    fn draw(&self, text: &str, out: &mut Vec<u8>) {
        let model = self.model.screen();
        let text = if self.has_saved_cursor {
            let (row, column) = model.cursor_position();
            format!("{text}\x1b[{};{}H{}", row + 1, column + 1, model.attributes_formatted())
        } else {
            with_plain_modes(text)
        };
        out.extend(text.bytes());
    }

    /// The model's own formatting moves on with line feeds, which would scroll inside the job's margins.
    fn row(&self, row: u16) -> String {
        let mut text = format!("\x1b[{}H\x1b[0m\x1b[2K", row + 1);
        for column in 0..self.size().1 {
            let cell =
                self.model.screen().cell(row, column).filter(|it| !it.is_wide_continuation());
            if let Some(cell) =
                cell.filter(|it| it.has_contents() || it.bgcolor() != Color::Default)
            {
                let contents = if cell.has_contents() { cell.contents() } else { "\x1b[X" };
                text += &format!("\x1b[{}G\x1b[0{}m{contents}", column + 1, style(cell));
            }
        }
        text
    }
}

/// Rows are then counted from the screen's top and not from the job's margin, letters are letters, and the terminal
/// shows what it is sent at once. Restoring the cursor brings the job's modes back.
fn with_plain_modes(text: &str) -> String {
    format!("\x1b7\x1b[?6l\x0f\x1b(B{text}\x1b8\x1b[?2026l")
}

fn side(length: u16) -> NonZeroU16 {
    NonZeroU16::new(length.clamp(*SIDES.start(), *SIDES.end())).unwrap_or(NonZeroU16::MIN)
}

fn style(cell: &Cell) -> String {
    let colour = |colour: Color, base: u8| match colour {
        Color::Default => String::new(),
        Color::Idx(index @ ..8) => format!(";{}", base + index),
        Color::Idx(index @ ..16) => format!(";{}", base + 52 + index),
        Color::Idx(index) => format!(";{};5;{index}", base + 8),
        Color::Rgb(red, green, blue) => format!(";{};2;{red};{green};{blue}", base + 8),
    };
    let flags = [
        (cell.bold(), ";1"),
        (cell.dim(), ";2"),
        (cell.italic(), ";3"),
        (cell.underline(), ";4"),
        (cell.inverse(), ";7"),
    ];
    let flags: String = flags.iter().filter(|it| it.0).map(|it| it.1).collect();
    format!("{flags}{}{}", colour(cell.fgcolor(), 30), colour(cell.bgcolor(), 40))
}

/// At least one line. None reaches the last column, where a terminal might scroll.
fn wrapped(text: &str, columns: u16) -> Vec<String> {
    let (mut lines, mut line, mut width) = (Vec::new(), String::new(), 0);
    for character in printable(text).chars().map(|it| if it.is_control() { ' ' } else { it }) {
        let own = character.width().unwrap_or(1);
        if width + own >= usize::from(columns) {
            lines.push(std::mem::take(&mut line));
            width = 0;
        }
        line.push(character);
        width += own;
    }
    lines.push(line);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: [&str; 27] = [
        "plain ",
        "日本",
        "é\u{301}",
        "🙂",
        "\r\n",
        "\t",
        "\x08",
        "\x1b[H",
        "\x1b[999;999H",
        "\x1b[2A",
        "\x1b[K",
        "\x1b[2J",
        "\x1b[31;1m",
        "\x1b[48;5;200m",
        "\x1b[0m",
        "\x1b[2;4r",
        "\x1b[r",
        "\x1b[3L",
        "\x1b[2M",
        "\x1b[3@",
        "\x1b[2P",
        "\x1b[5X",
        "\x1bM",
        "\x1b[2T",
        "\x1b[?1049h",
        "\x1b[?1049l",
        "\x1b]0;title\x07",
    ];

    #[test]
    fn whatever_was_drawn_the_terminal_ends_as_the_job_left_it() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut screen = Screen::new();
            screen.resize(6, 20, &mut Vec::new());
            let all: String = (0..40).map(|_| random.choice(OUTPUT).unwrap()).collect();
            let mut out = Vec::new();
            for chunk in all.as_bytes().chunks(random.usize(1..30)) {
                screen.show(chunk, &mut out);
                if screen.can_be_drawn_on() {
                    screen.notice("wants \x1b[2J 日本語日本語日本語日本語", &mut out);
                    if random.bool() {
                        screen.page(&["long\n".repeat(40)], &["keys".into()], &mut out);
                    }
                }
            }
            screen.uncover(&mut out);
            let [with, without] = [&out, all.as_bytes()].map(|bytes| {
                let mut terminal = Parser::new(side(6), side(20), 0);
                terminal.process(bytes);
                let shown = terminal.screen();
                (
                    shown.rows(0, 20).map(|it| it.trim_end().to_owned()).collect::<Vec<_>>(),
                    shown.cursor_position(),
                )
            });
            // Leaving the alternate screen while not on it brings back the cursor of whoever last entered it.
            let leaves_twice = all
                .split("\x1b[?1049h")
                .enumerate()
                .any(|(nth, it)| it.matches("1049l").count() > nth.min(1));
            assert!(leaves_twice || with == without, "seed {seed}: {all:?}\n{with:?}\n{without:?}");
        }
    }

    #[test]
    fn no_output_and_no_size_makes_the_model_panic() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut screen, mut out) = (Screen::new(), Vec::new());
            for _ in 0..300 {
                let mut number =
                    || [random.u16(..12), random.u16(..)][usize::from(random.u8(..) == 0)];
                let sequence = format!("\x1b[{};{}{}", number(), number(), random.char('@'..='z'));
                match random.u8(..12) {
                    0 => screen.resize(random.u16(1..9), random.u16(1..9), &mut out),
                    1 => screen.align(random.u16(..12)),
                    2 => screen.notice("日本", &mut out),
                    3 => screen
                        .show(&[0x1b, random.choice(*b"78cDEM").unwrap(), random.u8(..)], &mut out),
                    4 => screen.show(b"\x1b[?6h", &mut out),
                    5 | 6 => screen.show(sequence.as_bytes(), &mut out),
                    _ => screen.show(random.choice(OUTPUT).unwrap().as_bytes(), &mut out),
                }
            }
            assert!(screen.size().0 < 9 || screen.size() == USUAL_SIZE);
        }
    }
}
