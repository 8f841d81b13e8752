//! Every answer that the gateway gives in a server's place.

use std::error::Error;
use std::fmt::Display;

use bulkhead_canonical::percent;
use bulkhead_checkpoint::proto::{Floor, mcp_passage};
use bulkhead_checkpoint::text::printable;
use http::header::{CONTENT_TYPE, HeaderValue, LOCATION};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full};

use crate::ReplyBody;
use crate::target::Server;

/// Tells the gateway's 403 from a server's. The name is the one that Strands Box uses.
pub const MARKER: &str = "x-strands-box-egress";

/// Why a request is answered by the gateway itself. Each text is a message for the agent.
#[derive(Debug)]
pub enum Refusal {
    /// `net:connect` was denied.
    Connect(String),
    /// `http:request` was denied.
    Request(String),
    /// One of the gateway's own checks failed.
    Enforced(HardDeny, String),
    /// The MCP checkpoint refused the request, in JSON-RPC's form.
    Mcp(mcp_passage::Refusal),
    /// The git checkpoint refused the request, or the user's log-in cannot be had. `report` says so in git's own form.
    Git { sentence: String, report: Vec<u8> },
    /// The request cannot be put into canonical form.
    Malformed(String),
    /// The request's head is over a limit.
    Oversized(String),
    /// A read of a path with a dot segment. This is the URL without it.
    SeeOther(String),
    /// No reply came, or it could not be recorded.
    Unreachable(String),
    /// The gateway is at one of its limits.
    Busy { limit: usize, of: &'static str },
    /// The client has not shown that it is in the box.
    MissingProxyPassword,
    /// A model's WebSocket, which would spend tokens with no decision between its calls.
    Unmetered,
    /// The server refused a log-in's token, and there is a new one for the client's next try.
    Renewed,
    /// The server closed a kept-alive connection as a request went out. Over HTTP/1.1 the client's is
    /// closed in the same way, with no answer: only the client knows whether it is safe to try again.
    Stale(String),
}

/// A check of the gateway's own, which no permit lifts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HardDeny {
    /// The request or its TLS handshake names another host than the connection does.
    Authority,
    /// The client speaks something other than HTTP, to a server that is not a listed tunnel.
    Tunnel,
    /// The caller is not among the credential's holders.
    Holder,
    /// The request lacks the credential's placeholder.
    Placeholder,
    /// The credential would be sent without TLS.
    Plaintext,
    /// The credential cannot be used, for this reason.
    Unusable(&'static str),
    /// The reply is compressed, and the gateway must read it to scrub, count or broker it.
    Compressed,
}

impl HardDeny {
    /// The form in which the decider takes it, for the decision log and the agent's message.
    pub fn to_floor(self) -> Floor {
        let bound = |rest: &str| ("credential", format!("is bound to a credential{rest}"));
        let (name, reason) = match self {
            Self::Authority => ("authority", "was asked for under another host's name".into()),
            Self::Tunnel => {
                ("tunnel", "was not spoken to in HTTP, and is not in `[network] tunnels`".into())
            }
            Self::Holder => bound(" whose `secret.holders` does not name this caller"),
            Self::Placeholder => bound(", and the request lacks its placeholder"),
            Self::Plaintext => bound(", which needs https"),
            Self::Unusable(reason) => bound(&format!(" that cannot be used: {reason}")),
            Self::Compressed => (
                "response",
                "sent a compressed reply, which the gateway must be able to read".into(),
            ),
        };
        Floor { gate: name.into(), reason, before_policy: true }
    }

    /// The reply's body, in the words that Strands Box uses.
    fn body(self) -> &'static str {
        match self {
            Self::Authority => "request authority rejected",
            Self::Tunnel | Self::Holder | Self::Placeholder | Self::Unusable(_) => {
                "blocked by egress control"
            }
            Self::Plaintext => "credential not permitted on a plaintext request",
            Self::Compressed => "response blocked by egress control",
        }
    }
}

impl Refusal {
    pub fn malformed(cause: impl Display) -> Self {
        Self::Malformed(cannot_forward(cause))
    }

    pub fn oversized(cause: impl Display) -> Self {
        Self::Oversized(cannot_forward(cause))
    }

