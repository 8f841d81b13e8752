//! Prints for the operator.

use std::io::{self, ErrorKind, Write};

use bulkhead_proto::text::printable;

/// Prints on standard error. Each line is escaped, since paths and a policy's text end up here.
pub fn print(lines: &[String]) {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    // There is nowhere left to say that standard error is closed.
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn print_error(message: &str) {
    print(&format!("bulkhead: error: {message}").lines().map(String::from).collect::<Vec<_>>());
}

/// Writes the bytes as they are, with no escaping. A reader that has seen enough, as `head` has, is no error.
pub fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
