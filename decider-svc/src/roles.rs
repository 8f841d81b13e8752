//! Which checkpoint may ask what. Anything that its `spec.rs` does not grant is refused.

use bulkhead_audit_log::names::{OUTSIDE_BOX, READ_ONLY};
use bulkhead_bus::proto::{Ask, Role, ask};
use bulkhead_policy::action::Action;
use bulkhead_service_spec::{Claim, Service};

/// Names a refusal by this table in a denial and in the log.
pub const GATE: &str = "role";

/// Each message completes the sentence "'<resource>' ...".
#[derive(Debug, thiserror::Error)]
pub enum RoleError {
    #[error("was asked for by the {role} checkpoint, which may not raise {action}")]
    Action { role: &'static str, action: &'static str },
    #[error("was asked for by the {role} checkpoint, which may not set {field}")]
    Claim { role: &'static str, field: &'static str },
}

fn powers(role: Role) -> (&'static str, &'static [&'static str], &'static [Claim]) {
    match Service::checkpoints().find(|(_, checkpoint)| checkpoint.role == role) {
        Some((service, checkpoint)) => (service.name, checkpoint.actions, checkpoint.claims),
        None => ("unnamed", &[], &[]),
    }
}

pub fn name(role: Role) -> &'static str {
    powers(role).0
}

pub fn check(role: Role, action: Action, ask: &Ask) -> Result<(), RoleError> {
    let (role, actions, claims) = powers(role);
    let action = action.name();
    let is_only_logged = claims.contains(&Claim::OutOfReach) && is_out_of_reach(action, ask);
    if !actions.contains(&action) && !is_only_logged {
        return Err(RoleError::Action { role, action });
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
    match made.into_iter().find(|(is_set, claim, _)| *is_set && !claims.contains(claim)) {
        Some((_, _, field)) => Err(RoleError::Claim { role, field }),
        None => Ok(()),
    }
}

fn is_out_of_reach(action: &str, ask: &Ask) -> bool {
    let Some(hard_deny) = &ask.floor else { return false };
    hard_deny.before_policy
        && [OUTSIDE_BOX, READ_ONLY].contains(&hard_deny.gate.as_str())
        && ["fs:read", "fs:write"].contains(&action)
}

#[cfg(test)]
mod tests {
    use bulkhead_bus::proto::Floor;

    use super::*;

    #[test]
    fn the_shell_can_have_a_file_logged_as_out_of_reach_and_never_decided() {
        let may = |role, gate: &str, before_policy| {
            let floor = Floor { gate: gate.into(), reason: String::new(), before_policy };
            check(role, Action::FsRead, &Ask { floor: Some(floor), ..Ask::default() }).is_ok()
        };
        assert!(may(Role::Shell, OUTSIDE_BOX, true));
        assert!(!may(Role::Shell, OUTSIDE_BOX, false));
        assert!(!may(Role::Shell, "reach-floor", true));
        assert!(!may(Role::Egress, OUTSIDE_BOX, true));
    }

    #[test]
    fn each_action_of_a_spec_is_in_the_schema() {
        for action in Service::checkpoints().flat_map(|(_, checkpoint)| checkpoint.actions) {
            assert!(Action::named(action).is_some(), "the policy knows no action {action}");
        }
    }
}
