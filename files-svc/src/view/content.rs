//! Opening files and folders, and reading links.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bulkhead_bus::proto::{Ending, FileOperation as Operation};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::attributes::safe_mode;
use super::{Attributes, View};
use crate::callers::Thread;
use crate::disk::{self, Stamp};
use crate::failure::Result;
use crate::fresh::Fresh;
use crate::gate::Step;
use crate::handles::Handle;
use crate::lock;

pub(crate) struct Opened {
    pub handle: u64,
    /// The pages that the kernel holds are still those of the real file.
    pub keep_cache: bool,
}

/// What an open asks for.
#[derive(Clone, Copy)]
struct Intent(OFlags);

impl Intent {
    fn new(flags: i32) -> Self {
        Self(OFlags::from_bits_retain(flags as u32))
    }

    fn reads(self) -> bool {
        self.0 & OFlags::RWMODE != OFlags::WRONLY
    }

    fn writes(self) -> bool {
        self.0 & OFlags::RWMODE != OFlags::RDONLY
    }

    fn changes(self) -> bool {
        self.writes() || self.0.contains(OFlags::TRUNC)
    }

    fn steps(self, path: &Path, creates: bool) -> Vec<Step> {
        let ending = Some(Ending::DescriptorIssued);
        let changes = creates || self.changes();
        // An empty file that has just been made is not worth a line in the log as a read.
        let read = Step { ending, quiet: creates, ..Step::new(Operation::ReadContent, path) };
        let write = Step::new(Operation::WriteContent, path);
        self.reads().then_some(read).into_iter().chain(changes.then_some(write)).collect()
    }

    /// Appending is applied to each write, since the caller can switch it on and off.
    fn real_flags(self) -> OFlags {
        self.0 & (OFlags::RWMODE | OFlags::TRUNC) | OFlags::CLOEXEC
    }
}

impl View {
    pub fn open(&self, thread: &Thread, id: u64, flags: i32) -> Result<Opened> {
        let _paths = self.hold_paths();
        let (path, found) = self.find(id)?;
        self.check_size(thread, id, &found.metadata)?;
        let intent = Intent::new(flags);
        let steps = self.on_every_name(&path, &found, intent.steps(&path, false));
        let file = self.gate.pass(thread, steps, || {
            let fresh = intent.changes().then(|| self.claim_fresh(thread, id)).flatten();
            Fresh::change(fresh.as_ref(), &found.file, || found.open(intent.real_flags()))
        })?;
        if let Some(node) = lock(&self.nodes).get(id) {
            node.had_other_names |= found.has_other_names();
        }
        let keep_cache = self.check_cache(id, Stamp::of(&file.metadata()?));
        Ok(Opened { handle: self.keep_open(thread, id, file, intent.writes()), keep_cache })
    }

    pub fn create(
        &self,
        thread: &Thread,
        (parent, name): (u64, &OsStr),
        mode: u32,
        flags: i32,
    ) -> Result<(Attributes, u64)> {
        let _paths = self.hold_paths();
        let path = self.path_in(parent, name)?;
        let intent = Intent::new(flags);
        let file = self.gate.pass(thread, intent.steps(&path, true), || {
            let (folder, name) = disk::parent(&path)?;
            let flags = intent.real_flags() | OFlags::CREATE | OFlags::EXCL;
            match rustix::fs::openat(folder, name, flags, safe_mode(mode, false)) {
                // It has appeared since the lookup, and must be opened as the existing file it is.
                Err(Errno::EXIST) if !intent.0.contains(OFlags::EXCL) => Err(Errno::STALE.into()),
                other => Ok(File::from(other?)),
            }
        })?;
        let metadata = file.metadata()?;
        let attributes = self.enter_created(&path, &metadata)?;
        let id = attributes.attr.ino.0;
        if let Some(node) = lock(&self.nodes).get(id) {
            node.fresh = Some(Fresh::new(thread, &metadata));
        }
        Ok((attributes, self.keep_open(thread, id, file, intent.writes())))
    }

    pub fn open_folder(&self, thread: &Thread, id: u64) -> Result<u64> {
        let _paths = self.hold_paths();
        let (path, found) = self.find(id)?;
        let step = Step::new(Operation::Enumerate, &*path);
        let folder =
            self.gate.pass(thread, [step], || found.open(OFlags::RDONLY | OFlags::DIRECTORY))?;
        Ok(self.keep_open(thread, id, folder, false))
    }

    /// Gives `add` each entry from `offset` on, with the offset of the next, until it returns true.
    pub fn list(
        &self,
        handle: u64,
        offset: u64,
        mut add: impl FnMut(&OsStr, FileType, u64, u64) -> bool,
    ) -> Result<()> {
        let handle = lock(&self.handles).get(handle)?;
        let mut listing = lock(&handle.listing);
        if offset == 0 || listing.is_empty() {
            *listing = disk::entries(&handle.file)?;
            let device = handle.file.metadata()?.dev();
            let mut nodes = lock(&self.nodes);
            listing
                .iter_mut()
                .for_each(|entry| entry.inode = nodes.inode_number(device, entry.inode));
        }
        let rest = listing.iter().zip(1..).skip(offset.try_into().unwrap_or(usize::MAX));
        for (entry, next) in rest {
            if add(&entry.name, entry.kind, entry.inode, next) {
                break;
            }
        }
        Ok(())
    }

    pub fn read_link(&self, thread: &Thread, id: u64) -> Result<Vec<u8>> {
        let _paths = self.hold_paths();
        let (path, found) = self.find(id)?;
        self.gate.pass(thread, [Step::new(Operation::ReadLink, &*path)], || {
            Ok(rustix::fs::readlinkat(&found.file, "", Vec::new())?.into_bytes())
        })
    }

    pub fn close(&self, id: u64, handle: u64) {
        let Some(closed) = lock(&self.handles).remove(handle) else { return };
        if let Some(node) = lock(&self.nodes).get(id) {
            node.handles.retain(|open| !Arc::ptr_eq(open, &closed));
        }
    }

    fn keep_open(&self, thread: &Thread, id: u64, file: File, writes: bool) -> u64 {
        let fresh = writes.then(|| self.claim_fresh(thread, id)).flatten();
        let handle = Handle::new(file, writes.then(|| Arc::clone(&thread.origin.caller)), fresh);
        if let Some(node) = lock(&self.nodes).get(id) {
            node.handles.push(Arc::clone(&handle));
        }
        lock(&self.handles).add(handle)
    }
}
