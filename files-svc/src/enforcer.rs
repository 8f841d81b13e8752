//! Asks the decider about the accesses that an operation needs, runs it if all are permitted, and reports the outcome.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

#[cfg(target_os = "linux")]
use bulkhead_checkpoint::Lease;
use bulkhead_checkpoint::proto::{
    Ask, Cause, Ending, FileInput, FileOperation, Floor, Outcome, Verdict, ask,
};
use bulkhead_checkpoint::{Client, text};
use rustix::io::Errno;

use crate::accesses::{Access, Searcher};
use crate::case_folding::CaseFolding;
use crate::failure::{Failure, Result};
use crate::hard_links::HardLinks;
use crate::leases::Leases;
use crate::static_acl::{AclResult, StaticAcl};

/// The most accesses in one message.
const BATCH: usize = 512;
/// A message is also full once its paths are this long in all, so that it fits the bus.
const BATCH_BYTES: usize = 1 << 20;

pub(crate) struct Enforcer {
    pub static_acl: StaticAcl,
    pub bus: Client,
    /// Absent except on Linux, where the decider can still read the rest of a lease-use stream that it has shut down.
    pub leases: Option<Leases>,
    pub case_folding: CaseFolding,
}

/// What `@mask` and `@review` rules have said of an operation that goes on. Each text is the sentence for the agent.
#[derive(Default)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only the view diverts"))]
pub(crate) struct Diversions {
    /// Set if a read must not get the host's content.
    pub masked: Option<String>,
    /// The paths at which the host must not get the change.
    pub held: BTreeMap<PathBuf, String>,
    /// The paths that are looked up or changed, and whose reads a `@mask` rule covers.
    pub under_mask: BTreeSet<PathBuf>,
}

/// What has been gathered from an operation's verdicts.
#[derive(Default)]
struct Verdicts {
    /// The outcomes that history needs.
    awaited: Vec<Outcome>,
    /// Absent if the operation cannot be diverted.
    diversions: Option<Diversions>,
}

impl Enforcer {
    /// Runs `effect` only if every access is permitted.
    pub fn enforce<T>(
        &self,
        caller: &(impl AsRef<str> + ?Sized),
        accesses: impl IntoIterator<Item = Access>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.enforce_or_divert(caller.as_ref(), accesses, false, |_| effect())
    }

