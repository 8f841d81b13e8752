//! Explains a path that a failed command names, and that its sandbox lacks or cannot change.
//!
//! The kernel refuses such a call by itself, so no checkpoint sees it. This runs in init, which sees no more than the
//! command did. So an explanation is the same whether or not the host has the path.

mod command;
mod operands;
mod reach;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_audit_log::{Lack, allow_command};
use bulkhead_proto::text::{self, as_text};
use bulkhead_proto::v1::{OutOfReach, Surroundings};
use rustix::process::{Pid, getpgid};

use crate::client::Ended;
pub(crate) use command::Watched;
use operands::{Operand, Use};
use reach::{Obstacle, Unreached};

const MAX_OPERANDS: usize = 64;
const MAX_EXPLAINED: usize = 3;
const MAX_REMEMBERED: usize = 1024;
/// The status of a program that was refused, and so never ran.
const REFUSED: u8 = 126;

#[derive(Default)]
pub(crate) struct Explainer {
    /// A command's parent often names the same path and fails too, so a process group is told of each only once.
    told: HashSet<(Option<Pid>, PathBuf)>,
}

impl Explainer {
    /// Returns each path as the log gets it, with the sentence for the agent. `pid` has not been reaped yet.
    pub fn explain(
        &mut self,
        pid: i32,
        watched: &Watched,
        ended: Ended,
        surroundings: &Surroundings,
    ) -> Vec<(OutOfReach, String)> {
        let status = match ended {
            Ended::Exited(0 | REFUSED) | Ended::Killed(_) => return Vec::new(),
            Ended::Exited(status) => status,
        };
        let fatal = take_fatal_path(pid);
        let Some(command) = &watched.command else { return Vec::new() };
        if self.told.len() >= MAX_REMEMBERED {
            self.told.clear();
        }
        let group = getpgid(Pid::from_raw(pid)).ok();
        let home = as_text(text::path(&surroundings.own_home));
        let operands = match fatal {
            Some(operand) => vec![operand],
            None => operands::of(&command.program, &command.args, status, &home),
        };
        let mut explained = Vec::new();
        for operand in operands.iter().take(MAX_OPERANDS) {
            if explained.len() < MAX_EXPLAINED
                && let Some(unreached) = reach::find(operand, &command.cwd, surroundings)
                && unreached.path.ancestors().all(|it| !self.told.contains(&(group, it.into())))
            {
                let logged = OutOfReach {
                    path: text::bytes(&unreached.path),
                    writes: operand.used.writes(),
                    is_read_only: unreached.obstacle == Obstacle::ReadOnly,
                };
                explained.push((logged, sentence(operand, &unreached, surroundings)));
                self.told.insert((group, unreached.path));
            }
        }
        explained
    }
}

/// Python's prelude leaves the path of the exception that ended a script, as the target of a link.
fn take_fatal_path(pid: i32) -> Option<Operand> {
    let link = format!("/dev/shm/.bulkhead-fatal-{pid}");
    let target = as_text(fs::read_link(&link).ok()?);
    let _ = fs::remove_file(link);
    let (verb, path) = target.split_once(':')?;
    Some(Operand { path: path.into(), used: if verb == "write" { Use::Create } else { Use::Read } })
}

fn sentence(operand: &Operand, unreached: &Unreached, surroundings: &Surroundings) -> String {
    let path = shown(&unreached.path, surroundings);
    let fact = match unreached.obstacle {
        Obstacle::Outside => format!("'{path}' is outside the box, where every file looks absent."),
        Obstacle::OwnHome => {
            format!("the box has a home of its own, so the user's '{path}' looks absent.")
        }
        Obstacle::OwnTmp => {
            format!("the box has a /tmp of its own, so the user's '{path}' looks absent.")
        }
        Obstacle::ReadOnly => format!("'{path}' is read-only in the box."),
    };
    let Some(grant) = grant_for(operand.used, unreached, surroundings) else {
        return format!("{fact} No grant can allow it.");
    };
    let action = if operand.used.writes() { "fs:write" } else { "fs:read" };
    let command = allow_command(Lack::Permit, action, &shown(grant, surroundings), None);
    let purpose = if unreached.obstacle == Obstacle::ReadOnly {
        "To allow it"
    } else if operand.used == Use::Create {
        // Only what exists can be granted.
        &format!("Once '{}' exists on the host", shown(grant, surroundings))
    } else {
        "If it exists"
    };
    match command {
        Some(command) if surroundings.is_of_a_project => {
            format!("{fact} {purpose}, the user can run `{command}` outside the box.")
        }
        Some(command) => {
            let flag = command.trim_start_matches("bulkhead allow ");
            format!("{fact} {purpose}, the user can start the box with `{flag}`.")
        }
        None => fact,
    }
}

/// The path to grant, unless `bulkhead allow` would refuse it. A file that is yet to be made needs its folder.
fn grant_for<'p>(
    used: Use,
    unreached: &'p Unreached,
    surroundings: &Surroundings,
) -> Option<&'p Path> {
    let any = |paths: &[Vec<u8>], holds: &dyn Fn(&Path) -> bool| {
        paths.iter().any(|path| holds(text::path(path)))
    };
    let can_be_granted = |grant: &&Path| {
        let has_programs =
            |folder: &Path| folder.starts_with(grant) || grant.parent() == Some(folder);
        let is_refused =
            any(&surroundings.closed, &|it| it.starts_with(grant) || grant.starts_with(it))
                || any(&surroundings.too_wide, &|it| it.starts_with(grant))
                || used.writes() && any(&surroundings.program_folders, &has_programs);
        !is_refused
    };
    let path = unreached.path.as_path();
    let is_closed = any(&surroundings.closed, &|it| path.starts_with(it));
    let choices = match &unreached.existing {
        Some(existing) => [Some(existing.as_path()), None],
        None if used == Use::Create && !is_closed => [path.parent(), Some(path)],
        None => [Some(path), None],
    };
    choices.into_iter().flatten().find(can_be_granted)
}

fn shown(path: &Path, surroundings: &Surroundings) -> String {
    match path.strip_prefix(text::path(&surroundings.operator_home)) {
        Ok(rest) => format!("~/{}", as_text(rest)),
        Err(_) => as_text(path),
    }
}
