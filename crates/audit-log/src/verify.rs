//! Checks the log's hash chain, for `bulkhead log --verify`.

use std::path::Path;

use serde::de::IgnoredAny;

use crate::LogError;
use crate::chain::{HEAD_NAME, Head, Mark};
use crate::files::Lines;

#[derive(Debug, PartialEq, Eq)]
pub struct Verified {
    /// The number of the oldest line that is kept.
    pub first: u64,
    pub last: Mark,
}

/// Checks that no line was changed, removed, added or moved since it was written.
pub fn verify(folder: &Path) -> Result<Verified, LogError> {
    let path = folder.join(HEAD_NAME);
    // The head is read first, because a running box updates it only after it has written the lines.
    let head =
        Head::read(folder).map_err(|cause| LogError::Unreadable { path: path.clone(), cause })?;
    let mut lines = Lines::open(folder)?;
    let head = head.ok_or_else(|| LogError::Broken {
        place: path.display().to_string(),
        cause: "it is missing or damaged".into(),
    })?;

    // The oldest file may have been rotated away before it was opened.
    let oldest = Head::read(folder).ok().flatten().map_or(head.first, |now| now.first);

    let mut first = None;
    let mut last = None::<Mark>;
    while let Some(line) = lines.next()? {
        let marks = Mark::read(line);
        let broken = |cause: String| LogError::Broken {
            place: format!("line {} of {}", lines.number, lines.path.display()),
            cause,
        };
        let (previous, own) = marks
            .ok_or_else(|| broken("it has been changed, or was never part of the log".into()))?;
        let expected = last.as_ref().map_or(oldest.min(own.number), |last| last.number + 1);
        if own.number > expected {
            return Err(broken(format!("{} missing before it", count(own.number - expected))));
        }
        if last.is_some_and(|last| last != previous)
            || own.number == head.last.number && own != head.last
        {
            return Err(broken("it is out of place, or from another log".into()));
        }
        first.get_or_insert(own.number);
        last = Some(own);
    }
    // A write that was torn, or is under way, is not yet JSON.
    let mut values =
        serde_json::Deserializer::from_slice(lines.unfinished()).into_iter::<IgnoredAny>();
    if values.next().is_some_and(|value| value.is_ok()) {
        let cause = "its end was never part of the log".into();
        return Err(LogError::Broken { place: lines.path.display().to_string(), cause });
    }
    let last = last.unwrap_or_else(Mark::origin);
    if last.number < head.last.number {
        let cause = format!(
            "{} missing at its end",
            count(head.last.number - last.number.max(head.first.saturating_sub(1)))
        );
        return Err(LogError::Broken { place: lines.path.display().to_string(), cause });
    }
    Ok(Verified { first: first.unwrap_or(1), last })
}

fn count(lines: u64) -> String {
    if lines == 1 { "1 line is".into() } else { format!("{lines} lines are") }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{FILE_NAME, Rotation, Writer};

    fn line(number: usize) -> String {
        format!(
            "{{\"resourceSpans\":[{{\"resource\":{{\"attributes\":[{{\"key\":\"n{number}\"}}]}}}}]}}\n"
        )
    }

    fn write(folder: &Path, rotation: Rotation, numbers: std::ops::Range<usize>) {
        let mut writer = Writer::open(folder, rotation).unwrap();
        for number in numbers {
            writer.append(line(number).as_bytes()).and_then(|()| writer.sync()).unwrap();
        }
    }

    #[test]
    fn any_one_change_to_a_log_is_found_even_after_another_run() {
        let mut random = fastrand::Rng::with_seed(9);
        for round in 0..150 {
            let folder = tempfile::tempdir().unwrap();
            write(folder.path(), Rotation::default(), 0..5);
            assert_eq!(verify(folder.path()).unwrap().last.number, 5);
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
            write(folder.path(), Rotation::default(), 5..7);
            assert!(matches!(verify(folder.path()), Err(LogError::Broken { .. })), "round {round}");
        }
    }

    #[test]
    fn the_chain_survives_rotation_restarts_and_a_torn_write() {
        let folder = tempfile::tempdir().unwrap();
        let rotation = Rotation { file_bytes: 600, kept: 2 };
        write(folder.path(), rotation, 0..2);
        let mut follower = Lines::open(folder.path()).unwrap();
        let mut followed = 0;
        for start in (2..20).step_by(2) {
            let mut writer = Writer::open(folder.path(), rotation).unwrap();
            writer.append(line(start).as_bytes()).unwrap();
            let mut file =
                fs::File::options().append(true).open(folder.path().join(FILE_NAME)).unwrap();
            std::io::Write::write_all(&mut file, b"{\"resourceLo").unwrap();
            write(folder.path(), rotation, start + 1..start + 2);
            while let Some(line) = follower.next().unwrap() {
                followed += 1;
                assert_eq!(Mark::read(line).unwrap().1.number, followed);
            }
        }
        let verified = verify(folder.path()).unwrap();
        assert_eq!((followed, verified.first, verified.last.number), (20, 13, 20));

        let rotated = crate::files::rotated(folder.path()).unwrap();
        assert_eq!(rotated.len(), 2);
        for path in [&rotated[1].1, &folder.path().join(FILE_NAME)] {
            let whole = fs::read_to_string(path).unwrap();
            fs::write(path, whole.clone() + line(99).trim_end()).unwrap();
            assert!(
                verify(folder.path()).unwrap_err().to_string().contains("never part of the log")
            );
            fs::write(path, whole).unwrap();
        }
        fs::remove_file(&rotated[0].1).unwrap();
        assert!(
            verify(folder.path())
                .unwrap_err()
                .to_string()
                .contains("3 lines are missing before it")
        );
    }
}
