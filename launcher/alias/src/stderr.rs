//! Where another process's errors go. A program that throws them away is only probing, and gets no explanation.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) fn of(pid: i32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/fd/2")).ok()
}

pub(crate) fn is_null(file: &Path) -> bool {
    file == Path::new("/dev/null")
}

pub(crate) fn is_kept(pid: i32) -> bool {
    of(pid).is_some_and(|file| !is_null(&file))
}
