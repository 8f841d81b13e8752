//! Prints escaped lines, in colour and through a pager if they go to a terminal.

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::process::{Child, Command, Stdio};

use bulkhead_launcher::style::{Palette, Style};
use bulkhead_proto::text::printable;

pub(super) struct Pager {
    out: BufWriter<Box<dyn Write>>,
    child: Option<Child>,
    palette: Palette,
    failure: Option<io::Error>,
}

impl Pager {
    pub fn open(may_page: bool) -> Self {
        let mut child = (may_page && io::stdout().is_terminal()).then(start).flatten();
        let out: Box<dyn Write> = match child.as_mut().and_then(|child| child.stdin.take()) {
            Some(input) => Box::new(input),
            None => Box::new(io::stdout()),
        };
        Self { out: BufWriter::new(out), child, palette: Palette::of(&io::stdout()), failure: None }
    }

    /// Tabs and a last carriage return are kept, so that a patch of ordinary text still applies.
    pub fn line(&mut self, style: Style, line: &str) {
        let (line, ending) = line.strip_suffix('\r').map_or((line, "\n"), |line| (line, "\r\n"));
        let mut text = line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
        if !matches!(style, Style::Plain) {
            text = self.palette.paint(style, &text);
        }
        if self.failure.is_none() {
            self.failure = write!(self.out, "{text}{ending}").err();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.failure.is_some()
    }

    /// Waits for the pager. A reader that has seen enough is no failure.
    pub fn finish(self) -> io::Result<()> {
        let Self { mut out, child, failure, .. } = self;
        let failure = failure.or_else(|| out.flush().err());
        drop(out);
        if let Some(mut child) = child {
            child.wait()?;
        }
        failure.filter(|error| error.kind() != ErrorKind::BrokenPipe).map_or(Ok(()), Err)
    }
}

/// `None` if the operator has declined a pager, or has none.
fn start() -> Option<Child> {
    let mut command = match std::env::var_os("PAGER") {
        Some(pager) if pager.is_empty() => return None,
        Some(pager) => {
            let mut shell = Command::new("/bin/sh");
            shell.arg("-c").arg(pager);
            shell
        }
        None => Command::new("less"),
    };
    // As git does: quit if one screen is enough, show colour, and leave the text on the screen.
    if std::env::var_os("LESS").is_none() {
        command.env("LESS", "FRX");
    }
    command.stdin(Stdio::piped()).spawn().ok()
}
