use std::fs;
use std::path::Path;

use super::*;
use crate::record::{Change, Record, Stamp, State, Step};

const MAX_BYTES: u64 = 2 << 20;

fn remove(recorder: &Recorder, path: &Path) -> Result<(), SaveError> {
    let remove = || fs::remove_file(path);
    recorder.remove(&Actor::default(), path, false, Vec::new, remove).map(Result::unwrap)
}

#[test]
fn the_store_keeps_its_size_and_every_run_that_it_keeps_is_whole() {
    let mut random = fastrand::Rng::with_seed(18);
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().canonicalize().unwrap();
    let store = Store::at(project.join("store"));
    let file = project.join("file");
    // There are few contents, so that runs share them. Some are packed and some are not.
    let contents: Vec<_> = (0..40).map(|byte| vec![byte; random.usize(1..200_000)]).collect();
    for run in 0..40 {
        let scope = Scope::new(vec![project.clone()], Vec::new());
        let recorder = Recorder::new(store.clone(), format!("{run:02}"), Some(MAX_BYTES), scope);
        for _ in 0..random.usize(1..6) {
            fs::write(&file, &contents[random.usize(..contents.len())]).unwrap();
            remove(&recorder, &file).unwrap();
            assert!(store.size().unwrap() <= MAX_BYTES, "run {run}");
        }
        let objects = Objects::open(vec![store.clone()]).unwrap();
        let kept = store.runs().unwrap();
        assert_eq!(kept, Vec::from_iter((run + 1 - kept.len()..=run).map(|it| format!("{it:02}"))));
        for name in kept {
            let records = journal::read::<Record>(&store.run_folder(&name).join(JOURNAL)).unwrap();
            for hash in records.iter().flat_map(|(_, record)| record.hashes()) {
                assert!(contents.contains(&objects.read(&hash).unwrap()), "run {run}");
            }
        }
    }
    assert!((2..30).contains(&store.runs().unwrap().len()));
}

/// What one release has stored, every later one must read.
#[test]
fn version_1_of_the_journal_has_exactly_these_bytes() {
    let stamp = Stamp { inode: 1, size: 2, modified: 3 };
    let file = State::File { mode: 4, stamp, content: Some([5; 32]) };
    let moved = |state| Record::Move { step: 1, time: 2, from: "a".into(), to: "b".into(), state };
    let change = Change {
        after: Some(State::Folder { mode: 6 }),
        is_in_place: true,
        other_names: vec!["o".into()],
        ..Change::new(1, 2, Path::new("p"), State::Absent)
    };
    let hash = "05".repeat(32);
    for (record, expected) in [
        (
            Record::Step(Step { number: 1, key: 2, command: "c".into(), is_session: true }),
            "000102016301",
        ),
        (Record::Change(change), "0101020170000102060101016f"),
        (Record::Range { change: 1, offset: 2, content: [5; 32] }, &format!("020102{hash}")),
        (Record::Settled { change: 1, after: file }, &format!("0301010401020601{hash}")),
        (Record::Resumed { change: 1, time: 2 }, "040102"),
        (moved(State::Link { target: "t".into() }), "05010201610162030174"),
        (moved(State::Special { mode: 7 }), "050102016101620407"),
        (moved(State::LeftOut), "0501020161016205"),
        (Record::LeftOut { step: 1, time: 2, folder: "f".into() }, "0601020166"),
        (Record::Restored { original: stamp, copy: Stamp::default() }, "07010206000000"),
    ] {
        let bytes = journal::whole_file(&record).unwrap();
        let (length, body) = bytes.strip_prefix(b"bulkhead changes 1\n").unwrap().split_at(4);
        assert_eq!(length, (body.len() as u32).to_le_bytes());
        assert_eq!(bulkhead_proto::text::hex(body), expected);
    }
}
