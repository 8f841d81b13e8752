//! The checks that can refuse an ask before the policy sees it and before any event is recorded.

use bulkhead_bus::proto::{Ask, Floor};
use bulkhead_policy::request::{InvalidField, Request, called_tool};
use bulkhead_policy::subject::Subject;
use bulkhead_policy::tool_call::ToolCall;

use super::Decider;
use super::context::RequestContext;
use super::error::Fault;
use crate::roles::{self, RoleError};
use crate::session::instance_of;

pub(super) enum NotAdmitted<'a> {
    Role(RoleError),
    /// The checkpoint will refuse the operation whatever the policy says.
    HardDeny(&'a Floor),
    Fault(Fault),
}

impl<E: Into<Fault>> From<E> for NotAdmitted<'_> {
    fn from(error: E) -> Self {
        Self::Fault(error.into())
    }
}

impl RequestContext<'_> {
    /// Returns the checked request and, for a tool call, the request for the tool's own action. It
    /// changes nothing, so the steps that add to an ask can call it before the ask is decided.
    pub(super) fn admit<'a>(
        &self,
        ask: &'a Ask,
        subject: &Subject,
    ) -> Result<(Request, Option<ToolCall>), NotAdmitted<'a>> {
        let Decider { vocabulary, connections, .. } = self.decider;
        self.decider.health()?;
        roles::check(self.role, subject.action, ask).map_err(NotAdmitted::Role)?;
        if let Some(hard_deny) = &ask.floor {
            if hard_deny.gate.is_empty() {
                return Err(InvalidField("floor").into());
            }
            if hard_deny.before_policy {
                return Err(NotAdmitted::HardDeny(hard_deny));
            }
        }
        // Without a registered gateway, nobody could be told to close the connection.
        if ask.connection.is_some() && !self.session.present.contains(instance_of(&ask.id)) {
            return Err(Fault::UnknownInstance.into());
        }
        if !self.session.can_open() {
            return Err(Fault::TooManyOpenRequests.into());
        }
        if ask.connection.is_some_and(|number| !connections.has_room_for(number)) {
            return Err(Fault::TooManyConnections.into());
        }
        let mut request = Request::check(ask, subject.action, vocabulary)?;
        self.policy.label_git_objects(&mut request);
        let call = match (called_tool(ask, vocabulary)?, &self.tools) {
            (Some((call, tool)), Some(tools)) => tools.prepare_call(ask, call, tool, self.policy),
            _ => None,
        };
        Ok((request, call))
    }
}
