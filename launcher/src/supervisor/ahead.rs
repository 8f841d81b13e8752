//! Mounts the folders that the decider has decided ahead, and keeps their list.
//!
//! INVARIANT: a folder that a process might reach natively is on the list. It leaves the list when the kernel has proved
//! that nothing holds it, or when it has been deleted. If it is moved from outside, its holders are killed.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bulkhead_proto::text::{self, printable};
use bulkhead_proto::v1::ahead_answer::Ended;
use bulkhead_proto::v1::ahead_request::{Body, Unmount};
use bulkhead_proto::v1::{AheadAnswer, AheadFolder, AheadRequest};
use bulkhead_sandbox::Enclosure;
use bulkhead_sandbox::linux::native_mounts::{self, Moved};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::children::ready;
use super::supervised::Supervised;
use crate::plan::{Plan, overlap};

const MAX_FOLDERS: usize = 512;
const IN_USE: &str = "a program in the box is using it";
const MAY_BE_IN_USE: &str = "a program in the box may still hold it";

#[derive(Default)]
pub(super) struct Ahead {
    mounts: Vec<NativeMount>,
    /// A pidfd for the init of each sandbox that has the view.
    inits: Vec<OwnedFd>,
    /// One of those could not be opened.
    has_an_unknown_init: bool,
    ended: Vec<Ended>,
    /// The first folders that have been mounted in this run.
    reported: BTreeSet<PathBuf>,
}

struct NativeMount {
    folder: AheadFolder,
    real: File,
    /// In the workloads' view.
    place: PathBuf,
    /// A copy of the mount has been detached, so the kernel can no longer say whether a process holds one.
    is_untraceable: bool,
}

impl Ahead {
    pub fn add_sandbox(&mut self, init: Pid) {
        self.forget_ended_sandboxes();
        match pidfd_open(init, PidfdFlags::empty()) {
            Ok(pidfd) => self.inits.push(pidfd),
            Err(_) => self.has_an_unknown_init = true,
        }
    }

    /// Each child is about to wait on the view, and so drops `services` as in `Workloads::build`.
    pub fn serve(
        &mut self,
        request: AheadRequest,
        enclosure: &Enclosure,
        plan: &Plan<'_>,
        services: &mut Vec<Supervised>,
    ) -> AheadAnswer {
        self.forget_ended_sandboxes();
        self.follow_outside_changes(enclosure, services);
        let result = match request.body {
            Some(Body::Mount(folder)) => self.mount(folder, plan, services),
            Some(Body::Unmount(unmount)) => self.unmount(&unmount, services),
            Some(Body::Sweep(_)) => {
                self.sweep(enclosure, services).map_err(|error| error.to_string())
            }
            _ => Ok(()),
        };
        AheadAnswer {
            folders: self.mounts.iter().map(|mount| mount.folder.clone()).collect(),
            refused: result.err(),
            ended: std::mem::take(&mut self.ended),
        }
    }

    /// The lines for `--verbose`.
    pub fn report(&self) -> Vec<String> {
        let line = |path| format!("bulkhead: decided ahead: {}", printable(&text::as_text(path)));
        self.reported.iter().map(line).collect()
    }

