//! Which checkpoint may ask what. Anything that this table does not grant is refused.

use bulkhead_checkpoint::proto::{Ask, Role, ask};
use bulkhead_policy::action::Action;

/// Names a refusal by this table in a denial and in the log.
pub const GATE: &str = "role";

/// A statement by a checkpoint that changes how a request is treated.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    NeedsNoPermit,
    Folder,
    Fresh,
    Connection,
}

fn powers(role: Role) -> (&'static str, &'static [Action], &'static [Claim]) {
    match role {
        Role::Shell => ("shell", &Action::COMMANDS, &[Claim::NeedsNoPermit]),
        Role::Files => ("files", &Action::FILES, &[Claim::Folder, Claim::Fresh]),
        Role::Egress => ("egress", &Action::NETWORK, &[Claim::Connection]),
        Role::Mcp => ("mcp", &[Action::McpCall], &[]),
        Role::Python => ("python", &[Action::PythonRun], &[]),
        Role::Unspecified => ("unnamed", &[], &[]),
    }
}

pub fn name(role: Role) -> &'static str {
    powers(role).0
}

/// The error completes the sentence "'<resource>' ...".
pub fn check(role: Role, action: Action, ask: &Ask) -> Result<(), String> {
    let (name, actions, claims) = powers(role);
    if !actions.contains(&action) {
        let action = action.name();
        return Err(format!(
            "was asked for by the {name} checkpoint, which may not raise {action}"
        ));
    }
    let (folder, fresh) = match &ask.input {
        Some(ask::Input::File(file)) => (file.folder, file.fresh || file.respelled),
        _ => (false, false),
    };
    let made = [
        (ask.needs_no_permit, Claim::NeedsNoPermit, "needs_no_permit"),
        (folder, Claim::Folder, "folder"),
        (fresh, Claim::Fresh, "fresh"),
        (ask.connection.is_some(), Claim::Connection, "connection"),
    ];
    match made.iter().find(|(set, claim, _)| *set && !claims.contains(claim)) {
        Some((_, _, flag)) => {
            Err(format!("was asked for by the {name} checkpoint, which may not set {flag}"))
        }
        None => Ok(()),
    }
}
