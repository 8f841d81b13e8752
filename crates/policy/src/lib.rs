//! Evaluates requests against a policy and a box's history. The decider and the policy tools share
//! this code, so they always agree. It opens no socket.
//!
//! Trusts the caller's configuration and the history's files. Checks every field of a request, and
//! bounds the size and depth of a policy before it parses one.
//!
//! Each module uses only those before it in this reading order:
//! [`quoting`], [`action`], [`home`], [`vocabulary`], [`subject`], [`request`], [`words`],
//! [`decision`], [`event`], [`policy`], [`history`], [`tool_call`], [`evaluation`], [`journal`],
//! [`record`].

pub mod action;
pub mod decision;
pub mod evaluation;
pub mod event;
pub mod history;
pub mod home;
pub mod journal;
mod labels;
pub mod policy;
pub mod quoting;
pub mod record;
pub mod request;
pub mod subject;
pub mod tool_call;
pub mod vocabulary;
pub mod words;

use bulkhead_proto::lock;
