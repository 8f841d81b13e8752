//! The chain of the log's lines.

use std::fs;
use std::path::Path;

use bulkhead_audit_log::{FILE_NAME, Limits, Mark, ROTATED_FILES, Rotation, Writer};

use crate::lines::Lines;
use crate::{LogError, verify};

fn line(number: usize) -> String {
    format!(
        "{{\"resourceSpans\":[{{\"resource\":{{\"attributes\":[{{\"key\":\"n{number}\"}}]}}}}]}}\n"
    )
}

fn write(folder: &Path, limits: Limits, numbers: std::ops::Range<usize>) {
    let mut writer = Writer::open(folder, limits).unwrap();
    for number in numbers {
        writer.append(line(number).as_bytes()).and_then(|()| writer.sync()).unwrap();
    }
}

#[test]
fn any_one_change_to_a_log_is_found_even_after_another_run() {
    let mut random = fastrand::Rng::with_seed(9);
    for round in 0..150 {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), Limits::default(), 0..5);
        assert_eq!(verify(folder.path()).unwrap().lines.last.number, 5);
        let path = folder.path().join(FILE_NAME);
        let text = fs::read(&path).unwrap();
        let mut lines: Vec<Vec<u8>> =
            text.split_inclusive(|byte| *byte == b'\n').map(Vec::from).collect();
        let at = random.usize(..5);
        let other = random.usize(1..5);
        match round % 5 {
            0 => drop(lines.remove(at)),
            1 => lines.swap(at, (at + other) % 5),
            2 => lines.insert(at, lines[other].clone()),
            3 => lines.truncate(at),
            _ => {
                let byte = random.usize(..lines[at].len());
                lines[at][byte] ^= 1 << random.u8(..7);
            }
        }
        fs::write(&path, lines.concat()).unwrap();
        assert!(matches!(verify(folder.path()), Err(LogError::Broken { .. })), "round {round}");
        write(folder.path(), Limits::default(), 5..7);
        assert!(matches!(verify(folder.path()), Err(LogError::Broken { .. })), "round {round}");
    }
}

#[test]
fn the_chain_survives_rotation_restarts_and_a_torn_write() {
    let folder = tempfile::tempdir().unwrap();
    let lines = Rotation { file_bytes: 600, kept_bytes: 1700 };
    let limits = Limits { lines, ..Limits::default() };
    write(folder.path(), limits, 0..2);
    let mut follower = Lines::open(folder.path()).unwrap();
    let mut followed = 0;
    for start in (2..20).step_by(2) {
        let mut writer = Writer::open(folder.path(), limits).unwrap();
        writer.append(line(start).as_bytes()).unwrap();
        let mut file =
            fs::File::options().append(true).open(folder.path().join(FILE_NAME)).unwrap();
        std::io::Write::write_all(&mut file, b"{\"resourceLo").unwrap();
        write(folder.path(), limits, start + 1..start + 2);
        while let Some(line) = follower.next().unwrap() {
            followed += 1;
            assert_eq!(Mark::read(line).unwrap().1.number, followed);
        }
    }
    let verified = verify(folder.path()).unwrap();
    assert!(verified.to_string().contains("dropped by age: lines 1 to 12, with any denial"));
    assert_eq!((followed, verified.lines.dropped, verified.lines.last.number), (20, 12, 20));

    let rotated = ROTATED_FILES.list(folder.path()).unwrap();
    assert_eq!(rotated.len(), 2);
    for path in [&rotated[1].1, &folder.path().join(FILE_NAME)] {
        let whole = fs::read_to_string(path).unwrap();
        fs::write(path, whole.clone() + line(99).trim_end()).unwrap();
        assert!(verify(folder.path()).unwrap_err().to_string().contains("never part of the log"));
        fs::write(path, whole).unwrap();
    }
    fs::remove_file(&rotated[0].1).unwrap();
    assert!(
        verify(folder.path()).unwrap_err().to_string().contains("3 lines are missing before it")
    );
}