    fn mount(
        &mut self,
        folder: AheadFolder,
        plan: &Plan<'_>,
        services: &mut Vec<Supervised>,
    ) -> Result<(), String> {
        let path = text::path(&folder.path);
        if let Some(mount) = self.mounts.iter_mut().find(|mount| mount.folder == folder) {
            let result =
                native_mounts::mount(mount.real.as_fd(), &mount.place, || services.clear());
            if result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EEXIST)) {
                return Ok(());
            }
            mount.is_untraceable = true;
            return result.map_err(|error| format!("it cannot be mounted again: {error}"));
        }
        if self.mounts.iter().any(|mount| overlap(mount.path(), path)) {
            return Err("it lies in or around another folder that was decided ahead".into());
        }
        if self.mounts.len() >= MAX_FOLDERS {
            return Err(format!("{MAX_FOLDERS} folders have been decided ahead already"));
        }
        let place = plan.place_for_a_mount(path)?;
        for linked in &folder.linked {
            plan.place_for_a_mount(text::path(linked))?;
        }
        let real =
            open(path).ok().filter(|real| real.metadata().is_ok_and(|it| it.ino() == folder.inode));
        let real = real.ok_or("it has been replaced")?;
        let result = native_mounts::mount(real.as_fd(), &place, || services.clear());
        if result.as_ref().err().is_none_or(|error| error.raw_os_error().is_none()) {
            if self.reported.len() < MAX_FOLDERS {
                self.reported.insert(path.into());
            }
            self.mounts.push(NativeMount { folder, real, place, is_untraceable: result.is_err() });
        }
        result.map_err(|error| format!("it cannot be mounted: {error}"))
    }

    fn unmount(&mut self, request: &Unmount, services: &mut Vec<Supervised>) -> Result<(), String> {
        let Self { mounts, inits, ended, has_an_unknown_init, .. } = self;
        let is_below = |path: &Vec<u8>| text::path(path).starts_with(text::path(&request.path));
        let mut result = Ok(());
        mounts.retain_mut(|mount| {
            if !is_below(&mount.folder.path) && !mount.folder.linked.iter().any(is_below) {
                return true;
            }
            mount.is_untraceable |= *has_an_unknown_init;
            if !mount.is_untraceable {
                let inits = inits.iter().map(AsFd::as_fd);
                match native_mounts::unmount(&mount.place, inits, || services.clear()) {
                    Ok(()) => {
                        let reason =
                            "it is to be removed or renamed, or the policy to be changed".into();
                        ended.push(Ended { path: mount.folder.path.clone(), reason });
                        return false;
                    }
                    Err(error) => mount.is_untraceable = error.raw_os_error() != Some(libc::EBUSY),
                }
            }
            if request.is_forced {
                mount.is_untraceable = true;
                native_mounts::detach(&mount.place, || services.clear());
            }
            result = Err(if mount.is_untraceable { MAY_BE_IN_USE } else { IN_USE }.into());
            true
        });
        result
    }

    fn sweep(&mut self, enclosure: &Enclosure, services: &[Supervised]) -> crate::Result<()> {
        // A search covers a whole volume.
        let mut volumes = BTreeSet::new();
        for mount in &self.mounts {
            if volumes.insert(mount.real.metadata()?.dev())
                && kill_holders(mount, Moved::Part, enclosure, services)?
            {
                let reason = "a part of such a folder was moved from outside, and the programs that stood in it were killed";
                self.ended.push(Ended { path: mount.folder.path.clone(), reason: reason.into() });
            }
        }
        Ok(())
    }

    /// A sandbox's copies of the mounts are detached when it ends, and it may have passed a descriptor to another.
    fn forget_ended_sandboxes(&mut self) {
        let count = self.inits.len();
        self.inits.retain(|init| ready(&[init.as_fd()], Some(Instant::now())) == [false]);
        if self.inits.len() < count {
            self.mounts.iter_mut().for_each(|mount| mount.is_untraceable = true);
        }
    }

    /// Drops each folder that is no longer at its path.
    fn follow_outside_changes(&mut self, enclosure: &Enclosure, services: &mut Vec<Supervised>) {
        for mount in self.mounts.extract_if(.., |mount| !mount.is_in_place()) {
            native_mounts::detach(&mount.place, || services.clear());
            let is_deleted = mount.real.metadata().is_ok_and(|it| it.nlink() == 0);
            let reason = if is_deleted {
                "it was deleted".into()
            } else {
                match kill_holders(&mount, Moved::Whole, enclosure, services) {
                    Ok(false) => "it was moved from outside".into(),
                    Ok(true) => {
                        "it was moved from outside, and the programs that stood in it were killed"
                            .into()
                    }
                    Err(error) => format!(
                        "it was moved from outside, and programs may still stand in it: {error}"
                    ),
                }
            };
            self.ended.push(Ended { path: mount.folder.path, reason });
        }
    }
}

impl NativeMount {
    fn path(&self) -> &Path {
        text::path(&self.folder.path)
    }

    fn is_in_place(&self) -> bool {
        let identity = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
        match open(self.path()) {
            Ok(now) => identity(&now) == identity(&self.real),
            // The box can close a folder on the way, and that must not take this one off the list.
            Err(errno) => ![Errno::NOENT, Errno::NOTDIR, Errno::LOOP].contains(&errno),
        }
    }
}

/// Under its new name, other rules may hold for what they could go on reaching.
fn kill_holders(
    mount: &NativeMount,
    moved: Moved,
    enclosure: &Enclosure,
    services: &[Supervised],
) -> crate::Result<bool> {
    let Enclosure::Namespaces(enclosure) = enclosure else { return Ok(false) };
    let proc = enclosure.runtime_dir().join("holders-proc");
    if !proc.exists() {
        enclosure.mount_proc(&proc)?;
    }
    let processes = services.iter().filter_map(|service| service.process.as_ref());
    let spared: Vec<_> = processes.map(|process| process.pid.as_raw_nonzero().get()).collect();
    Ok(native_mounts::kill_holders(mount.real.as_fd(), moved, &proc, &spared)?)
}

fn open(path: &Path) -> rustix::io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    bulkhead_proto::open_exact(path, flags, Mode::empty()).map(File::from)
}
