//! The measurements that take a process's kernel locks. The process may hold those while it waits for the
//! files service, so only the [`Prober`](super::prober::Prober) makes them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use bulkhead_proto::procfs::ProcFile;
use bulkhead_proto::text;
use bulkhead_sandbox::linux::sys;

use super::process_scan::Process;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    pub device: u64,
    inode: u64,
}

/// Maps each memfd to the bytes in it.
pub(super) type Memfds = HashMap<FileId, u64>;

pub(super) fn memfds(process: &Path) -> Memfds {
    let is_memfd =
        |link: &Path| link.read_link().is_ok_and(|name| text::bytes(name).starts_with(b"/memfd:"));
    let measure = |link: &Path| {
        let file = File::options().read(true).custom_flags(libc::O_PATH).open(link).ok()?;
        // The number may have come to mean another file, such as a large one on a disk.
        let held = format!("/proc/self/fd/{}", file.as_raw_fd());
        let metadata = is_memfd(held.as_ref()).then(|| file.metadata().ok())??;
        Some((FileId { device: metadata.dev(), inode: metadata.ino() }, metadata.blocks() * 512))
    };
    let links = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    links
        .map(|link| link.path())
        .filter(|link| is_memfd(link))
        .filter_map(|link| measure(&link))
        .collect()
}

/// A process's proportional share of memory, without the files that are counted already.
pub(super) fn share(process: &Process, is_counted: impl Fn(&FileId) -> bool) -> Option<u64> {
    if sys::share_memory(process.pid, process.parent) {
        return Some(0);
    }
    let measure = || -> io::Result<u64> {
        let sums = ProcFile::read(process.folder.join("smaps_rollup"))?;
        let mut shared = sums.size("Pss_Shmem");
        if shared > 0 {
            let mappings = BufReader::new(File::open(process.folder.join("smaps"))?);
            shared = shared.saturating_sub(mapped_from(mappings, is_counted)?);
        }
        Ok(sums.size("Pss_Anon") + sums.size("SwapPss") + shared + process.page_tables)
    };
    match measure() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => Some(0),
        other => other.ok(),
    }
}

/// The proportional size of the mappings of some files, from an `smaps` file.
fn mapped_from(mappings: impl BufRead, is_wanted: impl Fn(&FileId) -> bool) -> io::Result<u64> {
    let mut sum = 0;
    let mut wanted = false;
    for line in mappings.split(b'\n') {
        let line = line?;
        match mapped_file(&String::from_utf8_lossy(&line)) {
            Some(file) => wanted = is_wanted(&file),
            None if wanted => sum += ProcFile::parse(&line).size("Pss"),
            None => {}
        }
    }
    Ok(sum)
}

/// Parses the line that starts a mapping: range, rights, offset, device, inode and name.
fn mapped_file(line: &str) -> Option<FileId> {
    let mut columns = line.split_whitespace();
    let (major, minor) = columns.nth(3)?.split_once(':')?;
    let hex = |digits| u32::from_str_radix(digits, 16).ok();
    let device = rustix::fs::makedev(hex(major)?, hex(minor)?);
    Some(FileId { device, inode: columns.next()?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mappings_of_the_wanted_files_are_summed() {
        let mut random = fastrand::Rng::with_seed(13);
        for _ in 0..300 {
            let wanted = FileId { device: rustix::fs::makedev(0, 0x12c), inode: 7 };
            let mut text = String::new();
            let mut expected = 0;
            for _ in 0..random.usize(..12) {
                let minor = [1, 0x12c][random.usize(..2)];
                let inode = random.u64(6..9);
                let name = ["", "/tmp/a b", "/memfd:Pss: 9 kB (deleted)"][random.usize(..3)];
                let share = random.u64(..1 << 30);
                text += &format!(
                    "7f00-7f80 rw-s 00000000 00:{minor:02x} {inode}    {name}\nRss: 99 kB\n\
                     Pss:  {share} kB\nPss_Dirty: 5 kB\nVmFlags: rd wr sh mr\n"
                );
                expected += if (minor, inode) == (0x12c, 7) { share * 1024 } else { 0 };
            }
            assert_eq!(mapped_from(text.as_bytes(), |file| *file == wanted).unwrap(), expected);
        }
    }
}
