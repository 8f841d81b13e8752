//! Recognises the requests of git's HTTP protocol and of Git LFS.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_canonical::repository_name;
use bulkhead_checkpoint::MASK;
use http::Method;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;

pub(super) const LFS: &str = "/info/lfs";
pub(super) const TICKETS: &str = "/bulkhead/";
const RECEIVE_PACK: &str = "git-receive-pack";

#[derive(Debug, PartialEq)]
pub struct GitRequest {
    pub repository: String,
    pub service: Service,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Service {
    /// The list of refs, with which both a fetch and a push begin.
    Refs,
    Fetch,
    Push,
    LfsBatch,
    /// It only reads the locks. This is the rest of its URL, after that of the LFS server.
    LfsLocks(String),
    /// The transfer of an object, under a ticket of the gateway's.
    LfsObject(String),
}

/// A server might take it for a push, which would then not have been decided.
#[derive(Debug, thiserror::Error)]
#[error("it is like a git push, and is not a plain POST to a repository's /git-receive-pack")]
pub struct DisguisedPush;

impl GitRequest {
    /// `head` has been normalised.
    pub fn of(head: &Parts) -> Result<Option<Self>, DisguisedPush> {
        let path = head.uri.path();
        let query = head.uri.query();
        let is_get = head.method == Method::GET;
        let is_post = head.method == Method::POST && query.is_none();
        let lists_refs =
            matches!(query, Some("service=git-upload-pack" | "service=git-receive-pack"));
        let found = |repository, service| {
            Ok(Some(Self { repository: repository_name(repository).into(), service }))
        };
        if let Some(repository) = path.strip_suffix("/git-receive-pack").filter(|_| is_post) {
            return found(repository, Service::Push);
        }
        if may_be_a_push(head) {
            return Err(DisguisedPush);
        }
        if let Some(repository) = path.strip_suffix("/info/refs").filter(|_| is_get && lists_refs) {
            return found(repository, Service::Refs);
        }
        if let Some(repository) = path.strip_suffix("/git-upload-pack").filter(|_| is_post) {
            return found(repository, Service::Fetch);
        }
        let Some((repository, rest)) = path.rsplit_once(LFS) else { return Ok(None) };
        let with_query = || query.map_or(rest.into(), |query| format!("{rest}?{query}"));
        match (rest, rest.strip_prefix(TICKETS)) {
            (_, Some(ticket)) => found(repository, Service::LfsObject(ticket.into())),
            ("/objects/batch", _) if is_post => found(repository, Service::LfsBatch),
            ("/locks/verify", _) if is_post => found(repository, Service::LfsLocks(with_query())),
            ("/locks", _) if is_get => found(repository, Service::LfsLocks(with_query())),
            _ => Ok(None),
        }
    }
}

/// Servers differ on case, on a final slash, on `;` and on the content type, so either sign is enough.
fn may_be_a_push(head: &Parts) -> bool {
    let has_its_name = |text: &[u8]| {
        text.windows(RECEIVE_PACK.len()).any(|it| it.eq_ignore_ascii_case(RECEIVE_PACK.as_bytes()))
    };
    let is_in_the_path = !head.method.is_safe() && has_its_name(head.uri.path().as_bytes());
    is_in_the_path
        || head.headers.get_all(CONTENT_TYPE).iter().any(|it| has_its_name(it.as_bytes()))
}

/// Whether `Authorization` has the stand-in for the user's log-in: as a token, as a user or as a password.
pub fn presents_stand_in(head: &Parts) -> bool {
    let value = head.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok());
    let Some((_, token)) = value.and_then(|it| it.split_once(' ')) else { return false };
    let pair = STANDARD.decode(token).unwrap_or_default();
    token == MASK || pair.splitn(2, |byte| *byte == b':').any(|part| part == MASK.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(
        method: &str,
        url: &str,
        content_type: &str,
    ) -> Result<Option<GitRequest>, DisguisedPush> {
        let request =
            http::Request::builder().method(method).uri(url).header(CONTENT_TYPE, content_type);
        GitRequest::of(&request.body(()).unwrap().into_parts().0)
    }

    #[test]
    fn a_push_is_either_plain_or_refused() {
        let push = GitRequest { repository: "me/tides".into(), service: Service::Push };
        assert_eq!(of("POST", "/me/tides.git/git-receive-pack", "text/plain").unwrap(), Some(push));
        for (method, url, content_type) in [
            ("POST", "/a.git/git-receive-pack/", "text/plain"),
            ("POST", "/a.git/git-receive-pack?a=b", "text/plain"),
            ("POST", "/a.git/Git-Receive-Pack", "text/plain"),
            ("POST", "/a.git/git-receive-pack;/git-upload-pack", "text/plain"),
            ("PUT", "/a.git/git-receive-pack", "text/plain"),
            ("GET", "/a.git/anything", "application/x-git-receive-pack-request"),
        ] {
            assert!(of(method, url, content_type).is_err(), "{method} {url}");
        }
    }

    #[test]
    fn nothing_else_of_a_repository_is_taken_for_git() {
        for (method, url) in [
            ("GET", "/docs/git-receive-pack"),
            ("GET", "/a.git/info/refs?service=git-upload-pack&a=b"),
            ("POST", "/a.git/info/refs?service=git-upload-pack"),
            ("POST", "/a.git/info/lfs/locks"),
            ("POST", "/a/settings/keys"),
        ] {
            assert_eq!(of(method, url, "text/plain").unwrap(), None, "{method} {url}");
        }
    }
}
