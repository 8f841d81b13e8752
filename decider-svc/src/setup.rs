//! What both a start and a reload work out from the launcher's set-up.

use bulkhead_bus::proto::{DeciderSetup, decider_setup};
use bulkhead_policy::policy::{Diagnostic, LoadError, Policy};
use bulkhead_policy::vocabulary::Vocabulary;

/// The callers that need a network of their own, because traffic is told apart by the network that
/// it comes from.
pub fn separate_callers(setup: &DeciderSetup, policy: &Policy) -> Vec<String> {
    let is_named =
        |caller: &&String| setup.holders.contains(caller) || policy.names_on_the_network(caller);
    setup.callers.iter().filter(is_named).cloned().collect()
}

/// The name by which the log refers to the policy's file.
pub fn policy_name(setup: &DeciderSetup) -> &str {
    let name = setup.policy.as_ref().and_then(|policy| policy.path.rsplit('/').next());
    name.unwrap_or("<no authored policy>")
}

/// Loads the rules and the grants as this run applies them. Also returns the warnings.
pub fn load_policy(
    setup: &DeciderSetup,
    file: &decider_setup::Policy,
    vocabulary: &Vocabulary,
) -> Result<(Policy, Vec<Diagnostic>), LoadError> {
    let (policy, warnings) =
        Policy::load(&file.path, &format!("{}{}", file.text, file.grants), vocabulary)?;
    Ok((policy.for_run(setup.shadow).asking_about_new_hosts(setup.asks_about_new_hosts), warnings))
}
