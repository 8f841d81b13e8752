//! Extended attributes. Only those of `user.` exist, since the others would give rights on the host.
//!
//! Their names are decided with the lookup, as other attributes are, and their values as the file's content is.

use std::ffi::OsStr;
use std::path::Path;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::text;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::View;
use super::diverting::Located;
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::failure::{Failure, Result};
use crate::lock;

/// Linux has no longer value, and no longer list of names.
const MAX_BYTES: usize = 64 << 10;

/// Fails for an attribute that the view does not have.
pub(crate) fn check_namespace(name: &OsStr) -> Result<()> {
    if is_the_users(name.as_encoded_bytes()) { Ok(()) } else { Err(Errno::OPNOTSUPP.into()) }
}

impl View {
    /// Each name ends with a NUL.
    pub fn list_extended(&self, id: u64) -> Result<Vec<u8>> {
        let _paths = self.hold_paths();
        let file = self.find_with_attributes(id)?.pinned;
        let names = read(|buffer| rustix::fs::listxattr(file.handle_path(), buffer))?;
        let names = names.split_inclusive(|byte| *byte == 0);
        Ok(names.filter(|name| is_the_users(name)).flatten().copied().collect())
    }

    pub fn read_extended(&self, thread: &Thread, id: u64, name: &OsStr) -> Result<Vec<u8>> {
        let _paths = self.hold_paths();
        let found = self.find_with_attributes(id)?;
        // An absent attribute needs no decision, as an absent file needs none.
        let value = read(|buffer| rustix::fs::getxattr(found.pinned.handle_path(), name, buffer))?;
        let is_folder = found.pinned.metadata.is_dir();
        let operation = if is_folder { Operation::Enumerate } else { Operation::ReadContent };
        self.enforce_or_divert(
            thread,
            self.on_every_name(&found, operation),
            |_| found.is_known(),
            |diversions| {
                if diversions.masked.is_none() { Ok(value) } else { Err(Errno::NODATA.into()) }
            },
        )
    }

    /// With no value, it removes the attribute.
    pub fn change_extended(
        &self,
        thread: &Thread,
        id: u64,
        name: &OsStr,
        value: Option<(&[u8], XattrFlags)>,
    ) -> Result<()> {
        let _paths = self.hold_paths();
        let found = self.find(id)?;
        let Located { path, pinned, .. } = &found;
        let change = || match value {
            Some((value, flags)) => rustix::fs::setxattr(pinned.handle_path(), name, value, flags),
            None => rustix::fs::removexattr(pinned.handle_path(), name),
        };
        self.enforce_or_divert(
            thread,
            self.on_every_name(&found, Operation::WriteContent),
            |_| found.is_known(),
            |diversions| {
                // A review would not show the attribute. On this error `cp` and its like go on without it.
                if found.is_diverted_by(diversions) {
                    self.follow_ups.tell_once(thread, cannot_have_any(path));
                    return Err(Errno::OPNOTSUPP.into());
                }
                self.as_own_change(&[path], Some(&pinned.file), || Ok(change()?))
            },
        )
    }

    fn on_every_name(&self, found: &Located, operation: Operation) -> Vec<Access> {
        let access = Access::new(operation, &found.path);
        accesses::on_every_name(&self.hard_links, &found.path, found.info, vec![access])
    }

    fn find_with_attributes(&self, id: u64) -> Result<Located> {
        let denial = lock(&self.nodes).get(id).and_then(|node| node.lookup_denial.clone());
        denial.map_or_else(|| self.find(id), |denial| Err(Failure::Denied(denial)))
    }
}

fn is_the_users(name: &[u8]) -> bool {
    name.starts_with(b"user.")
}

fn read(call: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; MAX_BYTES];
    let length = call(&mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}

fn cannot_have_any(path: &Path) -> String {
    text::printable(&format!(
        "'{}' is masked or needs review, so its extended attributes can only be changed outside the box.",
        text::as_text(path)
    ))
}