    /// With `diverts`, an access may also be masked or held. `effect` must then leave the host's file alone.
    pub fn enforce_or_divert<T>(
        &self,
        caller: &str,
        accesses: impl IntoIterator<Item = Access>,
        diverts: bool,
        effect: impl FnOnce(&Diversions) -> Result<T>,
    ) -> Result<T> {
        let diversions = diverts.then(Diversions::default);
        let mut verdicts = Verdicts { awaited: Vec::new(), diversions };
        let mut removes = false;
        let accesses = accesses.into_iter().flat_map(|access| {
            removes |=
                matches!(access.operation, FileOperation::RemoveFile | FileOperation::RemoveDir);
            let path: Arc<Path> = access.path.as_path().into();
            let variants = self.case_folding.with_variants(access).into_iter();
            variants.map(move |variant| (variant, Arc::clone(&path)))
        });
        let decided = self.decide(caller, accesses, &mut verdicts);
        let Verdicts { mut awaited, diversions } = verdicts;
        let withdrawn = decided.is_err().then_some(Ending::Withdrawn);
        let result = decided.and_then(|()| {
            let _probes = removes.then(|| self.case_folding.folders.hold_probes());
            effect(&diversions.unwrap_or_default())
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

    /// To search a closed folder, the caller must be permitted to change its mode.
    pub fn searcher<'a>(&'a self, links: &'a Mutex<HardLinks>, caller: &'a str) -> Searcher<'a> {
        let may_open = move |folder: &Path| {
            self.enforce(caller, [Access::new(FileOperation::SetPermissions, folder)], || Ok(()))
                .is_ok()
        };
        Searcher { links, may_open: Box::new(may_open) }
    }

    /// Has an access with a `refusal` logged, and returns its denial.
    #[cfg(target_os = "linux")]
    pub fn refuse(&self, caller: &str, access: Access) -> Failure {
        let path = access.path.as_path().into();
        self.decide(caller, [(access, path)], &mut Verdicts::default())
            .err()
            .unwrap_or(Errno::ACCESS.into())
    }

    /// Permits a file's lookup if a lease would permit it to every caller, and returns the term for which that holds.
    /// `None` means that nothing has been decided.
    #[cfg(target_os = "linux")]
    pub fn admit_lookup_for_all(&self, caller: &str, path: &Path, diverts: bool) -> Option<u64> {
        let operation = FileOperation::ReadMetadata;
        let mut governed = Vec::new();
        let mut has_the_path = false;
        for other in self.static_acl.callers_with(path) {
            has_the_path |= other == caller;
            match self.static_acl.check(other, path, operation) {
                AclResult::Granted => {}
                AclResult::Governed => governed.push(other),
                AclResult::Refused(_) | AclResult::Outside(_) => return None,
            }
        }
        let input = FileInput {
            path: text::as_text(path),
            operation: operation.into(),
            diverts,
            ..FileInput::default()
        };
        let ask =
            Ask { caller: caller.into(), input: Some(ask::Input::File(input)), ..Ask::default() };
        let leases = self.leases.as_ref().filter(|_| has_the_path && !governed.is_empty())?;
        let lease = leases.for_all(&self.bus, &ask, &governed)?;
        (!governed.contains(&caller) || lease.admits(&ask)).then(|| lease.term())
    }

    /// One lease for all of the accesses, unless one of them needs a verdict.
    #[cfg(target_os = "linux")]
    pub fn lease_together(&self, caller: &str, all: &[Access], diverts: bool) -> Option<Lease> {
        let mut asks = Vec::new();
        for access in all {
            if self.case_folding.folders.is_known_to_fold(access.path.parent()?) {
                return None;
            }
            let access = Access { quiet: false, ..access.clone() };
            asks.extend(self.build_ask(caller, access, diverts));
        }
        let mut asks = asks.into_iter().peekable();
        let mut first: Option<Lease> = None;
        while asks.peek().is_some() {
            let (batch, _) = next_batch(&mut asks);
            let count = batch.len();
            let has_hard_deny = batch.iter().any(|ask| ask.floor.is_some());
            let (lease, granted) = self.bus.request_leases(batch)?;
            let term = lease.term();
            let is_whole = granted.len() == count && !granted.contains(&false);
            if has_hard_deny || !is_whole || first.get_or_insert(lease).term() != term {
                return None;
            }
        }
        first
    }

    /// Uses a lease that is known to cover the access. If this returns false, nothing has been decided.
    #[cfg(target_os = "linux")]
    pub fn admit_by(&self, lease: &Lease, caller: &str, access: Access, diverts: bool) -> bool {
        let ask = self.build_ask(caller, access, diverts);
        ask.is_some_and(|(ask, _)| ask.floor.is_none() && lease.admits(&ask))
    }

    /// Returns the paths that each caller who could watch their folders may list and look up. It asks for leases and uses
    /// none, so nothing is logged. A path gets no lease if a history rule or a person would have to be asked.
    #[cfg(target_os = "linux")]
    pub fn visible_to_all<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a Path>,
        roots: &[PathBuf],
    ) -> BTreeSet<PathBuf> {
        let mut visible = BTreeSet::new();
        let mut questions = Vec::new();
        for path in paths {
            visible.insert(path.to_path_buf());
            let folder = path.parent().filter(|_| !roots.iter().any(|root| root == path));
            let look_up = Access::new(FileOperation::ReadMetadata, path);
            let list = folder.map(|folder| Access::new(FileOperation::Enumerate, folder));
            let accesses = list.into_iter().chain([look_up]);
            for access in accesses.flat_map(|access| self.case_folding.with_variants(access)) {
                for caller in self.static_acl.callers_with(folder.unwrap_or(path)) {
                    // A case variant needs no permit, and so gets no lease unless it is asked for as a plain path.
                    let ask = self.build_ask(
                        caller,
                        Access { is_case_variant: false, ..access.clone() },
                        false,
                    );
                    questions.extend(ask.map(|(ask, _)| (ask, path)));
                }
            }
        }
        let mut questions = questions.into_iter().peekable();
        while questions.peek().is_some() {
            let (asks, paths) = next_batch(&mut questions);
            let granted = self.foresee(&asks);
            for (index, (ask, path)) in asks.iter().zip(paths).enumerate() {
                if ask.floor.is_some() || granted.get(index) != Some(&true) {
                    visible.remove(path);
                }
            }
        }
        visible
    }

