//! What the files checkpoint may do.

use crate::{Checkpoint, Claim, Mount, Privileges, Role, ServiceSpec, Syscalls, shell};

/// The portable engine has no view. Each of these callers sends its file calls to a socket instead.
pub const INTERPRETER_SOCKETS: [(&str, &str); 2] =
    [("shell", "files-shell.sock"), ("python", "files-python.sock")];

/// Before a program removes or moves a folder that may have been decided ahead, init reads an extended attribute of the
/// folder above it: one of these, followed by the folder's name. The view then has the mount taken away.
pub const BEFORE_REMOVAL: &str = "bulkhead.remove.";
pub const BEFORE_MOVE: &str = "bulkhead.move.";
/// Follows the name of a folder that cannot be renamed.
pub const IN_USE: &str = "cannot be renamed while a program may be using a folder there that was decided ahead; end \
    that program, or copy the folder.";

/// It is also given the governed roots, which depend on the config and the policy. If it is to save changes for undo,
/// it gets their store too, and can read the shell checkpoint's `STEPS_FOLDER`. To mask files and hold changes, it gets
/// the store of substitutes and a channel to the launcher's reviewer.
pub const SPEC: ServiceSpec = ServiceSpec {
    name: "files",
    program: "bulkhead-files",
    checkpoint: Some(Checkpoint {
        role: Role::Files,
        actions: &["fs:read", "fs:write", "fs:delete", "fs:move"],
        claims: &[Claim::Folder, Claim::Fresh],
    }),
    privileges: Privileges {
        // It tells callers apart by their ancestry, which it reads in `/proc`.
        sees_processes: true,
        ..Privileges::with(&[Syscalls::Accept, Syscalls::StoreFiles, Syscalls::ServeFiles])
    },
    mounts: &[Mount::Socket(shell::NOTICE_SOCKET)],
    ..ServiceSpec::MINIMAL
};

/// Makes a call on the view for each edit outside the box, so that the kernel tells the watchers inside it. It is the
/// files checkpoint's program, and is also given the view, where that checkpoint lets it read and change nothing.
pub const EVENTS: ServiceSpec = ServiceSpec {
    name: "events",
    program: SPEC.program,
    privileges: Privileges::with(&[Syscalls::StoreFiles, Syscalls::ServeFiles]),
    starts_on_demand: true,
    ..ServiceSpec::MINIMAL
};
