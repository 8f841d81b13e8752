//! Answers the events service. Nothing here changes a file, reads its content or asks the decider.
//!
//! The kernel believes each answer, and shares it with the box. So it may cache none of them, and a name is made to
//! vanish only if the box is not using what is there now.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use fuser::{FileAttr, FileType, INodeNo};
use rustix::io::Errno;

use super::{Attributes, View, file_type};
use crate::edits::Place;
use crate::failure::Result;
use crate::lock;
use crate::nodes::Rename;
use crate::pinned_file::PinnedFile;

/// The number of each file that the events service has open. No real handle has it.
pub(crate) const PRETENDED_HANDLE: u64 = u64::MAX;

/// What the events service must find for one call to succeed.
#[derive(Clone)]
pub(super) struct Scene {
    /// A name that must be there.
    pub source: Option<Place>,
    /// A name that must be absent.
    pub target: Option<Place>,
    pub is_folder: bool,
    /// The node at the source, if that is not the node's own name.
    pub node: Option<u64>,
}

impl Scene {
    /// Every name is as the view knows it, and no change succeeds.
    pub const PLAIN: Self = Self { source: None, target: None, is_folder: false, node: None };

    pub fn of(source: Place, is_folder: bool) -> Self {
        Self { source: Some(source), target: None, is_folder, node: None }
    }
}

impl View {
    pub fn pretend_look_up(&self, parent: u64, name: &OsStr) -> Result<Attributes> {
        let scene = self.scene();
        let source = scene.as_ref().ok().filter(|it| is_at(&it.source, parent, name));
        if let Some(node) = source.and_then(|it| it.node) {
            return self.show_node(node);
        }
        let path = self.path_in(parent, name);
        let known = path.as_ref().ok().and_then(|path| self.node_at(path));
        if let Some(scene) = scene.as_ref().ok().filter(|it| is_at(&it.target, parent, name)) {
            // A folder's own node can come back with a `mkdir`, and not with a rename.
            let is_moved_folder = scene.is_folder && scene.source.is_some();
            // The kernel would detach a mount with the name above it.
            let has_a_mount = path.as_ref().is_ok_and(|path| self.ahead.may_have_a_mount(path));
            let stays = |id: &u64| {
                has_a_mount || self.is_in_use(*id) || is_moved_folder && self.is_current(*id)
            };
            return self.show_node(known.filter(stays).ok_or(Errno::NOENT)?);
        }
        // Any other answer would make the kernel drop a name that the box may be using.
        if let Some(id) = known {
            return self.show_node(id);
        }
        if let Some(scene) = source {
            return self.show_stand_in(scene.is_folder);
        }
        // The kernel has forgotten a folder on the way to a watched one.
        let path = scene.and(path)?;
        let _paths = self.hold_paths();
        let found = self.locate(&path)?;
        if !found.pinned.metadata.is_dir() && !self.roots.contains(&path) {
            return Err(Errno::NOTDIR.into());
        }
        self.enter(&path, &found.path, &found.pinned.metadata, None).map(uncached)
    }

    pub fn pretend_create(&self, parent: u64, name: &OsStr) -> Result<Attributes> {
        let scene = self.scene()?;
        if !is_at(&scene.target, parent, name) {
            return Err(Errno::ACCESS.into());
        }
        match self.node_at(&self.path_in(parent, name)?) {
            Some(id) if scene.is_folder && self.is_current(id) => self.show_node(id),
            _ => self.show_stand_in(scene.is_folder),
        }
    }

    pub fn pretend_remove(&self, parent: u64, name: &OsStr) -> Result<()> {
        let scene = self.scene()?;
        if !is_at(&scene.source, parent, name) {
            return Err(Errno::ACCESS.into());
        }
        if scene.node.is_some() {
            return Ok(());
        }
        // The name may have come back since the call was chosen.
        let path = self.path_in(parent, name)?;
        if self.unname_if_stale(&path).is_none() && self.node_at(&path).is_some() {
            return Err(Errno::BUSY.into());
        }
        Ok(())
    }

    /// The nodes follow the move, so that watches and current folders do too.
    pub fn pretend_rename(&self, old: (u64, &OsStr), new: (u64, &OsStr)) -> Result<()> {
        let scene = self.scene()?;
        if !is_at(&scene.source, old.0, old.1) || !is_at(&scene.target, new.0, new.1) {
            return Err(Errno::ACCESS.into());
        }
        let _paths = self.hold_paths();
        let Ok(from) = self.path_in(old.0, old.1) else { return Ok(()) };
        let to = self.path_in(new.0, new.1)?;
        if !self.has_moved(&from, &to) {
            return Err(Errno::BUSY.into());
        }
        let mut nodes = lock(&self.nodes);
        let Some(source) = nodes.at(&from).map(|(_, node)| node.identity) else { return Ok(()) };
        // The host has changed them, so they no longer count as newly created.
        for id in nodes.at_and_below(&from) {
            if let Some(node) = nodes.get(id) {
                node.newly_created = None;
            }
        }
        nodes.begin_rename(Rename { from, to, exchange: false, source });
        nodes.end_rename(true);
        nodes.try_to_save();
        Ok(())
    }

