//! Takes one request and its reply through these steps: normalise, decide, send, record, scrub.

mod counting;
mod git;
mod inspect;
mod mcp;
mod normalise;
mod reply;
mod tokens;
pub mod websocket;

use std::sync::Arc;

use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::{Ask, Ending, Floor, HttpInput};
use http::header::{ACCEPT_ENCODING, EXPECT};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;

use crate::credential::{Credential, Withheld, sigv4};
use crate::decider::{Decider, NotPermitted, Permitted, TokenLog, ask};
use crate::gateway::Gateway;
use crate::http1::Replies;
use crate::meter::Meter;
use crate::peer::Peer;
use crate::refusal::{HardDeny, Refusal};
use crate::scrub::Scrubber;
use crate::target::{Origin, Scope};
use crate::upload::Upload;
use crate::upstream::{ConnectOptions, Route, Upstreams};
use crate::{ReplyBody, fields, headers, limits, usage};

/// One request, from its normalised head to its reply.
struct Exchange<'a> {
    peer: &'a Arc<Peer>,
    gateway: &'a Gateway,
    decider: Decider,
    origin: Origin,
    /// What the policy is asked about. It is taken from the request before any secret is added.
    input: HttpInput,
    /// The client's side of a WebSocket.
    upgrade: Option<OnUpgrade>,
    /// One for each secret that the request carries.
    scrubbers: Vec<Scrubber>,
    meter: Meter,
    /// The connection to the MCP checkpoint, if the request is for an MCP server.
    mcp_stream: Option<mcp::McpStream>,
    /// Set for a model call whose tokens are counted only for the log.
    token_log: Option<TokenLog>,
}

/// Runs every step for one request. No byte of it goes to the server before all have passed.
pub async fn forward(
    peer: &Arc<Peer>,
    decider: Decider,
    scope: &Scope,
    upstreams: &Upstreams,
    request: Request<Incoming>,
) -> Result<Response<ReplyBody>, Refusal> {
    let gateway = &*peer.gateway;
    let (mut head, body) = request.into_parts();
    let expects_continue = headers::lists(&head.headers, &EXPECT, "100-continue");
    let mut upload = Upload::new(
        body,
        expects_continue,
        Arc::clone(&decider.guard),
        Arc::clone(&gateway.held_bytes),
        gateway.limits.idle,
    );
    let origin = scope.origin_of(&head).map_err(Refusal::malformed)?;
    let misdirected = !matches!(scope, Scope::Proxy) && !origin.server.is_named_by(&head);
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let upgrade = if websocket::is_requested(&head, &upload) { upgrade } else { None };
    let options = ConnectOptions {
        tls: origin.tls,
        http2: head.version == Version::HTTP_2,
        upgrades: upgrade.is_some(),
        is_replayable: head.method.is_safe() && upload.is_end_stream(),
    };
    let had_dot_segment = normalise::has_dot_segment(&head);
    normalise::request(&mut head, &origin, upload.declared()).map_err(Refusal::malformed)?;
    let input = HttpInput {
        host: origin.server.host.clone(),
        port: origin.server.port.into(),
        method: head.method.to_string(),
        path: head.uri.path().into(),
        body_bytes: upload.declared().unwrap_or_default(),
        intercepted: matches!(scope, Scope::Fixed { intercepted: true, .. }),
        fields: Vec::new(),
        model: None,
    };
    let scrubbers = Vec::new();
    let meter = upload.meter();
    let mut exchange = Exchange {
        peer,
        gateway,
        decider,
        origin,
        input,
        upgrade,
        scrubbers,
        meter,
        mcp_stream: None,
        token_log: None,
    };

    let is_plain = !misdirected && !had_dot_segment;
    let mut git_request = if is_plain { exchange.git_request(&head)? } else { None };
    let mut on_behalf = None;
    if let Some(request) =
        git_request.take_if(|it| exchange.upgrade.is_none() && exchange.is_the_users(it))
    {
        on_behalf = exchange.take_over_git(&request, &mut head, &mut upload).await?;
    }
    let route = upstreams.admit(&exchange.decider, &exchange.origin).await?;
    if misdirected {
        return Err(exchange.enforce(HardDeny::Authority).await);
    }
    let mut credential =
        if on_behalf.is_none() { exchange.credential(&head, &mut upload).await? } else { None };
    if had_dot_segment {
        return Err(exchange.refuse_dot_segment(&head, credential.as_ref()).await);
    }
    exchange.read_fields(&head, &mut upload).await?;
    if let Some(Credential::Signed(signer)) = &credential {
        signer.encode_s3_path(&mut head).map_err(Refusal::malformed)?;
        exchange.input.path = head.uri.path().into();
    }
    let mcp_request = exchange.read_mcp_request(&head, &mut upload).await?;
    let permitted = exchange.decide(&head, &mut upload).await?;
    if let Some(mcp_request) = mcp_request {
        exchange
            .ask_mcp_checkpoint(mcp_request, &mut head, &mut upload, credential.as_mut())
            .await?;
    }
    if let Some(request) = git_request {
        exchange.check_git(&request, &mut head, &mut upload).await?;
    }
    if credential.is_none() {
        credential = exchange.gh_login(&head).await?.map(Credential::Gh);
    }
    let if_rejected = credential.as_ref().and_then(Credential::if_rejected);
    exchange.prepare_head(&mut head, &permitted, credential)?;
    on_behalf.iter().for_each(|it| it.add_to(&mut head));
    let (permitted, response) =
        exchange.send(permitted, upstreams, &route, options, head, upload).await?;
    let response = exchange.reply(permitted, response).await?;
    // With the 401, the agent would try to renew its stand-in, and then take itself for logged out.
    if let Some(question) = if_rejected.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
        match gateway.credentials.renew(question).await {
            Ok(true) => return Err(Refusal::Renewed),
            Ok(false) => {}
            Err(withheld) => return Err(exchange.withhold(withheld).await),
        }
    }
    match on_behalf {
        Some(on_behalf) => exchange.clean_git_reply(on_behalf, response).await,
        None => Ok(response),
    }
}

