//! Prints the log's decisions, for `bulkhead log`.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use crate::error::LogError;
use crate::filter::Filter;
use crate::printing::{json_of, line_of};
use crate::reader::Reader;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default)]
pub struct ShowOptions {
    pub filter: Filter,
    /// One JSON object for each decision, in place of the line for people.
    pub json: bool,
    /// Keep waiting for new decisions.
    pub follow: bool,
}

/// Prints every readable decision, then fails if a line was damaged. Output that is closed early,
/// as by `head`, is not a failure.
pub fn show(
    log_folder: &Path,
    options: &ShowOptions,
    out: &mut impl Write,
) -> Result<(), LogError> {
    let reader = Reader::open(log_folder, options.filter.clone(), options.follow)?;
    match print(reader, options, &mut BufWriter::new(out)) {
        Err(LogError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn print(mut reader: Reader, options: &ShowOptions, out: &mut impl Write) -> Result<(), LogError> {
    loop {
        let mut first_error = None;
        for decision in &mut reader {
            match decision {
                Ok(decision) if options.json => writeln!(out, "{}", json_of(&decision)),
                Ok(decision) => writeln!(out, "{}", line_of(&decision)),
                Err(error) => {
                    first_error.get_or_insert(error);
                    Ok(())
                }
            }
            .map_err(LogError::Output)?;
        }
        out.flush().map_err(LogError::Output)?;
        match first_error {
            Some(error) => return Err(error),
            None if options.follow => std::thread::sleep(FOLLOW_INTERVAL),
            None => return Ok(()),
        }
    }
}