    /// For a call that changes nothing in the kernel either.
    pub fn pretend(&self) -> Result<()> {
        self.scene().map(drop)
    }

    pub fn pretend_change(&self, id: u64) -> Result<Attributes> {
        self.pretend()?;
        Ok(self.attributes_or_blank(id))
    }

    /// Whether nothing is left at `from`, and its node, if it has one, can become the node of `to`.
    pub(super) fn has_moved(&self, from: &Path, to: &Path) -> bool {
        let identity_at = |path| self.locate(path).map(|found| found.pinned.identity());
        let known = lock(&self.nodes).at(from).map(|(_, node)| node.identity);
        let has_substitutes =
            self.substitutes.as_ref().is_some_and(|it| !it.paths_below(from).is_empty());
        identity_at(from).is_err_and(|failure| failure.is_absence())
            && known.is_none_or(|known| {
                identity_at(to).is_ok_and(|it| it == known)
                    && self.node_at(to).is_none()
                    && !has_substitutes
            })
    }

    /// Takes the name from a node whose file is no longer at it, and returns that node.
    pub(super) fn unname_if_stale(&self, path: &Path) -> Option<u64> {
        let _paths = self.hold_paths();
        let id = self.node_at(path)?;
        self.find(id).err().filter(|failure| failure.is_absence())?;
        let mut nodes = lock(&self.nodes);
        let (_, node) = nodes.at(path).filter(|(now, _)| *now == id)?;
        self.store_handles(Some(node), |_| true);
        nodes.unname(path);
        nodes.try_to_save();
        Some(id)
    }

    fn scene(&self) -> Result<Scene> {
        Ok(self.replay.get().and_then(|it| lock(&it.scene).clone()).ok_or(Errno::ACCESS)?)
    }

    fn node_at(&self, path: &Path) -> Option<u64> {
        lock(&self.nodes).at(path).map(|(id, _)| id)
    }

    fn current_file(&self, id: u64) -> Option<PinnedFile> {
        let _paths = self.hold_paths();
        self.find(id).ok().map(|found| found.pinned)
    }

    fn is_current(&self, id: u64) -> bool {
        self.current_file(id).is_some()
    }

    /// Whether a process could see the node as deleted in `/proc` or `getcwd`, were the kernel to drop its name.
    fn is_in_use(&self, id: u64) -> bool {
        let Some(PinnedFile { metadata, .. }) = self.current_file(id) else { return false };
        let may_be_run = metadata.is_file() && metadata.mode() & 0o111 != 0;
        let mut nodes = lock(&self.nodes);
        may_be_run
            || nodes.entered().contains(&id)
            || nodes.get(id).is_some_and(|it| !it.handles.is_empty())
    }

    fn show_node(&self, id: u64) -> Result<Attributes> {
        let mut attributes = self.attributes_or_blank(id);
        let mut nodes = lock(&self.nodes);
        nodes.count_lookup(id).ok_or(Errno::NOENT)?;
        nodes.keep_name(id, None);
        nodes.save()?;
        attributes.attr.ino = INodeNo(id);
        Ok(attributes)
    }

    /// A file that has no node, so every call on it from the box gives ESTALE.
    fn show_stand_in(&self, is_folder: bool) -> Result<Attributes> {
        let mut nodes = lock(&self.nodes);
        let id = nodes.take_spare_id();
        nodes.save()?;
        Ok(self.blank_of(id, if is_folder { FileType::Directory } else { FileType::RegularFile }))
    }

    fn attributes_or_blank(&self, id: u64) -> Attributes {
        self.attributes(id).map(uncached).unwrap_or_else(|_| {
            let mut nodes = lock(&self.nodes);
            let Some(node) = nodes.get(id) else { return self.blank_of(id, FileType::RegularFile) };
            node.reported = None;
            node.known_size = 0;
            self.blank_of(id, file_type(rustix::fs::FileType::from_raw_mode(node.identity.format)))
        })
    }

    fn blank_of(&self, id: u64, kind: FileType) -> Attributes {
        let attr = FileAttr { ino: INodeNo(id), ..self.blank(kind) };
        Attributes { attr, attr_time: Duration::ZERO, name_time: Duration::ZERO }
    }
}

fn is_at(place: &Option<Place>, parent: u64, name: &OsStr) -> bool {
    place.as_ref().is_some_and(|(folder, own)| *folder == parent && own == name)
}

fn uncached(attributes: Attributes) -> Attributes {
    Attributes { attr_time: Duration::ZERO, name_time: Duration::ZERO, ..attributes }
}