impl Exchange<'_> {
    async fn enforce(&self, hard_deny: HardDeny) -> Refusal {
        let input = Input::Http(self.input.clone());
        Refusal::Enforced(hard_deny, self.decider.enforce(input, hard_deny.to_floor()).await)
    }

    async fn withhold(&self, withheld: Withheld) -> Refusal {
        match withheld {
            Withheld::Denied(hard_deny) => self.enforce(hard_deny).await,
            Withheld::Unavailable(cause) => {
                let hard_deny = Floor {
                    gate: "credential".into(),
                    reason: format!("has no credential: {cause}"),
                    before_policy: true,
                };
                Refusal::Request(
                    self.decider.enforce(Input::Http(self.input.clone()), hard_deny).await,
                )
            }
        }
    }

    /// The gateway cannot tell whether the server would resolve the segment. If it sent the path as
    /// written, a web server could serve one that was not decided. If it sent the resolved path, an
    /// object store would read or overwrite another key.
    ///
    /// A read is redirected, which web clients follow and a store's clients do not. A presigned URL is
    /// fetched by a web client, and it would be signed afresh for the other key, so it is refused.
    async fn refuse_dot_segment(&self, head: &Parts, credential: Option<&Credential>) -> Refusal {
        let is_read = matches!(head.method, Method::GET | Method::HEAD);
        if is_read && !matches!(credential, Some(Credential::Signed(_))) {
            let scheme = if self.origin.tls { "https" } else { "http" };
            return Refusal::SeeOther(format!(
                "{scheme}://{}{}",
                self.origin.authority(),
                head.uri
            ));
        }
        let reason = "was asked for with a `.` or `..` segment, which a server may take for part of a \
                      name; use a path or key without one";
        let hard_deny = Floor { gate: "path".into(), reason: reason.into(), before_policy: false };
        Refusal::Request(self.decider.enforce(Input::Http(self.input.clone()), hard_deny).await)
    }

    /// Finds the credential that the request is bound to, and reads the body if it must be signed.
    async fn credential(
        &self,
        head: &Parts,
        upload: &mut Upload,
    ) -> Result<Option<Credential>, Refusal> {
        let found = self
            .gateway
            .credentials
            .for_request(&self.peer.client.caller, &self.origin, head)
            .await;
        let signed = match found {
            Ok(Some(Credential::Signed(mut signer))) => {
                let body = upload
                    .read_whole(self.gateway.limits.body_pause, sigv4::bytes_to_hold(head))
                    .await;
                signer
                    .take_body(head, body.map_err(Refusal::malformed)?)
                    .map(|()| Some(Credential::Signed(signer)))
                    .map_err(Withheld::Denied)
            }
            other => other,
        };
        match signed {
            Ok(credential) => Ok(credential),
            Err(withheld) => Err(self.withhold(withheld).await),
        }
    }

    /// Adds the numbers that `[fields.*]` name to the input, or refuses the request.
    async fn read_fields(&mut self, head: &Parts, upload: &mut Upload) -> Result<(), Refusal> {
        let Gateway { fields, limits, .. } = self.gateway;
        for field in
            fields.iter().filter(|field| field.applies_to(&self.origin.server, head.uri.path()))
        {
            let body = upload.read_whole(limits.body_pause, fields::MAX_BODY_BYTES).await;
            let body = body.map_err(Refusal::malformed)?;
            let body = if self.upgrade.is_some() { None } else { body };
            match field.read(head, body) {
                Ok(found) => self.input.fields.extend(found),
                Err(error) => {
                    let hard_deny = Floor {
                        gate: "fields".into(),
                        reason: error.to_string(),
                        before_policy: true,
                    };
                    let sentence =
                        self.decider.enforce(Input::Http(self.input.clone()), hard_deny).await;
                    return Err(Refusal::Request(sentence));
                }
            }
        }
        Ok(())
    }

    /// Measures the body and decides `http:request`.
    async fn decide(&mut self, head: &Parts, upload: &mut Upload) -> Result<Permitted, Refusal> {
        let (pause, limit) = if self.decider.reads_body_bytes() {
            (self.gateway.limits.body_pause, limits::HELD_BYTES)
        } else {
            (limits::QUICK_MEASURE_PAUSE, limits::QUICK_MEASURE_BYTES)
        };
        self.input.body_bytes = match self.upgrade {
            // All that the client goes on to send is its body.
            Some(_) => limits::UNMEASURED_BYTES,
            None => upload.measure(pause, limit).await.map_err(Refusal::malformed)?,
        };
        let is_post = head.method == Method::POST;
        let mut ask =
            Ask { inspects: true, estimates: is_post, ..ask(Input::Http(self.input.clone())) };
        let mut call = None;
        let mut permitted = loop {
            let decided = self.decider.decide_with_estimate(vec![ask.clone()], call.as_ref()).await;
            let denial = match decided {
                Ok(permitted) => break permitted,
                Err(NotPermitted::Denied(denial)) => denial,
                Err(error) => return Err(Refusal::Request(error.to_string())),
            };
            // The decider asks for each costly part of a request only if a rule needs it.
            if denial.wants_findings && ask.findings.is_none() {
                ask.findings = Some(self.findings(head, upload).await?);
            } else if denial.wants_content && ask.content.is_none() {
                ask.content = Some(self.content(head, upload).await?);
            } else if denial.wants_estimate && call.is_none() {
                call = Some(self.model_call(head, upload).await?);
            } else {
                return Err(Refusal::Request(denial.text));
            }
        };
        if call.is_none() && is_post && permitted.awaits_usage {
            call = Some(self.model_call(head, upload).await?);
        }
        permitted.call = if permitted.awaits_usage { call } else { None };
        Ok(permitted)
    }

    /// Adds the secret, and asks for a reply that the gateway can read if it has to.
    fn prepare_head(
        &mut self,
        head: &mut Parts,
        permitted: &Permitted,
        credential: Option<Credential>,
    ) -> Result<(), Refusal> {
        if (permitted.awaits_usage || permitted.reads_model)
            && self.upgrade.is_some()
            && usage::is_model_websocket(head.uri.path())
        {
            return Err(Refusal::Unmetered);
        }
        self.prepare_counting(head, permitted);
        if credential.is_some() || permitted.call.is_some() || self.mcp_stream.is_some() {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if self.upgrade.is_some() {
            websocket::add_upgrade_headers(&mut head.headers);
        }
        if let Some(credential) = credential {
            if headers::is_grpc(&head.headers) {
                head.headers.insert("grpc-accept-encoding", HeaderValue::from_static("identity"));
            }
            head.headers.remove(http::header::SEC_WEBSOCKET_EXTENSIONS);
            credential.add_to(head).map_err(Refusal::malformed)?;
            self.scrubbers.push(credential.scrubber());
        }
        Ok(())
    }

    /// A request is sent a second time only if it never left, or if that can change nothing.
    async fn send(
        &mut self,
        mut permitted: Permitted,
        upstreams: &Upstreams,
        route: &Route,
        options: ConnectOptions,
        mut head: Parts,
        mut upload: Upload,
    ) -> Result<(Permitted, Response<Incoming>), Refusal> {
        let replies = head.extensions.remove::<Replies>();
        let server = &self.origin.server;
        let mut ending = Ending::Failed;
        let mut may_retry = true;
        let refusal = loop {
            let mut connection = match upstreams.take(&self.decider, route, options).await {
                Ok(connection) => connection,
                Err(refusal) => break refusal,
            };
            let copy = options.is_replayable.then(|| upload.empty_copy());
            permitted.begin(Some(self.meter.clone()));
            let scrubbers = self.scrubbers.iter().cloned().chain(connection.scrubber()).collect();
            let inform = reply::informer(replies.clone(), scrubbers, permitted.is_awaited());
            let failure = match connection.send(head.clone(), upload, inform).await {
                Ok(response) => {
                    self.scrubbers.extend(connection.scrubber());
                    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                        upstreams.put_back(connection);
                    }
                    return Ok((permitted, response));
                }
                Err(failure) => failure,
            };
            if failure.unsent.is_none() {
                ending = Ending::Indeterminate;
            }
            if !(connection.is_reused && failure.is_hang_up) {
                break Refusal::unreachable(server, &*failure.error);
            }
            upstreams.forget(&connection);
            if may_retry && let Some(again) = failure.unsent.or(copy) {
                may_retry = false;
                upload = again;
            } else {
                break Refusal::stale(server, &*failure.error);
            }
        };
        permitted.finish(ending).await.map_err(Refusal::unrecorded)?;
        Err(refusal)
    }
}
