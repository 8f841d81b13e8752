//! Shows each request of git to the git checkpoint, and adds the user's log-in to one for a remote of the user's.
//!
//! For such a remote either permit is enough: the one on git, or those on the network. Only the one on git brings the
//! log-in. A forbid on any of the three actions holds.

use std::fmt::Display;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bulkhead_checkpoint::proto::git_exchange::{Fetch, Push, Request};
use bulkhead_checkpoint::proto::git_passage::Passage;
use bulkhead_checkpoint::proto::{GitExchange, GitPassage, ReadGitLogin};
use bulkhead_checkpoint::text::printable;
use bulkhead_checkpoint::{DEADLINE, GH_HOSTS};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, HOST, LOCATION, SET_COOKIE};
use http::request::Parts;
use http::{HeaderMap, Method, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Exchange;
use super::inspect::codings;
use crate::git::lfs::{BatchRequest, Ticket, Tickets};
use crate::git::{GitRequest, Link, Login, Service, presents_stand_in};
use crate::refusal::{HardDeny, Refusal};
use crate::upload::Upload;
use crate::{BoxError, ReplyBody, framed, headers, limits, upstream};

/// All that git and Git LFS need. Another header could make a server take the request for another one.
const KEPT_HEADERS: [&str; 9] = [
    "accept",
    "accept-language",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "host",
    "range",
    "user-agent",
];

/// A request that goes out on the user's behalf.
pub(super) struct OnBehalf {
    login: Login,
    reply: Reply,
}

/// What is known of the reply.
enum Reply {
    Other,
    /// Each has the start of its tickets' URLs.
    LfsBatch {
        base_url: String,
        is_upload: bool,
    },
    LfsObject {
        base_url: String,
        ticket: Ticket,
    },
}

/// A permitted push, as the git checkpoint gives it back.
struct DecidedPush {
    checkpoint: UnixStream,
    bytes_left: u64,
}

fn refused(cause: impl Display) -> Refusal {
    Refusal::Git { sentence: printable(&cause.to_string()), report: Vec::new() }
}

impl Exchange<'_> {
    pub(super) fn git_request(&self, head: &Parts) -> Result<Option<GitRequest>, Refusal> {
        if self.gateway.git.checkpoint_socket.is_empty() {
            return Ok(None);
        }
        GitRequest::of(head).map_err(Refusal::malformed)
    }

    pub(super) fn is_the_users(&self, request: &GitRequest) -> bool {
        self.origin.tls && self.gateway.granted().git_remotes.contains(&self.remote_key(request))
    }

    /// Decides a request for any other remote. The gateway's own permits have admitted it, so only a forbid stops it.
    pub(super) async fn check_git(
        &mut self,
        request: &GitRequest,
        head: &mut Parts,
        upload: &mut Upload,
    ) -> Result<(), Refusal> {
        if matches!(request.service, Service::Refs | Service::Fetch | Service::Push) {
            self.ask_git_checkpoint(self.git_exchange(request, head), head, upload).await?;
        }
        Ok(())
    }

    /// Decides a request for a remote of the user's, which may then be for another server. Returns `None` if it goes on
    /// as any request would.
    pub(super) async fn take_over_git(
        &mut self,
        request: &GitRequest,
        head: &mut Parts,
        upload: &mut Upload,
    ) -> Result<Option<OnBehalf>, Refusal> {
        let base_url = Tickets::base_url(&self.origin, &request.repository);
        if let Service::LfsObject(id) = &request.service {
            let ticket = self.gateway.git.tickets.find(id, &head.method);
            let ticket = ticket
                .ok_or_else(|| refused("this link to an LFS object has expired; try again"))?;
            self.decider.needs_no_permit = true;
            self.redirect(head, &ticket.link, "")?;
            return Ok(Some(OnBehalf {
                login: ticket.login.clone(),
                reply: Reply::LfsObject { base_url, ticket },
            }));
        }
        let has_own_login = head.headers.contains_key(AUTHORIZATION) && !presents_stand_in(head);
        let mut exchange =
            GitExchange { has_login: presents_stand_in(head), ..self.git_exchange(request, head) };
        let mut lfs = None;
        let mut reply = Reply::Other;
        if request.service == Service::LfsBatch {
            let body = self.whole_body(upload, limits::LFS_BATCH_BYTES).await?;
            let batch =
                BatchRequest::parse(&body.unwrap_or_default()).map_err(Refusal::malformed)?;
            upload.replace(head, serde_json::to_vec(&batch).map_err(Refusal::malformed)?);
            let uploaded_for = batch.uploaded_for();
            reply = Reply::LfsBatch { base_url, is_upload: uploaded_for.is_some() };
            if let Some(name) = uploaded_for {
                // Git LFS would first try without a log-in, and the user would be asked twice.
                exchange.has_login = !has_own_login;
                exchange.request = Some(Request::LfsUpload(name));
            }
            lfs = Some((batch.operation, "/objects/batch"));
        } else if let Service::LfsLocks(rest) = &request.service {
            // Git LFS verifies the locks before a push, which a server allows only with the right to upload.
            lfs = Some((
                if head.method == Method::POST { "upload" } else { "download" }.into(),
                rest,
            ));
        }
        let has_login = exchange.has_login;
        let is_host_permitted = upstream::is_permitted(&self.decider, &self.origin.server).await?;
        exchange.needs_permit = has_login || !is_host_permitted;
        if !self.ask_git_checkpoint(exchange, head, upload).await? {
            return Ok(None);
        }
        self.decider.needs_no_permit = true;
        let mut login = Login::default();
        if has_login {
            let (lfs_operation, rest) = lfs.unzip();
            let question = ReadGitLogin { remote: self.remote_key(request), lfs_operation };
            let lfs_server;
            (login, lfs_server) = self.gateway.git.read_login(&question).await.map_err(refused)?;
            if let Some((server, rest)) = lfs_server.zip(rest) {
                self.redirect(head, &server, rest)?;
            }
        } else if let Some(own) = head.headers.get(AUTHORIZATION) {
            login.headers.insert(AUTHORIZATION, own.clone());
        }
        Ok(Some(OnBehalf { login, reply }))
    }

    /// The token of the user's `gh`, if the request has its stand-in and the user has granted it.
    pub(super) async fn gh_login(&self, head: &Parts) -> Result<Option<Login>, Refusal> {
        let server = &self.origin.server;
        let is_for_github =
            self.origin.tls && server.port == 443 && GH_HOSTS.contains(&server.host.as_str());
        if !(is_for_github && presents_stand_in(head) && self.gateway.granted().gh) {
            return Ok(None);
        }
        let read = self.gateway.git.read_login(&ReadGitLogin::default()).await;
        Ok(Some(read.map_err(refused)?.0))
    }

    fn remote_key(&self, request: &GitRequest) -> String {
        format!("{}/{}", self.origin.server, request.repository)
    }

    fn git_exchange(
        &self,
        GitRequest { repository, service }: &GitRequest,
        head: &Parts,
    ) -> GitExchange {
        let request = match service {
            Service::Push => Request::Push(Push { is_gzipped: codings(head).ends_with("gzip") }),
            _ => Request::Fetch(Fetch { continues: *service != Service::Refs }),
        };
        GitExchange {
            caller: self.peer.client.caller.to_string(),
            traceparent: self.decider.traceparent.clone(),
            host: self.origin.server.host.clone(),
            repository: repository.clone(),
            request: Some(request),
            ..GitExchange::default()
        }
    }

    /// Returns whether a permit has matched. A push's body is then the one that was decided.
    async fn ask_git_checkpoint(
        &mut self,
        exchange: GitExchange,
        head: &mut Parts,
        upload: &mut Upload,
    ) -> Result<bool, Refusal> {
        let lost = |error: io::Error| {
            Refusal::Unreachable(match error.kind() {
                io::ErrorKind::NotFound => {
                    "a rule on git:push needs the git checkpoint, which only a box has".into()
                }
                _ => format!("the git checkpoint did not answer: {error}"),
            })
        };
        let mut checkpoint =
            UnixStream::connect(&self.gateway.git.checkpoint_socket).await.map_err(lost)?;
        framed::send(&mut checkpoint, &exchange).await.map_err(lost)?;
        let is_a_push = matches!(exchange.request, Some(Request::Push(_)));
        if is_a_push {
            while let Some(chunk) = upload.take_chunk().await.map_err(Refusal::malformed)? {
                // A checkpoint that has stopped reading has its answer ready.
                if checkpoint.write_all(&chunk).await.is_err() {
                    break;
                }
            }
            drop(checkpoint.shutdown().await);
        }
        let time_limit = if is_a_push { limits::PUSH_CHECK_TIMEOUT } else { 2 * DEADLINE };
        let forward = loop {
            let received =
                timeout(time_limit, framed::receive::<GitPassage>(&mut checkpoint)).await;
            let received = received.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(lost)?;
            match received.passage.ok_or_else(|| lost(io::ErrorKind::InvalidData.into()))? {
                Passage::Forward(forward) => break forward,
                Passage::Refusal(it) => {
                    return Err(Refusal::Git { sentence: it.sentence, report: it.report });
                }
                Passage::Waiting(notice) if notice.is_empty() => {}
                Passage::Waiting(notice) => self.peer.tell(notice).await,
            }
        };
        if is_a_push {
            head.headers.remove(CONTENT_ENCODING);
            upload.replace_stream(
                head,
                DecidedPush { checkpoint, bytes_left: forward.body_bytes }.boxed(),
            );
        }
        Ok(forward.is_permitted)
    }

    /// Points the request at `link` and `rest`. The policy is then asked about that place.
    fn redirect(&mut self, head: &mut Parts, link: &Link, rest: &str) -> Result<(), Refusal> {
        let base = if rest.is_empty() {
            &link.path_and_query
        } else {
            link.path_and_query.trim_end_matches('/')
        };
        head.uri = format!("{base}{rest}").try_into().map_err(Refusal::malformed)?;
        head.headers.insert(HOST, link.origin.authority().try_into().map_err(Refusal::malformed)?);
        self.origin = link.origin.clone();
        self.input.host = self.origin.server.host.clone();
        self.input.port = self.origin.server.port.into();
        self.input.path =
            bulkhead_canonical::canonical_path(head.uri.path()).map_err(Refusal::malformed)?;
        Ok(())
    }

    /// Takes every credential out of the reply's head and, unless that holds the repository's own data, out of its body.
    pub(super) async fn clean_git_reply(
        &self,
        OnBehalf { login, reply }: OnBehalf,
        response: Response<ReplyBody>,
    ) -> Result<Response<ReplyBody>, Refusal> {
        let unusable = |error: BoxError| Refusal::unreachable(&self.origin.server, &*error);
        let tickets = &self.gateway.git.tickets;
        let scrubber = login.scrubber();
        let (mut head, mut body) = response.into_parts();
        head.extensions.clear();
        head.headers.remove(SET_COOKIE);
        if let Reply::LfsObject { base_url, ticket } = &reply
            && let Some(location) =
                head.headers.remove(LOCATION).filter(|_| head.status.is_redirection())
        {
            let url = self.follow(ticket, location.as_bytes(), base_url).map_err(unusable)?;
            head.headers = HeaderMap::from_iter([(LOCATION, url)]);
            return Ok(Response::from_parts(head, ReplyBody::default()));
        }
        head.headers = scrubber.headers(&head.headers);
        let is_data = matches!(&reply, Reply::LfsObject { .. })
            || headers::media_type(&head.headers).starts_with("application/x-git-");
        if head.status.is_success() && is_data && !matches!(reply, Reply::LfsBatch { .. }) {
            return Ok(Response::from_parts(head, body));
        }
        if !headers::is_absent_or_only(&head.headers, &CONTENT_ENCODING, "identity") {
            return Err(self.enforce(HardDeny::Compressed).await);
        }
        if let Reply::LfsBatch { base_url, is_upload } = &reply
            && head.status.is_success()
        {
            let whole = Limited::new(body, limits::LFS_BATCH_BYTES)
                .boxed_unsync()
                .collect()
                .await
                .map_err(unusable)?;
            let rewritten =
                tickets.rewrite(&whole.to_bytes(), *is_upload, base_url, (&self.origin, &login));
            body = Full::from(rewritten.map_err(unusable)?).map_err(Into::into).boxed_unsync();
        }
        head.headers.remove(CONTENT_LENGTH);
        Ok(Response::from_parts(head, scrubber.body(body, None).boxed_unsync()))
    }

    /// A redirection leads to a signed URL, so it too becomes a ticket. The log-in stays with its own server.
    fn follow(
        &self,
        ticket: &Ticket,
        location: &[u8],
        base_url: &str,
    ) -> Result<http::HeaderValue, BoxError> {
        let location = str::from_utf8(location)?;
        let link = if location.starts_with('/') {
            Link { origin: self.origin.clone(), path_and_query: location.into() }
        } else {
            Link::parse(location)?
        };
        let login =
            if link.origin == self.origin { ticket.login.clone() } else { Login::default() };
        Ok(self
            .gateway
            .git
            .tickets
            .issue(base_url, Ticket { method: ticket.method.clone(), link, login })?
            .try_into()?)
    }
}

impl OnBehalf {
    pub(super) fn add_to(&self, head: &mut Parts) {
        let kept = head.headers.iter().filter(|(name, _)| KEPT_HEADERS.contains(&name.as_str()));
        head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        head.headers.extend(self.login.headers.clone());
    }
}

impl Body for DecidedPush {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let mut chunk = vec![0; self.bytes_left.min(limits::RELAY_BYTES as u64) as usize];
        let mut buffer = ReadBuf::new(&mut chunk);
        ready!(Pin::new(&mut self.checkpoint).poll_read(context, &mut buffer))?;
        let length = buffer.filled().len();
        if length == 0 {
            return Poll::Ready(Some(Err("the git checkpoint has stopped".into())));
        }
        self.bytes_left -= length as u64;
        chunk.truncate(length);
        Poll::Ready(Some(Ok(Frame::data(chunk.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes_left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes_left)
    }
}
