//! Checks each request's origin and token, serves the page's static files, and passes the rest to
//! the API.

use std::sync::Arc;

use bulkhead_fleet::MAX_LINE_BYTES;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use serde_json::json;
use subtle::ConstantTimeEq;

use crate::api::Api;
use crate::decisions::Query;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const JSON: &str = "application/json";
/// The static files need no token: they hold nothing of any box, and a browser sends none for
/// them.
const FILES: [(&str, &str, &str); 7] = [
    ("/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/common.js", SCRIPT, include_str!("../page/common.js")),
    ("/decisions.js", SCRIPT, include_str!("../page/decisions.js")),
    ("/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/overview.js", SCRIPT, include_str!("../page/overview.js")),
    ("/playground.js", SCRIPT, include_str!("../page/playground.js")),
    ("/views.js", SCRIPT, include_str!("../page/views.js")),
];
/// With trusted types and no policy for them, the browser refuses to turn any text into markup.
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

pub struct Router {
    pub token: String,
    pub api: Arc<Api>,
}

type Reply = (&'static str, Bytes);

impl Router {
    pub async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, body) = request.into_parts();
        let (status, (kind, body)) = match self.route(&head, body).await {
            Ok(reply) => (StatusCode::OK, reply),
            Err((status, error)) => (status, (JSON, json!({ "error": error }).to_string().into())),
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        let headers = HEADERS
            .map(|(name, value)| (HeaderName::from_static(name), value))
            .into_iter()
            .chain([(CONTENT_TYPE, kind)]);
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    async fn route(&self, head: &Parts, body: Incoming) -> Result<Reply, (StatusCode, String)> {
        if !is_same_origin(head) {
            return Err((
                StatusCode::FORBIDDEN,
                "the console answers only its own page, at 127.0.0.1 or localhost".into(),
            ));
        } else if let Some((_, kind, text)) =
            FILES.iter().find(|(path, ..)| *path == head.uri.path())
        {
            return Ok((kind, Bytes::from_static(text.as_bytes())));
        }
        let query: Query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        // No cookie is used, since a browser would send it to every other port of this host too.
        let is_page = head.uri.path() == "/";
        let bearer = head.headers.get(AUTHORIZATION);
        let token = if is_page {
            query.get("token").map(String::as_bytes)
        } else {
            bearer.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))
        };
        if !token.is_some_and(|token| token.ct_eq(self.token.as_bytes()).into()) {
            return Err((
                StatusCode::UNAUTHORIZED,
                "open the whole address that `bulkhead console` has printed, with its token".into(),
            ));
        } else if is_page {
            return Ok((
                "text/html; charset=utf-8",
                Bytes::from_static(include_bytes!("../page/index.html")),
            ));
        }
        let body = Limited::new(body, MAX_LINE_BYTES).collect().await;
        let body = body.map_err(|_| {
            (StatusCode::PAYLOAD_TOO_LARGE, "the request is cut short, or over 8 MiB".into())
        })?;
        match self.api.answer(head.method.as_str(), head.uri.path(), &query, &body.to_bytes()).await
        {
            Ok(Some(json)) => Ok((JSON, json.into())),
            Ok(None) => Err((StatusCode::NOT_FOUND, "there is no such route".into())),
            Err(error) => Err((StatusCode::UNPROCESSABLE_ENTITY, error.to_string())),
        }
    }
}

/// Whether the request comes from the console's own page. `Host` is checked against DNS
/// rebinding, and `Origin` against cross-site requests. Any port is accepted, since it may be
/// a forwarded one.
fn is_same_origin(head: &Parts) -> bool {
    let host = head.headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let is_local = host
        .parse::<Authority>()
        .is_ok_and(|it| matches!(it.host(), "127.0.0.1" | "localhost" | "[::1]"));
    is_local
        && !host.contains('@')
        && head.headers.get_all(ORIGIN).iter().all(|origin| *origin == *format!("http://{host}"))
}
