//! What permitted reads cost on disk, and what they push out of the log and the journal.

use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_audit_log::{Limits, Rotation, Writer};
use bulkhead_bus::proto::{Ask, Ending, FileOperation};
use bulkhead_log_reader::{decisions, verify};
use bulkhead_policy::decision::{Decision, Label, Mode};
use bulkhead_policy::journal::{self, Entry, Journal, JournaledAsk, Series};
use bulkhead_policy::record::{Encoder, Record};
use bulkhead_policy::request::describe;

use super::fixture::*;

/// Paths like those of a large project, with names that seldom repeat.
fn project_paths(count: usize) -> Vec<String> {
    const WORDS: &str = "account api auth billing cache client config context error event form \
        handler index invoice layout list model order parser payment query route schema search \
        server session store stream table token user util view worker";
    let words: Vec<_> = WORDS.split(' ').collect();
    let mut random = fastrand::Rng::with_seed(18);
    let mut word = || words[random.usize(..words.len())];
    let path = |_| format!("~/work/shop/src/{}/{}/{}_{}.ts", word(), word(), word(), word());
    (0..count).map(path).collect()
}

fn bytes_of_reads(folder: &Path) -> u64 {
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let compressed = files.filter(|path| path.extension().is_some_and(|it| it == "gz"));
    compressed.map(|path| path.metadata().unwrap().len()).sum()
}

/// The bytes that each read takes in the log and the journal, if they come so many to a batch.
fn bytes_for_each_read(batch_size: usize) -> u64 {
    const COUNT: usize = 400;
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(folder.path(), Limits::default()).unwrap();
    let mut journal = Journal::new(folder.path(), journal::Limits::default());
    let mut encoder = Encoder::new("box", "5f0c2a7be1d94c38a6b0e4f7193d82c5").unwrap();
    let description = Some("The agent can read the project.".into());
    let rule =
        Label { id: "project_read".into(), description, mode: Mode::Enforce, ..Label::default() };
    let decision = Decision::Permitted(vec![rule.into()]);
    let home = vocabulary().home;
    let mut random = fastrand::Rng::with_seed(7);
    let mut time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let mut number = 0;
    for paths in project_paths(COUNT).chunks(batch_size) {
        let mut records = Vec::new();
        let mut entries = Vec::new();
        time += Duration::from_nanos(random.u64(..2_000_000_000));
        for path in paths {
            time += Duration::from_nanos(random.u64(..200_000));
            number += 1;
            let id = format!("9c41e07ab35d28f6-{number}");
            let ask = Ask { id, ..file(FileOperation::ReadMetadata, path) };
            let subject = describe(&ask, &home, |_| false).unwrap();
            records.push((time, Record::Decision { subject, decision: decision.clone() }));
            let steps = vec![JournaledAsk::new(ask, &decision, false)];
            entries.push((time, Series::of(&steps, false), Entry::Operation(steps)));
        }
        journal.append(&entries);
        let encoded = encoder.encode(&records, false);
        assert!(encoded.lines.is_empty());
        writer.append_reads(&encoded.reads).unwrap();
    }
    bytes_of_reads(folder.path()) / COUNT as u64
}

#[test]
fn a_read_takes_at_most_100_bytes_even_in_small_batches() {
    let bytes = [1, 2, 3, 10, 400].map(bytes_for_each_read);
    assert!(bytes.iter().all(|bytes| *bytes <= 100), "{bytes:?}");
}

#[test]
fn a_flood_of_reads_pushes_out_only_older_reads() {
    let taint = r#"when temporal { formerly within 1h Box::Action::"fs:read"::response{ input.labels.sensitive: true } }"#;
    let small = Rotation { file_bytes: 500, kept_bytes: 1000 };
    let medium = Rotation { file_bytes: 30_000, kept_bytes: 60_000 };
    let fixture = Fixture::with_limits(
        &permit_all_but(&[rule("forbid", "offline", "net:connect", taint)]),
        Limits { lines: medium, reads: small },
        journal::Limits { main: medium, reads: small, watched_reads: small },
    );
    assert!(
        fixture.perform(read("~/customers/list"), ended(Ending::DescriptorIssued)).awaits_outcome
    );
    assert!(!fixture.permits(connect("a.test", None)));
    assert!(fixture.permits(spawn(&["git"])) && fixture.permits(write("~/changed")));
    for paths in project_paths(2000).chunks(200) {
        assert!(paths.iter().all(|path| fixture.permits(read(path))));
        // This ends the batch, and a file is rotated only between two.
        fixture.log.write_now(Record::control("policy_installed", "", None)).unwrap();
    }
    fixture.log.close().unwrap();

    let folder = fixture.log_folder.path();
    let verified = verify(folder).unwrap();
    assert!(verified.reads.dropped > 1000 && verified.lines.dropped == 0, "{verified}");
    let resources = decisions(folder).unwrap().take(4).map(|it| it.unwrap().resource);
    assert!(resources.eq(["~/customers/list", "a.test:443", "/usr/bin/git", "~/changed"]));
    let first_file = |series: Series| series.files().list(folder).unwrap().remove(0);
    assert!(first_file(Series::Reads).0 > 1);
    assert_eq!([first_file(Series::Main).0, first_file(Series::WatchedReads).0], [1, 1]);
    assert_eq!(std::fs::read_to_string(first_file(Series::Main).1).unwrap().lines().count(), 3);
}
