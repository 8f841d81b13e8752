//! A file of records: a line that gives the format's version, and then each record after its length.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::open_private;

const HEADER: &[u8] = b"bulkhead changes 1\n";
const LENGTH_BYTES: usize = size_of::<u32>();

/// A journal that one process appends to.
pub struct Journal {
    file: Arc<File>,
    length: u64,
}

/// Each record with its offset. A missing file has none, and an unfinished last record is left out.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Vec<(u64, T)>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        bytes => Ok(decode(&bytes?)?.0),
    }
}

/// The bytes of a file that holds only this record.
pub fn whole_file<T: Serialize>(record: &T) -> io::Result<Vec<u8>> {
    Ok([HEADER, &encode(std::slice::from_ref(record))?].concat())
}

pub(crate) fn encode<T: Serialize>(records: &[T]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(256);
    for record in records {
        let body = postcard::to_stdvec(record).map_err(io::Error::other)?;
        bytes.extend(u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes());
        bytes.extend(body);
    }
    Ok(bytes)
}

/// Also returns the length of what is whole.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<(Vec<(u64, T)>, u64)> {
    let invalid = |cause: String| io::Error::new(ErrorKind::InvalidData, cause);
    // After a power cut, what had not reached the disk may read as zeroes.
    if HEADER.starts_with(bytes) || bytes.starts_with(&[0]) {
        return Ok((Vec::new(), 0));
    }
    let mut rest = bytes
        .strip_prefix(HEADER)
        .ok_or_else(|| invalid("it is damaged, or in a format of a later release".into()))?;
    let mut records = Vec::new();
    loop {
        let offset = (bytes.len() - rest.len()) as u64;
        let frame = rest.split_first_chunk::<LENGTH_BYTES>().and_then(|(length, after)| {
            after.split_at_checked(u32::from_le_bytes(*length) as usize)
        });
        let Some((body @ [_, ..], after)) = frame else { return Ok((records, offset)) };
        match postcard::from_bytes(body) {
            Ok(record) => records.push((offset, record)),
            Err(_) if after.iter().all(|byte| *byte == 0) => return Ok((records, offset)),
            Err(_) => return Err(invalid(format!("it is damaged at byte {offset}"))),
        }
        rest = after;
    }
}

impl Journal {
    /// Opens or creates the file, and returns the records that it has already.
    pub(crate) fn open<T: DeserializeOwned>(path: &Path) -> io::Result<(Self, Vec<(u64, T)>)> {
        let file = open_private(path)?;
        let bytes = fs::read(path)?;
        let (records, length) = decode(&bytes)?;
        let mut journal = Self { file: Arc::new(file), length };
        if length < bytes.len() as u64 {
            journal.cut(length)?;
        }
        if length == 0 {
            journal.append(HEADER)?;
        }
        Ok((journal, records))
    }

    /// Writes all of the bytes or none, and returns their offset.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.length;
        self.file.write_all_at(bytes, offset).or_else(|error| self.cut(offset).and(Err(error)))?;
        self.length += bytes.len() as u64;
        Ok(offset)
    }

    /// Takes back every record from this offset on.
    pub(crate) fn cut(&mut self, offset: u64) -> io::Result<()> {
        self.file.set_len(offset)?;
        self.length = offset;
        Ok(())
    }

    pub(crate) fn file(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_that_is_cut_anywhere_keeps_its_whole_records_and_can_go_on() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        let records = ["one", "", "thrée"].map(String::from);
        let whole = [HEADER, &encode(&records).unwrap()].concat();
        for cut in 0..=whole.len() {
            fs::write(&path, &whole[..cut]).unwrap();
            let (mut journal, found) = Journal::open::<String>(&path).unwrap();
            let ends = (1..=3).map(|count| HEADER.len() + encode(&records[..count]).unwrap().len());
            assert_eq!(found.len(), ends.filter(|end| *end <= cut).count());
            let offset = journal.append(&encode(&["next"]).unwrap()).unwrap();
            assert_eq!(read(&path).unwrap(), [found, vec![(offset, "next".into())]].concat());
        }
    }

    #[test]
    fn random_damage_gives_records_or_an_error() {
        let mut random = fastrand::Rng::with_seed(18);
        let whole = [HEADER, &encode(&vec![vec!["abc"; 3]; 5]).unwrap()].concat();
        let mut errors = 0;
        for _ in 0..2000 {
            let mut bytes = whole.clone();
            bytes[random.usize(1..whole.len())] = random.u8(..);
            match decode::<Vec<String>>(&bytes) {
                Ok((_, length)) => assert!(length <= bytes.len() as u64),
                Err(_) => errors += 1,
            }
        }
        assert!(errors > 0);
    }

    #[test]
    fn another_version_is_refused() {
        let error = decode::<String>(b"bulkhead changes 2\n").unwrap_err();
        assert!(error.to_string().contains("later release"));
    }
}
