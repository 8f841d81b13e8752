//! One question as the terminal puts it, and what each answer does.

use std::path::Path;
use std::time::Duration;

use bulkhead_config::HostEnv;
use bulkhead_proto::v1::ApplyGrants;
use bulkhead_proto::v1::questions::Question;

use crate::Result;
use crate::grants::Grant;
use crate::grants::command::{Scope, apply_in};
use crate::questions::{self, Choice};

/// The terminal waits for the decider, so this is short.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1);
const PUSH: &str = "git:push";
/// The longest approval that the decider takes.
const A_RUN: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Once,
    ThisRun,
    Always,
    No,
}

#[derive(Clone)]
pub(super) struct Asked {
    pub question: Question,
    /// What would permit a new host or a push. A rule that asks is a forbid, which no grant lifts.
    grant: Option<Grant>,
    can_remember: bool,
}

impl Asked {
    /// `None` for a host that no grant could name.
    pub fn new(question: Question, is_a_project: bool, host_env: &HostEnv) -> Option<Self> {
        let mut grant = None;
        if question.lacks_a_permit && question.action == PUSH {
            let pattern = bulkhead_audit_log::push_pattern(&question.resource);
            grant = pattern.and_then(|it| Grant::parse(&["--push", it], host_env).ok());
        } else if question.lacks_a_permit {
            let resource = question.resource.as_str();
            let host =
                resource.strip_suffix(":443").or(resource.strip_suffix(":80")).unwrap_or(resource);
            // The agent chose the name, which must not be read as a pattern or a path.
            grant =
                Some(Grant::parse(&[host], host_env).ok().filter(|_| !host.contains(['*', '/']))?);
        }
        Some(Self { can_remember: is_a_project && grant.is_some(), question, grant })
    }

    pub fn wish(&self) -> String {
        match self.grant {
            _ if self.question.action == PUSH => format!("push to {}", self.question.resource),
            Some(_) => format!("reach {}", self.question.resource),
            None => self.question.request.clone(),
        }
    }

    pub fn body(&self) -> Vec<String> {
        let mut lines = vec![
            "Bulkhead: allow this?".into(),
            String::new(),
            format!("  {}", self.wish()),
            String::new(),
        ];
        if self.question.lacks_a_permit {
            let what = if self.question.action == PUSH { "push" } else { "host" };
            lines.push(format!("No rule permits this {what}."));
        } else {
            lines.extend(self.question.rules.iter().map(|rule| {
                format!(
                    "Rule {} asks. {}",
                    rule.id,
                    rule.description.as_deref().unwrap_or_default()
                )
            }));
        }
        lines.extend(questions::earlier(&self.question));
        lines
    }

    pub fn keys(&self) -> String {
        let always = if self.can_remember { "[a] always, in this project   " } else { "" };
        format!("[o] once   [r] this run   {always}[n] no   [Esc] back")
    }

    pub fn answer_for(&self, key: u8) -> Option<Answer> {
        match key {
            b'o' => Some(Answer::Once),
            b'r' => Some(Answer::ThisRun),
            b'a' if self.can_remember => Some(Answer::Always),
            b'n' => Some(Answer::No),
            _ => None,
        }
    }

    pub fn answer(&self, answer: Answer, box_dir: &Path, host_env: &HostEnv) -> Result<()> {
        let choose = |choice| questions::answer(box_dir, &self.question.id, choice, TIMEOUT);
        let replies = match (answer, &self.grant) {
            (Answer::Once, _) => return choose(Choice::Once),
            (Answer::No, None) => return choose(Choice::Deny),
            (Answer::ThisRun | Answer::Always, None) => return choose(Choice::Timed(A_RUN)),
            (Answer::No, Some(_)) => {
                let same =
                    |it: &Question| it.lacks_a_permit && it.resource == self.question.resource;
                let mut same = questions::list(box_dir, TIMEOUT)?.into_iter().filter(same);
                return same
                    .try_for_each(|it| questions::answer(box_dir, &it.id, Choice::Deny, TIMEOUT));
            }
            (Answer::ThisRun, Some(grant)) => {
                let request =
                    ApplyGrants { for_this_run: grant.words(host_env), ..ApplyGrants::default() };
                vec![apply_in(box_dir, &request)?]
            }
            (Answer::Always, Some(grant)) => {
                let scope = Scope::of_project(host_env)?;
                scope.remember(std::slice::from_ref(grant), None)?;
                scope.apply(&ApplyGrants::default())?
            }
        };
        replies.into_iter().find_map(|it| it.refused).map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}
