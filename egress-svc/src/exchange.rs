//! One request and its reply: normalise, decide, send, record, scrub.

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ending, Floor, HttpInput};
use bulkhead_destination::canonical_path;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::ext::ReasonPhrase;
use tokio::time::timeout;

use crate::credential::Route;
use crate::decider::{Decider, Permitted, ask};
use crate::gateway::Gateway;
use crate::refusal::{Gate, MARKER, Refusal};
use crate::target::Origin;
use crate::upload::Upload;
use crate::upstream::{Connection, Upstream};
use crate::{BoxError, ReplyBody, dial, fields, headers};

struct Exchange<'a> {
    gateway: &'a Gateway,
    decider: &'a Decider,
    origin: Origin,
    /// What the policy is asked about. It is taken from the request before any secret is added.
    input: HttpInput,
}

/// Serves a request. `kept` is the client's connection to a server, before and after.
pub async fn forward(
    gateway: &Gateway,
    decider: &Decider,
    tunnel: Option<&Origin>,
    kept: &mut Option<Upstream>,
    request: Request<Incoming>,
) -> Result<Response<ReplyBody>, Refusal> {
    let (mut head, body) = request.into_parts();
    let mut upload = Upload::new(body, headers::lists(&head.headers, &EXPECT, "100-continue"));
    let origin = tunnel.cloned().map_or_else(|| Origin::of_url(&head.uri), Ok)?;
    let misdirected = tunnel.is_some() && !origin.server.is_named_by(&head);
    let wants_websocket = headers::lists(&head.headers, &UPGRADE, "websocket");
    normalise(&mut head, &origin, upload.declared()).map_err(Refusal::malformed)?;
    let input = HttpInput {
        host: origin.server.host.clone(),
        port: origin.server.port.into(),
        method: head.method.to_string(),
        path: head.uri.path().into(),
        body_bytes: upload.declared().unwrap_or_default(),
        intercepted: tunnel.is_some(),
        fields: Vec::new(),
    };
    let mut exchange = Exchange { gateway, decider, origin, input };

    let upstream = exchange.connect(kept.take()).await?;
    if misdirected {
        return Err(exchange.enforce(Gate::Authority).await);
    }
    if wants_websocket {
        return Err(Refusal::WebSocket);
    }
    let credentials = &gateway.credentials;
    let route = match credentials.route_for(&exchange.origin, &head) {
        Ok(route) => route,
        Err(gate) => return Err(exchange.enforce(gate).await),
    };
    exchange.read_fields(&head, &mut upload).await?;
    let permitted = exchange.decide(&mut upload).await?;
    if let Some(route) = route {
        route.inject(&mut head).map_err(Refusal::malformed)?;
    }
    let request = Request::from_parts(head, upload);
    let (response, connection) = exchange.send(permitted, upstream, request).await?;
    let response = exchange.relay(response, route).await?;
    *kept = Some(Upstream::Speaking(connection));
    Ok(response)
}

/// Rewrites a request's head into the form that is both decided and sent.
fn normalise(head: &mut Parts, origin: &Origin, length: Option<u64>) -> Result<(), BoxError> {
    // Some servers take `post` for POST, which a rule on the method would miss.
    head.method = head.method.as_str().to_ascii_uppercase().parse()?;
    if head.method == Method::CONNECT {
        return Err("CONNECT is only for the proxy itself".into());
    }
    if !headers::lists_at_most(&head.headers, &TRANSFER_ENCODING, "chunked") {
        return Err("its transfer coding is not plain `chunked`; use Content-Encoding".into());
    }
    let path = canonical_path(head.uri.path())?;
    head.uri = match head.uri.query() {
        Some(query) => format!("{path}?{query}").try_into()?,
        None => path.try_into()?,
    };
    head.version = Version::HTTP_11;

    let stated_length = head.headers.contains_key(CONTENT_LENGTH);
    headers::strip_hop_by_hop(&mut head.headers);
    // hyper tells the client to go on when the body is first read.
    head.headers.remove(EXPECT);
    // These come last, so that nothing the client names in `Connection` can remove them.
    head.headers.insert(HOST, origin.authority().try_into()?);
    match length {
        None => head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
        Some(length) if stated_length => head.headers.insert(CONTENT_LENGTH, length.into()),
        Some(_) => None,
    };
    Ok(())
}

