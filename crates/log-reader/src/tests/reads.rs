//! The log's permitted reads: their order, their chain and their recovery from a crash.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use bulkhead_audit_log::reads::{FILES, Position, Read};
use bulkhead_audit_log::{HEAD_NAME, Limits, Rotation, Writer, names};
use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{LogError, ShowOptions, decisions, show, verify};

/// Writes decisions whose resources count up from 0, so that their order can be checked.
struct TestLog {
    folder: TempDir,
    limits: Limits,
    writer: Writer,
    count: usize,
}

impl TestLog {
    fn new(reads: Rotation) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let limits = Limits { lines: Rotation { file_bytes: 4000, kept_bytes: u64::MAX }, reads };
        let writer = Writer::open(folder.path(), limits).unwrap();
        Self { folder, limits, writer, count: 0 }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn restart(&mut self) {
        self.writer = Writer::open(self.path(), self.limits).unwrap();
    }

    /// In `batch`, `r` is a read, `d` is a denial, and a space ends a line.
    fn write(&mut self, batch: &str) {
        let mut reads = Vec::new();
        let mut lines = String::new();
        for kinds in batch.split(' ') {
            let mut denials = Vec::new();
            for kind in kinds.chars() {
                let before = Position(lines.lines().count() as u64 + 1, denials.len());
                match kind {
                    'r' => reads.push(read(self.count, before)),
                    _ => denials.push(denial(self.count)),
                }
                self.count += 1;
            }
            if !denials.is_empty() {
                lines += &line(&denials);
            }
        }
        if !reads.is_empty() {
            self.writer.append_reads(&reads).unwrap();
        }
        self.writer.append(lines.as_bytes()).unwrap();
    }

    fn files(&self) -> Vec<PathBuf> {
        FILES.list(self.path()).unwrap().into_iter().map(|(_, path)| path).collect()
    }

    fn numbers(&self) -> Vec<usize> {
        decisions(self.path()).unwrap().map(|it| it.unwrap().resource.parse().unwrap()).collect()
    }

    fn printed(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let options = ShowOptions { json: true, ..ShowOptions::default() };
        let _ = show(self.path(), &options, &mut out);
        out
    }
}

/// Its clock runs backwards.
fn read(number: usize, before: Position) -> Read<'static> {
    Read {
        time: 1_800_000_000_000 - number as u64,
        resource: number.to_string().into(),
        operation: "read_content".into(),
        caller: "shell".into(),
        rule: "all".into(),
        cause: "permitted".into(),
        description: None,
        reason: None,
        run_id: "run".into(),
        before,
    }
}

fn denial(number: usize) -> Value {
    let attributes = [
        (names::ACTION, "fs:read"),
        (names::RESOURCE, &number.to_string()),
        (names::VERDICT, "deny"),
        (names::CAUSE, "forbidden"),
        (names::RULE, "none"),
    ]
    .map(|(key, text)| json!({"key": key, "value": {"stringValue": text}}));
    json!({"timeUnixNano": "1", "attributes": attributes})
}

fn line(records: &[Value]) -> String {
    let scope = json!({"scope": {"name": names::POLICY_SCOPE}, "logRecords": records});
    let resource = json!({"attributes": [{"key": "any"}]});
    format!("{}\n", json!({"resourceLogs": [{"resource": resource, "scopeLogs": [scope]}]}))
}

const SMALL_FILES: Rotation = Rotation { file_bytes: 400, kept_bytes: u64::MAX };

#[test]
fn reads_keep_their_places_through_restarts_and_rotation_whatever_the_clock_says() {
    let mut random = Rng::with_seed(18);
    for _ in 0..8 {
        let mut log = TestLog::new(SMALL_FILES);
        let mut follower = decisions(log.path()).unwrap();
        let mut followed = Vec::<usize>::new();
        for _ in 0..20 {
            let kinds = (0..random.usize(1..12)).flat_map(|_| random.choice(['r', 'r', 'd', ' ']));
            log.write(&kinds.collect::<String>());
            match random.u8(..3) {
                0 => log.restart(),
                1 => continue,
                _ => {}
            }
            followed
                .extend(follower.by_ref().map(|it| it.unwrap().resource.parse::<usize>().unwrap()));
            assert!(followed.iter().copied().eq(0..log.count), "{followed:?}");
        }
        assert!(log.files().len() > 1 && log.numbers().into_iter().eq(0..log.count));
        assert!(
            verify(log.path())
                .unwrap()
                .to_string()
                .ends_with("\nnothing has been dropped by age\n")
        );
    }
}

