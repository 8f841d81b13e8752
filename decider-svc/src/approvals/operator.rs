//! Serves `bulkhead approve`, on a socket that no sandbox of the box can see.

use std::time::Duration;

use bulkhead_bus::proto::{Answer, HoldState, Questions, questions};
use bulkhead_bus::{Channel, ChannelError, DEADLINE, VERSION};
use bulkhead_policy::subject::clip;

use super::{AnswerError, Approvals, Choice, Question};

const LONGEST_APPROVAL: Duration = Duration::from_secs(24 * 60 * 60);

pub fn serve(approvals: &Approvals, operator: &Channel) -> Result<(), ChannelError> {
    operator.set_receive_timeout(Some(DEADLINE))?;
    operator.set_send_timeout(Some(DEADLINE))?;
    let answer: Answer = operator.receive()?;
    let refused = if answer.version != VERSION {
        Some(AnswerError::OtherRelease)
    } else if answer.id.is_empty() {
        None
    } else {
        choice(&answer).and_then(|choice| approvals.answer(&answer.id, choice)).err()
    };
    let (state, now) = approvals.lock_and_expire();
    let describe = |it: &Question| questions::Question {
        wider_scope: it.wider_scope.clone(),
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
        lacks_a_permit: it.rules.iter().any(|rule| rule.is_no_permit()),
        earlier: (it.earlier.iter().cloned())
            .map(|event| questions::Earlier {
                seconds_ago: event.seconds_ago + (now - it.asked).as_secs(),
                ..event
            })
            .collect(),
        is_waiting: it.polled.is_some(),
        seconds_left: it.until.saturating_duration_since(now).as_secs(),
    };
    let questions =
        state.questions.iter().filter(|it| it.state == HoldState::Waiting).map(describe).collect();
    drop(state);
    operator.send(&Questions { questions, refused: refused.map(|error| error.to_string()) })
}

fn choice(answer: &Answer) -> Result<Choice, AnswerError> {
    let time = Duration::from_secs(answer.for_seconds);
    match answer {
        Answer { approves: false, .. } => Ok(Choice::Deny),
        _ if time > LONGEST_APPROVAL => Err(AnswerError::TooLong),
        Answer { wider: true, for_seconds: 0, .. } => Err(AnswerError::WiderWithoutTime),
        Answer { wider: true, .. } => Ok(Choice::Wider(time)),
        Answer { for_seconds: 0, .. } => Ok(Choice::Once),
        _ => Ok(Choice::Timed(time)),
    }
}