impl Exchange<'_> {
    /// Every request has both `net:connect` decisions of its own. A tunnel's first has the CONNECT's.
    async fn connect(&self, mut kept: Option<Upstream>) -> Result<Upstream, Refusal> {
        let (dialer, server) = (&self.gateway.dialer, &self.origin.server);
        if let Some(mut upstream) = kept.take()
            && upstream.serves(&self.origin).await
        {
            if let Upstream::Speaking(connection) = &upstream {
                dial::recheck(self.decider, server, connection.ip).await?;
            }
            return Ok(upstream);
        }
        Ok(Upstream::Silent(dialer.dial(self.decider, server).await?))
    }

    async fn enforce(&self, gate: Gate) -> Refusal {
        let input = Input::Http(self.input.clone());
        Refusal::Enforced(gate, self.decider.enforce(input, gate.floor()).await)
    }

    async fn read_fields(&mut self, head: &Parts, upload: &mut Upload) -> Result<(), Refusal> {
        let Gateway { fields, held_bytes, limits, .. } = self.gateway;
        for field in
            fields.iter().filter(|field| field.applies_to(&self.origin.server, head.uri.path()))
        {
            let body =
                upload.read_whole(held_bytes, limits.body_pause, fields::MAX_BODY_BYTES).await;
            match field.read(head, body.map_err(Refusal::malformed)?) {
                Ok(found) => self.input.fields.extend(found),
                Err(reason) => {
                    let floor = Floor { gate: "fields".into(), reason, before_policy: true };
                    return Err(Refusal::Request(
                        self.decider.enforce(Input::Http(self.input.clone()), floor).await,
                    ));
                }
            }
        }
        Ok(())
    }

    async fn decide(&mut self, upload: &mut Upload) -> Result<Permitted, Refusal> {
        let Gateway { held_bytes, limits, .. } = self.gateway;
        let measured = upload.measure(held_bytes, limits.body_pause).await;
        self.input.body_bytes = measured.map_err(Refusal::malformed)?;
        self.decider
            .decide(vec![ask(Input::Http(self.input.clone()))])
            .await
            .map_err(Refusal::Request)
    }

    /// Returns the reply's head once the outcome is durable.
    async fn send(
        &self,
        mut permitted: Permitted,
        upstream: Upstream,
        request: Request<Upload>,
    ) -> Result<(Response<Incoming>, Connection), Refusal> {
        let (limits, server) = (&self.gateway.limits, &self.origin.server);
        let reused = matches!(upstream, Upstream::Speaking(_));
        let opening = timeout(limits.handshake, upstream.open(&self.origin, &self.gateway.trust));
        let mut connection = match opening.await.unwrap_or_else(|_| Err("TLS timed out".into())) {
            Ok(connection) => connection,
            Err(error) => {
                permitted.finish(Ending::Failed, None).await.map_err(Refusal::unrecorded)?;
                return Err(Refusal::unreachable(server, &*error));
            }
        };

        let meter = request.body().meter();
        permitted.begin(Some(meter.clone()));
        match connection.sender.try_send_request(request).await {
            Ok(response) => {
                // A server may answer while the body is still going out, and recording the outcome
                // ends the body. Otherwise the rest would never count against a budget.
                if permitted.is_awaited() {
                    meter.wait_for_end(limits.body_pause).await;
                }
                let status = Some(response.status().as_u16());
                permitted.finish(Ending::Completed, status).await.map_err(Refusal::unrecorded)?;
                Ok((response, connection))
            }
            Err(mut failure) => {
                let unsent = failure.take_message().is_some();
                let ending = if unsent { Ending::Failed } else { Ending::Indeterminate };
                permitted.finish(ending, None).await.map_err(Refusal::unrecorded)?;
                let error = failure.into_error();
                let stale = reused && !error.is_parse() && !error.is_user();
                Err(if stale { Refusal::Stale } else { Refusal::unreachable(server, &error) })
            }
        }
    }

    /// Turns the server's reply into the client's.
    async fn relay(
        &self,
        response: Response<Incoming>,
        route: Option<&Route>,
    ) -> Result<Response<ReplyBody>, Refusal> {
        let (mut head, body) = response.into_parts();
        let only = |name, token| headers::lists_at_most(&head.headers, &name, token);
        let transfer_coded = !only(TRANSFER_ENCODING, "chunked");
        let compressed = transfer_coded || !only(CONTENT_ENCODING, "identity");
        if route.is_some() && compressed && !body.is_end_stream() {
            return Err(self.enforce(Gate::Compressed).await);
        }
        if transfer_coded || head.status.is_informational() {
            let error = BoxError::from("it used a protocol or coding that was not asked for");
            return Err(Refusal::unreachable(&self.origin.server, &*error));
        }
        head.version = Version::HTTP_11;
        headers::strip_hop_by_hop(&mut head.headers);
        head.headers.remove(MARKER);

        let is_empty = body.is_end_stream();
        let mut body: ReplyBody = body.map_err(Into::into).boxed_unsync();
        for scrubber in route.into_iter().flat_map(|route| &route.scrubbers) {
            head.extensions.remove::<ReasonPhrase>();
            head.headers = scrubber.headers(&head.headers);
            if !is_empty {
                head.headers.remove(CONTENT_LENGTH);
                body = scrubber.body(body).boxed_unsync();
            }
        }
        Ok(Response::from_parts(head, body))
    }
}
