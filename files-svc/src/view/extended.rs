//! Extended attributes. Only those of `user.` exist, since the others would give rights on the host.
//!
//! Their names are decided with the lookup, as other attributes are, and their values as the file's content is.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use bulkhead_checkpoint::proto::FileOperation as Operation;
use bulkhead_checkpoint::text;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::View;
use super::diverting::Located;
use crate::accesses::{self, Access};
use crate::callers::Thread;
use crate::disk::Identity;
use crate::failure::{Failure, Result};
use crate::lock;

/// Linux has no longer value, and no longer list of names.
const MAX_BYTES: usize = 64 << 10;
const MAX_REMEMBERED: usize = 100_000;

/// The attributes that this run has added, and so may change again.
pub(super) type OwnAttributes = HashSet<(Identity, OsString)>;

/// Fails for an attribute that the view does not have.
pub(crate) fn check_namespace(name: &OsStr) -> Result<()> {
    if is_the_users(name.as_encoded_bytes()) { Ok(()) } else { Err(Errno::OPNOTSUPP.into()) }
}

impl View {
    /// Each name ends with a NUL.
    pub fn list_extended(&self, thread: &Thread, id: u64) -> Result<Vec<u8>> {
        self.decide_kept_name(thread, id)?;
        let _paths = self.hold_paths();
        let file = self.find_with_attributes(id)?.pinned;
        let names = read(|buffer| rustix::fs::listxattr(file.handle_path(), buffer))?;
        let names = names.split_inclusive(|byte| *byte == 0);
        Ok(names.filter(|name| is_the_users(name)).flatten().copied().collect())
    }

    pub fn read_extended(&self, thread: &Thread, id: u64, name: &OsStr) -> Result<Vec<u8>> {
        self.decide_kept_name(thread, id)?;
        let _paths = self.hold_paths();
        let found = self.find_with_attributes(id)?;
        // An absent attribute needs no decision, as an absent file needs none.
        let value = read(|buffer| rustix::fs::getxattr(found.pinned.handle_path(), name, buffer))?;
        let is_folder = found.pinned.metadata.is_dir();
        let operation = if is_folder { Operation::Enumerate } else { Operation::ReadContent };
        self.enforce_or_divert(
            thread,
            self.on_every_name(thread, &found, operation),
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
            self.on_every_name(thread, &found, Operation::WriteContent),
            |_| found.is_known(),
            |diversions| {
                // A review would not show the attribute.
                if found.is_diverted_by(diversions) {
                    return Err(self.decline(
                        thread,
                        path,
                        "a rule masks or reviews files of that name",
                    ));
                }
                let key = (pinned.identity(), name.to_owned());
                let old =
                    read(|buffer| rustix::fs::getxattr(pinned.handle_path(), name, buffer)).ok();
                let loses_a_value =
                    old.is_some() && old.as_deref() != value.map(|(value, _)| value);
                if loses_a_value
                    && self.saving.is_some()
                    && !lock(&self.own_attributes).contains(&key)
                {
                    return Err(self.decline(
                        thread,
                        path,
                        "undo could not bring the old value back",
                    ));
                }
                self.as_own_change(&[path], Some(&pinned.file), || Ok(change()?))?;
                let mut own = lock(&self.own_attributes);
                if old.is_none() && own.len() < MAX_REMEMBERED {
                    own.insert(key);
                }
                Ok(())
            },
        )
    }

    /// On this error `cp` and its like go on without the attribute.
    fn decline(&self, thread: &Thread, path: &Path, cause: &str) -> Failure {
        let path = text::as_text(path);
        let notice = format!(
            "an extended attribute of '{path}' can only be changed outside the box, since {cause}."
        );
        self.follow_ups.tell_once(thread, text::printable(&notice));
        Errno::OPNOTSUPP.into()
    }

    fn on_every_name(&self, thread: &Thread, found: &Located, operation: Operation) -> Vec<Access> {
        let access = Access::new(operation, &found.path);
        accesses::on_every_name(self.searcher(thread), &found.path, found.info, vec![access])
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
