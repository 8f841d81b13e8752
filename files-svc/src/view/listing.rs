//! Lists a folder, with what the box has and the host lacks, and without what the box has deleted.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FileType;

use super::View;
use crate::failure::Result;
use crate::handles::Handle;
use crate::lock;
use crate::pinned_file::{self, Entry};

impl View {
    /// Gives `add` each entry from `offset` on, with the offset of the next, until it returns true.
    pub fn list(
        &self,
        handle: u64,
        offset: u64,
        mut add: impl FnMut(&OsStr, FileType, u64, u64) -> bool,
    ) -> Result<()> {
        let handle = lock(&self.handles).get(handle)?;
        let device = handle.file.metadata()?.dev();
        let filesystem = lock(&self.nodes).inode_number(device, 0);
        let mut add =
            |entry: Entry| add(&entry.name, entry.kind, entry.inode ^ filesystem, entry.next);
        let mut listing = lock(&handle.listing);
        if offset == 0 {
            *listing = self.own_listing(&handle)?;
        }
        match &*listing {
            Some(entries) => _ = entries.iter().skip(offset as usize).cloned().any(add),
            None => pinned_file::list(&handle.file, offset, &mut add)?,
        }
        Ok(())
    }

    /// `None` if it is the same as the host's. Its offsets count the entries.
    fn own_listing(&self, handle: &Handle) -> Result<Option<Vec<Entry>>> {
        let Some(substitutes) = &self.substitutes else { return Ok(None) };
        let (typed, is_named) = self.last_path(handle.opening().node);
        let pending =
            if is_named { substitutes.pending_in(&self.real_path(&typed)?)? } else { Vec::new() };
        if pending.is_empty() {
            return Ok(None);
        }
        self.forget_listing(handle.opening().node);
        let mut entries = Vec::new();
        pinned_file::list(&handle.file, 0, |entry| {
            if !pending.iter().any(|it| it.path.file_name() == Some(&entry.name)) {
                entries.push(entry);
            }
            false
        })?;
        for substitute in pending.iter().filter(|it| !it.is_deleted) {
            // It may have been deleted a moment ago.
            let Ok(own) = substitutes.store.file_of(&substitute.path).symlink_metadata() else {
                continue;
            };
            let name = substitute.path.file_name().unwrap_or_default().into();
            entries.push(Entry {
                name,
                kind: FileType::from_raw_mode(own.mode()),
                inode: own.ino(),
                next: 0,
            });
        }
        entries.iter_mut().zip(1..).for_each(|(entry, next)| entry.next = next);
        Ok(Some(entries))
    }
}
