//! Reads Linux's `/proc`: the list of processes, and files of `Key: value` lines such as `status`.
//!
//! A process chooses its own name, which may hold any bytes. The kernel escapes a line feed in it,
//! so every line starts with a key that the kernel wrote. Nothing else ends a line here.

use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

/// The text of one such file.
#[derive(Default)]
pub struct ProcFile(String);

impl ProcFile {
    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::parse(&fs::read(path)?))
    }

    pub fn parse(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into_owned())
    }

    /// All that follows `key:` on its line, with the white space.
    pub fn raw_field(&self, key: &str) -> Option<&str> {
        self.0.split('\n').find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
    }

    pub fn field(&self, key: &str) -> Option<&str> {
        self.raw_field(key).map(str::trim)
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        self.field(key)?.parse().ok()
    }

    /// A set of signals, such as `SigPnd`, in which bit 0 stands for signal 1.
    pub fn signals(&self, key: &str) -> Option<u64> {
        u64::from_str_radix(self.field(key)?, 16).ok()
    }

    /// The size in bytes that a line such as `RssAnon: 12 kB` gives, or 0 if there is no such line.
    pub fn size(&self, key: &str) -> u64 {
        let digits = self.field(key).and_then(|value| value.strip_suffix(" kB"));
        digits.and_then(|digits| digits.parse::<u64>().ok()).unwrap_or(0).saturating_mul(1024)
    }
}

/// Lists the processes in the `/proc` that is mounted at `proc`.
pub fn pids(proc: &Path) -> io::Result<impl Iterator<Item = i32> + use<>> {
    Ok(fs::read_dir(proc)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_changes_another_field() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces: [&[u8]; 7] = [
            b"PPid:\t1",
            b"\r",
            b"\\n",
            b"\xff",
            b"\xe2\x80",
            "\u{2028}".as_bytes(),
            b"VmPTE:9 kB",
        ];
        for _ in 0..500 {
            let name: Vec<_> = (0..random.usize(..5)).map(|_| pieces[random.usize(..7)]).collect();
            let rest = b"\nPPid:\t17\nVmPTE:\t   4 kB\nShdPnd:\t0000000000000102\n";
            let status = ProcFile::parse(&[b"Name:\t", &name.concat()[..], rest].concat());
            assert_eq!(status.number("PPid"), Some(17));
            assert_eq!(status.size("VmPTE"), 4096);
            assert_eq!(status.signals("ShdPnd"), Some(0x102));
            assert_eq!(status.field("Vm"), None);
        }
    }
}
