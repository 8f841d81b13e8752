//! `bulkhead approve`, which arrives on a socket that no sandbox of the box can see.

use std::time::Duration;

use bulkhead_bus::proto::{Answer, HoldState, Questions, questions};
use bulkhead_bus::{DEADLINE, Link, LinkError, VERSION};

use super::{Approvals, Question};
use crate::telemetry::clip;

const LONGEST_APPROVAL: Duration = Duration::from_secs(24 * 60 * 60);

pub fn serve(approvals: &Approvals, operator: &Link) -> Result<(), LinkError> {
    operator.set_receive_timeout(Some(DEADLINE))?;
    operator.set_send_timeout(Some(DEADLINE))?;
    let Answer { version, id, approves, for_seconds, .. } = operator.receive()?;
    let time = Some(Duration::from_secs(for_seconds)).filter(|time| !time.is_zero());
    let refused = match time {
        _ if version != VERSION => Some("the running box is of another release".into()),
        Some(time) if time > LONGEST_APPROVAL => Some("an approval lasts at most 24h".into()),
        _ if id.is_empty() => None,
        _ => approvals.answer(&id, approves, time).err(),
    };
    let (book, now) = approvals.open();
    let describe = |it: &Question| questions::Question {
        wider_scope: String::new(),
        id: it.id.clone(),
        caller: it.subject.caller.clone(),
        action: it.subject.action.name().into(),
        resource: it.subject.resource.clone(),
        request: it.words.clone(),
        rules: (it.rules.iter())
            .map(|rule| questions::Rule {
                id: clip(&rule.id),
                description: rule.description.as_deref().map(clip),
            })
            .collect(),
        is_waiting: it.polled.is_some(),
        seconds_left: it.until.saturating_duration_since(now).as_secs(),
    };
    let questions =
        book.questions.iter().filter(|it| it.state == HoldState::Waiting).map(describe).collect();
    drop(book);
    operator.send(&Questions { questions, refused })
}
