//! Every answer that the gateway gives in a server's place.

use std::error::Error;
use std::fmt::Display;

use bulkhead_bus::proto::Floor;
use bulkhead_bus::text::printable;
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full};

use crate::ReplyBody;
use crate::target::Server;

/// Tells the gateway's 403 from a server's. The name is Box's.
pub const MARKER: &str = "x-strands-box-egress";

/// Each text is a sentence for the agent.
#[derive(Debug)]
pub enum Refusal {
    /// `net:connect` was denied.
    Connect(String),
    /// `http:request` was denied.
    Request(String),
    Enforced(Gate, String),
    Malformed(String),
    Unreachable(String),
    WebSocket,
    /// The server closed a kept-alive connection as a request went out. The client's is closed in
    /// the same way, with no answer: only the client knows whether it is safe to try again.
    Stale,
}

/// A check of the gateway's own, which no permit lifts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Authority,
    Placeholder,
    Plaintext,
    Compressed,
}

impl Gate {
    /// For the decision log and the agent's sentence.
    pub fn floor(self) -> Floor {
        let (gate, reason) = match self {
            Self::Authority => ("authority", "was asked for under another host's name"),
            Self::Placeholder => {
                ("credential", "is bound to a credential, and the request lacks its placeholder")
            }
            Self::Plaintext => ("credential", "is bound to a credential, which needs https"),
            Self::Compressed => {
                ("response", "sent a compressed reply, which cannot be checked for the credential")
            }
        };
        Floor { gate: gate.into(), reason: reason.into(), before_policy: true }
    }

    /// Box's words.
    fn body(self) -> &'static str {
        match self {
            Self::Authority => "request authority rejected",
            Self::Placeholder => "blocked by egress control",
            Self::Plaintext => "credential not permitted on a plaintext request",
            Self::Compressed => "response blocked by egress control",
        }
    }
}

impl Refusal {
    pub fn malformed(cause: impl Display) -> Self {
        Self::Malformed(printable(&format!("the gateway cannot forward this request: {cause}")))
    }

    pub fn unreachable(server: &Server, error: &(dyn Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let causes: Vec<_> = causes.map(ToString::to_string).collect();
        Self::Unreachable(printable(&format!("no reply from {server}: {}", causes.join(": "))))
    }

    pub fn unrecorded(error: impl Display) -> Self {
        Self::Unreachable(format!("the reply is withheld, as it could not be recorded: {error}"))
    }

    /// What to print on the command's standard error, since most clients hide the body.
    pub fn sentence(&self) -> Option<&str> {
        match self {
            Self::Connect(sentence)
            | Self::Request(sentence)
            | Self::Enforced(_, sentence)
            | Self::Malformed(sentence)
            | Self::Unreachable(sentence) => Some(sentence),
            // The client recovers from these by itself.
            Self::WebSocket | Self::Stale => None,
        }
    }

    /// `None` closes the connection.
    pub fn into_response(self) -> Option<Response<ReplyBody>> {
        let (status, body) = match self {
            Self::Connect(denial) => (StatusCode::FORBIDDEN, denial),
            Self::Request(denial) => {
                (StatusCode::FORBIDDEN, format!("http:request gate: {denial}"))
            }
            Self::Enforced(gate, _) => (StatusCode::FORBIDDEN, gate.body().into()),
            Self::Malformed(cause) => (StatusCode::BAD_REQUEST, cause),
            Self::Unreachable(cause) => (StatusCode::BAD_GATEWAY, cause),
            Self::WebSocket => {
                (StatusCode::UPGRADE_REQUIRED, "the gateway does not carry WebSocket".into())
            }
            Self::Stale => return None,
        };
        let mut response = Response::new(Full::from(body).map_err(Into::into).boxed_unsync());
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        if status == StatusCode::FORBIDDEN {
            headers.insert(MARKER, HeaderValue::from_static("refused"));
        }
        Some(response)
    }
}