    /// Whether each ask would get a lease. It waits for a decider that is starting, and else gives no answers.
    #[cfg(target_os = "linux")]
    fn foresee(&self, asks: &[Ask]) -> Vec<bool> {
        for _ in 0..250 {
            match self.bus.request_leases(asks.into()) {
                Some((_, granted)) => return granted,
                None => std::thread::sleep(std::time::Duration::from_millis(20)),
            }
        }
        Vec::new()
    }

    /// Fails at the first denial. Each access comes with its real path, of which it may be a case variant.
    fn decide(
        &self,
        caller: &str,
        accesses: impl IntoIterator<Item = (Access, Arc<Path>)>,
        verdicts: &mut Verdicts,
    ) -> Result<()> {
        let diverts = verdicts.diversions.is_some();
        let mut pending = accesses
            .into_iter()
            .filter_map(|(access, path)| {
                let (ask, ending) = self.build_ask(caller, access, diverts)?;
                Some((ask, (ending, path)))
            })
            .peekable();
        loop {
            let (asks, details) = next_batch(&mut pending);
            let is_leased =
                |ask| self.leases.as_ref().is_some_and(|leases| leases.admit(&self.bus, ask));
            let is_last = pending.peek().is_none();
            if asks.is_empty() || is_last && matches!(asks.as_slice(), [ask] if is_leased(ask)) {
                return Ok(());
            }
            let has_hard_deny = asks.iter().any(|ask| ask.floor.is_some());
            let permit =
                self.bus.decide(asks).map_err(|denial| Failure::Denied(denial.text.into()))?;
            for (verdict, (ending, path)) in permit.verdicts().iter().zip(details) {
                verdicts.add(verdict, ending, &path);
            }
            // A hard deny holds even against a decider that ignores it.
            if has_hard_deny {
                return Err(Errno::ACCESS.into());
            }
        }
    }

    /// Returns `None` for an access that needs no decision.
    fn build_ask(&self, caller: &str, access: Access, diverts: bool) -> Option<(Ask, Ending)> {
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
            diverts,
            known: access.is_known,
            reviewed: access.is_reviewed,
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

/// Empty only if nothing is left.
fn next_batch<T>(pending: &mut impl Iterator<Item = (Ask, T)>) -> (Vec<Ask>, Vec<T>) {
    let (mut asks, mut details) = (Vec::new(), Vec::new());
    let mut bytes = 0;
    while asks.len() < BATCH
        && bytes < BATCH_BYTES
        && let Some((ask, detail)) = pending.next()
    {
        if let Some(ask::Input::File(file)) = &ask.input {
            bytes += file.path.len() + file.moved_from.len();
        }
        asks.push(ask);
        details.push(detail);
    }
    (asks, details)
}

impl Verdicts {
    fn add(&mut self, verdict: &Verdict, ending: Ending, path: &Path) {
        if verdict.awaits_outcome {
            let id = verdict.id.clone();
            self.awaited.push(Outcome { id, ending: ending.into(), ..Outcome::default() });
        }
        let Some(diversions) = &mut self.diversions else { return };
        if verdict.under_mask {
            diversions.under_mask.insert(path.into());
        }
        match verdict.cause() {
            Cause::Masked => diversions.masked = Some(verdict.denial.clone()),
            Cause::HeldForReview => {
                drop(diversions.held.insert(path.into(), verdict.denial.clone()))
            }
            _ => {}
        }
    }
}
