//! The operator's own proxy. No type here implements `Debug` or `Display`.

use std::fmt::Display;

use bulkhead_checkpoint::proto::egress_setup;
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::Empty;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;

use super::Trust;
use crate::scrub::Scrubber;
use crate::target::{Origin, Server};
use crate::{BoxError, Stream};

pub struct Proxies(Option<Matcher>);

#[derive(Clone)]
pub struct Proxy {
    pub origin: Origin,
    authorization: Option<HeaderValue>,
}

impl Proxies {
    pub fn new(setup: &egress_setup::Proxy) -> Self {
        // The library takes `*` for every name, but not for every address.
        let is_off = setup.except.split(',').any(|entry| entry.trim() == "*");
        let matcher = Matcher::builder().http(&setup.http).https(&setup.https).no(&setup.except);
        Self((!is_off).then(|| matcher.build()))
    }

    pub fn for_server(&self, server: &Server, is_tls: bool) -> Option<Proxy> {
        let scheme = if is_tls { "https" } else { "http" };
        let found = self.0.as_ref()?.intercept(&format!("{scheme}://{server}/").parse().ok()?)?;
        Some(Proxy {
            origin: Origin::of_url(found.uri()).ok()?,
            authorization: found.basic_auth().cloned(),
        })
    }
}

impl Proxy {
    /// Starts TLS if the proxy needs it, and returns the stream on which the proxy takes requests.
    pub async fn start_session(
        &self,
        socket: impl Stream + 'static,
        trust: &Trust,
    ) -> Result<Box<dyn Stream>, BoxError> {
        if !self.origin.tls {
            return Ok(Box::new(socket));
        }
        let secured = trust.secure(&self.origin.server.host, socket, false).await;
        Ok(Box::new(secured.map_err(|error| self.attribute_error(error))?))
    }

    pub async fn tunnel(
        &self,
        stream: Box<dyn Stream>,
        target: &Server,
    ) -> Result<Box<dyn Stream>, BoxError> {
        let request = Request::connect(target.to_string()).header(HOST, target.to_string());
        let (mut head, body) = request.body(Empty::<Bytes>::new())?.into_parts();
        self.authorize(&mut head);
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(Request::from_parts(head, body)).await;
        let response = response.map_err(|error| self.attribute_error(error))?;
        if !response.status().is_success() {
            return Err(self.refusal(response.status()));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }

    pub fn authorize(&self, head: &mut Parts) {
        head.headers.extend(self.authorization.clone().map(|value| (PROXY_AUTHORIZATION, value)));
    }

    /// A scrubber for the proxy's password, since its error pages may quote the request.
    pub fn scrubber(&self) -> Option<Scrubber> {
        let encoded = self.authorization.as_ref()?.to_str().ok()?.strip_prefix("Basic ")?;
        Some(Scrubber::new([encoded.trim_end_matches('=')]).keeping_length())
    }

    /// Puts the proxy's name in an error. Without that, its failure would read as the
    /// destination's.
    pub fn attribute_error(&self, error: impl Display) -> BoxError {
        format!("the upstream proxy {}: {error}", self.origin.server).into()
    }

    pub fn refusal(&self, status: StatusCode) -> BoxError {
        let fix = match status {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED => {
                "; check the user and password in its URL"
            }
            _ => "",
        };
        format!("the upstream proxy {} answered {status}{fix}", self.origin.server).into()
    }
}
