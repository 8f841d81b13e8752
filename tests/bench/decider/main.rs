//! Measures the decider in process, with its real history and log, and prints a JSON line for each
//! row. Times are `[q1, median, q3]` in seconds. A wrong verdict ends the run.
//!
//! The arguments are the keys of the rows to run, or none for all.

mod embedded;
mod growth;
mod plain;
mod test_box;
mod timing;

use std::process::ExitCode;

use serde_json::Value as Json;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Row = fn() -> Result<Json>;

/// `flat` is first, so that memory which another row has freed cannot hide growth.
const ROWS: [(&str, Row); 8] = [
    ("flat", plain::flat),
    ("decision", plain::beside_stock),
    ("rules", plain::more_rules),
    ("count", growth::count),
    ("sum", growth::sum),
    ("formerly", growth::formerly),
    ("since", growth::since),
    ("restart", growth::restart),
];

fn main() -> ExitCode {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("decider-bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(chosen: &[String]) -> Result<()> {
    let keys = ROWS.map(|(key, _)| key);
    if let Some(unknown) = chosen.iter().find(|key| !keys.contains(&key.as_str())) {
        return Err(format!("no row is called {unknown:?}; there are {}", keys.join(", ")).into());
    }
    for (key, measure) in ROWS {
        if chosen.is_empty() || chosen.iter().any(|it| it == key) {
            let mut line = measure().map_err(|error| format!("{key}: {error}"))?;
            line.as_object_mut().ok_or("a row is not an object")?.insert("key".into(), key.into());
            println!("{line}");
        }
    }
    Ok(())
}