    pub fn unreachable(server: &Server, error: &(dyn Error + 'static)) -> Self {
        Self::Unreachable(no_reply(server, error))
    }

    pub fn stale(server: &Server, error: &(dyn Error + 'static)) -> Self {
        Self::Stale(no_reply(server, error))
    }

    pub fn unrecorded(error: impl Display) -> Self {
        Self::Unreachable(format!("the reply is withheld, as it could not be recorded: {error}"))
    }

    /// What to print on the command's standard error.
    pub fn notice(&self) -> Option<String> {
        match self {
            Self::Request(sentence) | Self::Enforced(_, sentence) => Some(sentence.clone()),
            Self::Mcp(refusal) => Some(refusal.sentence.clone()),
            // Git prints a report itself.
            Self::Git { report, .. } if !report.is_empty() => None,
            // The client recovers from these by itself.
            Self::SeeOther(_) | Self::Unmetered | Self::MissingProxyPassword | Self::Renewed => {
                None
            }
            _ => Some(self.status_and_body().1),
        }
    }

    pub fn into_response(self, is_grpc: bool) -> Response<ReplyBody> {
        if let Self::Git { report, .. } = &self
            && !report.is_empty()
        {
            let mut response =
                Response::new(Full::from(report.clone()).map_err(Into::into).boxed_unsync());
            let media_type = HeaderValue::from_static("application/x-git-receive-pack-result");
            response.headers_mut().insert(CONTENT_TYPE, media_type);
            return response;
        }
        let (status, body) = self.status_and_body();
        let mut response =
            if is_grpc { grpc_failure(status, &body) } else { plain_text(status, body) };
        if matches!(self, Self::Mcp(_)) && !is_grpc {
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        if let Self::SeeOther(url) = &self
            && let Ok(url) = url.try_into()
        {
            response.headers_mut().insert(LOCATION, url);
        }
        if let Self::MissingProxyPassword = self {
            response.headers_mut().insert(
                http::header::PROXY_AUTHENTICATE,
                HeaderValue::from_static("Basic realm=\"bulkhead\""),
            );
        }
        if status == StatusCode::FORBIDDEN {
            response.headers_mut().insert(MARKER, HeaderValue::from_static("refused"));
        }
        response
    }

    fn status_and_body(&self) -> (StatusCode, String) {
        match self {
            Self::Connect(denial) | Self::Git { sentence: denial, .. } => {
                (StatusCode::FORBIDDEN, denial.clone())
            }
            Self::Request(denial) => {
                (StatusCode::FORBIDDEN, format!("http:request gate: {denial}"))
            }
            Self::Renewed => {
                (StatusCode::SERVICE_UNAVAILABLE, "the log-in has been renewed; try again".into())
            }
            Self::Enforced(hard_deny, _) => (StatusCode::FORBIDDEN, hard_deny.body().into()),
            Self::Mcp(refusal) => {
                let status =
                    u16::try_from(refusal.status).ok().and_then(|status| status.try_into().ok());
                (
                    status.filter(StatusCode::is_client_error).unwrap_or(StatusCode::FORBIDDEN),
                    String::from_utf8_lossy(&refusal.body).into(),
                )
            }
            Self::Malformed(cause) => (StatusCode::BAD_REQUEST, cause.clone()),
            Self::Oversized(cause) => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, cause.clone()),
            Self::SeeOther(_) => (
                StatusCode::SEE_OTHER,
                "the gateway sends no path with a `.` or `..` segment; ask for it without".into(),
            ),
            Self::Unreachable(cause) | Self::Stale(cause) => {
                (StatusCode::BAD_GATEWAY, cause.clone())
            }
            Self::Busy { limit, of } => (
                StatusCode::SERVICE_UNAVAILABLE,
                format!("the gateway is at its limit of {limit} {of}; close some"),
            ),
            Self::MissingProxyPassword => (
                StatusCode::PROXY_AUTHENTICATION_REQUIRED,
                "this proxy is a box's, and needs the password in its URL".into(),
            ),
            Self::Unmetered => (
                StatusCode::UPGRADE_REQUIRED,
                "a rule reads this model's name or tokens, which needs plain HTTP requests".into(),
            ),
        }
    }
}

fn cannot_forward(cause: impl Display) -> String {
    printable(&format!("the gateway cannot forward this request: {cause}"))
}

fn no_reply(server: &Server, error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let causes: Vec<_> = causes.map(ToString::to_string).collect();
    printable(&format!("no reply from {server}: {}", causes.join(": ")))
}

fn plain_text(status: StatusCode, body: String) -> Response<ReplyBody> {
    let mut response = Response::new(Full::from(body).map_err(Into::into).boxed_unsync());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

/// A gRPC client shows no body, but does show a status of its own kind.
fn grpc_failure(status: StatusCode, text: &str) -> Response<ReplyBody> {
    const INVALID_ARGUMENT: u16 = 3;
    const PERMISSION_DENIED: u16 = 7;
    const UNAVAILABLE: u16 = 14;
    let code = match status {
        StatusCode::BAD_REQUEST => INVALID_ARGUMENT,
        StatusCode::FORBIDDEN => PERMISSION_DENIED,
        _ => UNAVAILABLE,
    };
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    if let Ok(message) = percent::encode(text, "").try_into() {
        headers.insert("grpc-message", message);
    }
    response
}
