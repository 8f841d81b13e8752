//! Measures how fast the scanner works, and how many findings a tree of source code gives. It
//! prints remarks for bench.py.
//!
//! Each file is scanned as a request's body. `--list` names the files that have a finding.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_scanner::{Kind, Scan};
use serde_json::json;

const SOURCE: [&str; 10] = ["rs", "c", "h", "cc", "py", "js", "ts", "go", "sh", "toml"];

#[derive(Default)]
struct Tally {
    files: usize,
    bytes: usize,
    time: Duration,
    found: BTreeMap<Kind, Vec<PathBuf>>,
}

fn main() -> io::Result<()> {
    let (flags, trees): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word == "--list");
    let mut plain = Tally::default();
    let mut quoted = Tally::default();
    for tree in &trees {
        visit(Path::new(tree), &mut |path, text| {
            plain.scan(path, text);
            quoted.scan(path, &json!({ "content": text }).to_string());
        })?;
    }
    if plain.files == 0 {
        return Err(io::Error::other("name a folder that holds source code"));
    }
    let mut output = io::stdout().lock();
    for (form, tally) in [("as they are", &plain), ("as JSON strings", &quoted)] {
        let mebibytes = tally.bytes as f64 / f64::from(1 << 20);
        let counts = Kind::ALL
            .map(|kind| format!("{} {}", kind.name(), tally.found.get(&kind).map_or(0, Vec::len)));
        let remark = format!(
            "{} source files {form}, {mebibytes:.0} MiB, at {:.0} MiB/s. Files with a finding: {}.",
            tally.files,
            mebibytes / tally.time.as_secs_f64(),
            counts.join(", "),
        );
        writeln!(output, "{}", json!({ "key": "scan", "remark": remark }))?;
    }
    if !flags.is_empty() {
        for (kind, paths) in &plain.found {
            paths.iter().for_each(|path| eprintln!("{} {}", kind.name(), path.display()));
        }
    }
    Ok(())
}

fn visit(folder: &Path, each: &mut impl FnMut(&Path, &str)) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let path = entry.path();
        if kind.is_dir() {
            visit(&path, each)?;
        } else if kind.is_file()
            && path.extension().is_some_and(|end| SOURCE.iter().any(|it| end == *it))
        {
            each(&path, &String::from_utf8_lossy(&std::fs::read(&path)?));
        }
    }
    Ok(())
}

impl Tally {
    fn scan(&mut self, path: &Path, body: &str) {
        let mut scan = Scan::new(&[]);
        let start = Instant::now();
        bulkhead_body_scanner::scan_body(&mut scan, body.as_bytes(), "");
        self.time += start.elapsed();
        self.files += 1;
        self.bytes += body.len();
        scan.kinds().for_each(|kind| self.found.entry(kind).or_default().push(path.into()));
    }
}
