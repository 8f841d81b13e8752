//! Asks the decider about the accesses that an operation needs, runs it if all are permitted, and reports the outcome.

use bulkhead_checkpoint::proto::{Ask, Ending, FileInput, FileOperation, Floor, Outcome, ask};
use bulkhead_checkpoint::{Client, text};
use rustix::io::Errno;

use crate::accesses::Access;
use crate::case_folding::CaseFolding;
use crate::failure::{Failure, Result};
use crate::leases::Leases;
use crate::static_acl::{AclResult, StaticAcl};

/// The most accesses in one message. With the longest paths they still fit the bus.
const BATCH: usize = 512;

pub(crate) struct Enforcer {
    pub static_acl: StaticAcl,
    pub bus: Client,
    /// Absent except on Linux, where the decider can still read the rest of a lease-use stream that it has shut down.
    pub leases: Option<Leases>,
    pub case_folding: CaseFolding,
}

impl Enforcer {
    /// Runs `effect` only if every access is permitted.
    pub fn enforce<T>(
        &self,
        caller: &(impl AsRef<str> + ?Sized),
        accesses: impl IntoIterator<Item = Access>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut awaited = Vec::new();
        let mut removes = false;
        let accesses = accesses.into_iter().flat_map(|access| {
            removes |=
                matches!(access.operation, FileOperation::RemoveFile | FileOperation::RemoveDir);
            self.case_folding.with_variants(access)
        });
        let decided = self.decide(caller.as_ref(), accesses, &mut awaited);
        let withdrawn = decided.is_err().then_some(Ending::Withdrawn);
        let result = decided.and_then(|()| {
            let _probes = removes.then(|| self.case_folding.folders.hold_probes());
            effect()
        });
        if let Some(ending) = withdrawn.or(result.is_err().then_some(Ending::Failed)) {
            awaited.iter_mut().for_each(|outcome| outcome.set_ending(ending));
        }
        for outcomes in awaited.chunks(BATCH) {
            if let Err(error) = self.bus.report(outcomes.to_vec()) {
                tracing::error!(%error, "an outcome was not recorded");
                // The caller must not go on as if history had recorded the operation.
                return result.and(Err(Failure::Unrecorded(format!(
                    "a file operation was not recorded: {error}"
                ))));
            }
        }
        result
    }

    /// Has an access with a `refusal` logged, and returns its denial.
    #[cfg(target_os = "linux")]
    pub fn refuse(&self, caller: &str, access: Access) -> Failure {
        self.decide(caller, [access], &mut Vec::new()).err().unwrap_or(Errno::ACCESS.into())
    }

    /// Fails at the first denial. Adds to `awaited` each outcome that history needs.
    fn decide(
        &self,
        caller: &str,
        accesses: impl IntoIterator<Item = Access>,
        awaited: &mut Vec<Outcome>,
    ) -> Result<()> {
        let mut pending = accesses.into_iter().filter_map(|access| self.build_ask(caller, access));
        loop {
            let (asks, endings): (Vec<_>, Vec<_>) = pending.by_ref().take(BATCH).unzip();
            let is_leased =
                |ask| self.leases.as_ref().is_some_and(|leases| leases.admit(&self.bus, ask));
            // A batch that is not full is the last, so nothing follows a single ask.
            if asks.is_empty() || matches!(asks.as_slice(), [ask] if is_leased(ask)) {
                return Ok(());
            }
            let has_hard_deny = asks.iter().any(|ask| ask.floor.is_some());
            let permit =
                self.bus.decide(asks).map_err(|denial| Failure::Denied(denial.text.into()))?;
            let verdicts = permit.verdicts().iter().zip(endings);
            awaited.extend(verdicts.filter(|(verdict, _)| verdict.awaits_outcome).map(
                |(verdict, ending)| Outcome {
                    id: verdict.id.clone(),
                    ending: ending.into(),
                    ..Outcome::default()
                },
            ));
            // A hard deny holds even against a decider that ignores it.
            if has_hard_deny {
                return Err(Errno::ACCESS.into());
            }
        }
    }

    /// Returns `None` for an access that needs no decision.
    fn build_ask(&self, caller: &str, access: Access) -> Option<(Ask, Ending)> {
        let hard_deny =
            match (access.refusal, self.static_acl.check(caller, &access.path, access.operation)) {
                (Some(reason), _) => {
                    Some(Floor { gate: "limit".into(), reason, before_policy: true })
                }
                // A case variant is checked only against denials, so it needs no grant.
                (_, AclResult::Outside(_)) if access.is_case_variant => return None,
                (_, AclResult::Refused(denial) | AclResult::Outside(denial)) => Some(denial),
                (_, AclResult::Granted) => return None,
                (_, AclResult::Governed) => None,
            };
        let input = FileInput {
            path: text::as_text(&access.path),
            operation: access.operation.into(),
            folder: access.folder,
            fresh: access.newly_created && hard_deny.is_none(),
            respelled: access.is_case_variant,
            moved_from: access.moved_from.map(text::as_text).unwrap_or_default(),
        };
        let ask = Ask {
            caller: caller.into(),
            intermediate: access.quiet,
            no_outcome: access.ending.is_none(),
            floor: hard_deny,
            input: Some(ask::Input::File(input)),
            ..Ask::default()
        };
        Some((ask, access.ending.unwrap_or(Ending::Completed)))
    }
}