#[test]
fn a_followed_read_waits_for_the_line_before_it() {
    let mut log = TestLog::new(SMALL_FILES);
    let mut follower = decisions(log.path()).unwrap();
    log.writer.append_reads(&[read(1, Position(1, 1))]).unwrap();
    assert!(follower.next().is_none());
    // After a crash the line never comes, and the read is still printed.
    assert!(!log.printed().is_empty());
    log.write("d");
    assert_eq!(follower.map(|it| it.unwrap().resource).collect::<Vec<_>>(), ["0", "1"]);
}

#[test]
fn reads_push_out_only_reads_and_verification_says_how_many() {
    let mut log = TestLog::new(Rotation { file_bytes: 400, kept_bytes: 1500 });
    log.write("d");
    (0..40).for_each(|_| log.write(&"r".repeat(50)));
    let verified = verify(log.path()).unwrap();
    let dropped = verified.reads.dropped as usize;
    assert!(dropped > 1000);
    assert!(log.numbers().into_iter().eq([0].into_iter().chain(dropped + 1..log.count)));
    let text = verified.to_string();
    assert!(text.contains("\nno denial, command, change or request has been dropped by age\n"));
    assert!(text.contains(&format!(
        "dropped by age: reads 1 to {dropped}, with any permitted read or lookup before 2027-"
    )));

    fs::remove_file(&log.files()[0]).unwrap();
    assert!(verify(log.path()).unwrap_err().to_string().contains("reads are missing before read"));
}

#[test]
fn any_change_to_what_the_reads_say_is_found_even_after_another_run() {
    let mut random = Rng::with_seed(19);
    for round in 0..70 {
        let mut log = TestLog::new(Rotation { file_bytes: 1, kept_bytes: u64::MAX });
        (0..3).for_each(|_| log.write("rrdr"));
        let before = log.printed();
        let files = log.files();
        let at = random.usize(..3);
        let other = &files[(at + random.usize(1..3)) % 3];
        let mut bytes = fs::read(&files[at]).unwrap();
        let byte = random.usize(..bytes.len());
        match round % 7 {
            0 => fs::remove_file(&files[at]).unwrap(),
            1 => files.iter().for_each(|file| fs::remove_file(file).unwrap()),
            2 => drop(fs::copy(other, &files[at]).unwrap()),
            3 => drop(fs::copy(other, FILES.path(log.path(), 4)).unwrap()),
            4 => fs::write(&files[at], &bytes[..byte]).unwrap(),
            _ => {
                bytes[byte] ^= 1 << random.u8(..8);
                fs::write(&files[at], bytes).unwrap();
            }
        }
        // A few bits are only padding.
        if round % 7 >= 4 && log.printed() == before {
            continue;
        }
        assert!(verify(log.path()).is_err(), "round {round}");
        log.restart();
        log.write("rd");
        assert!(verify(log.path()).is_err(), "round {round}");
    }
}

#[test]
fn an_append_that_a_crash_has_kept_from_the_head_is_never_shown_and_is_replaced() {
    let mut log = TestLog::new(Limits::default().reads);
    log.write("rdr");
    let head = fs::read(log.path().join(HEAD_NAME)).unwrap();
    log.writer.append_reads(&[read(99, Position(1, 0))]).unwrap();
    fs::write(log.path().join(HEAD_NAME), head).unwrap();
    fs::File::options().append(true).open(&log.files()[0]).unwrap().write_all(b"torn").unwrap();
    for count in [3, 5] {
        assert!(log.numbers().into_iter().eq(0..count));
        verify(log.path()).unwrap();
        log.restart();
        log.write("rr");
    }
}

#[test]
fn a_damaged_file_of_reads_is_named_and_the_rest_is_shown() {
    let mut log = TestLog::new(Rotation { file_bytes: 1, kept_bytes: u64::MAX });
    (0..2).for_each(|_| log.write("rd"));
    fs::write(&log.files()[0], "garbage").unwrap();
    let mut out = Vec::new();
    let error = show(log.path(), &ShowOptions::default(), &mut out).unwrap_err();
    assert!(error.to_string().contains("records.reads.000001.gz is damaged"), "{error}");
    assert_eq!(String::from_utf8(out).unwrap().lines().count(), 3);
    assert!(matches!(verify(log.path()), Err(LogError::Broken { .. })));

    // No filter that leaves reads out opens their files.
    let mut options = ShowOptions::default();
    options.filter.denied = true;
    show(log.path(), &options, &mut Vec::new()).unwrap();
}
