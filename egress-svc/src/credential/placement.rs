//! Where a request carries its credential. No type here implements `Debug` or `Display`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_checkpoint::proto::egress_setup;
use http::header::{AUTHORIZATION, HeaderName, HeaderValue};
use http::request::Parts;

use super::InjectError;
use crate::BoxError;

const BEARER: &str = "Bearer ";

pub enum Placement {
    Header {
        name: HeaderName,
        prefix: String,
        real: HeaderValue,
        /// The value for a request without the header `name`, if the route allows
        /// `Authorization: Bearer` instead.
        as_bearer: Option<HeaderValue>,
    },
    /// The secret is `user:password`. A client sends any user, and the placeholder as the password.
    Basic {
        real: HeaderValue,
    },
    Query {
        name: String,
        real_pair: String,
    },
}

impl Placement {
    /// Also returns each form in which a server could echo the secret.
    pub fn new(route: &egress_setup::Route, secret: &str) -> Result<(Self, Vec<String>), BoxError> {
        let sensitive = |text: String| -> Result<HeaderValue, BoxError> {
            let mut value = HeaderValue::try_from(text)
                .map_err(|_| "the secret or its prefix holds a control character; remove it")?;
            value.set_sensitive(true);
            Ok(value)
        };
        if let Some(name) = &route.param {
            let real_pair = format!("{}={}", escaped(name), escaped(secret));
            Ok((Self::Query { name: name.clone(), real_pair }, vec![secret.into()]))
        } else if route.basic_auth {
            let (user, password) = secret
                .split_once(':')
                .ok_or("a `basic_auth` secret is `user:password`, and this one has no `:`")?;
            let encoded = STANDARD.encode(secret);
            let real = sensitive(format!("Basic {encoded}"))?;
            // Some services put the key in the user's place, with a filler for the password.
            let key = if password.len() < 4 || user.len() >= 20 && user.len() > password.len() {
                user
            } else {
                ""
            };
            // A password such as `x` is a filler, and removing it would ruin every reply.
            let parts = [key, password].into_iter().filter(|part| part.len() >= 4);
            let forms = [encoded.trim_end_matches('='), secret].into_iter().chain(parts);
            Ok((Self::Basic { real }, forms.map(String::from).collect()))
        } else {
            let real = sensitive(format!("{}{secret}", route.prefix))?;
            let as_bearer =
                route.or_bearer.then(|| sensitive(format!("{BEARER}{secret}"))).transpose()?;
            Ok((
                Self::Header {
                    name: route.header.parse()?,
                    prefix: route.prefix.clone(),
                    real,
                    as_bearer,
                },
                vec![secret.into()],
            ))
        }
    }

    /// What the client put in the secret's place, if it put exactly one thing there.
    pub fn presented(&self, head: &Parts) -> Option<Vec<u8>> {
        match self {
            Self::Header { name, prefix, as_bearer, .. } => {
                let is_bearer = as_bearer.is_some() && !head.headers.contains_key(name);
                let (name, prefix) =
                    if is_bearer { (&AUTHORIZATION, BEARER) } else { (name, prefix.as_str()) };
                only(head.headers.get_all(name))?
                    .as_bytes()
                    .strip_prefix(prefix.as_bytes())
                    .map(Vec::from)
            }
            Self::Basic { .. } => {
                let (scheme, encoded) =
                    only(head.headers.get_all(AUTHORIZATION))?.to_str().ok()?.split_once(' ')?;
                if !scheme.eq_ignore_ascii_case("basic") {
                    return None;
                }
                let pair = STANDARD.decode(encoded.trim()).ok()?;
                pair.splitn(2, |byte| *byte == b':').nth(1).map(Vec::from)
            }
            Self::Query { name, .. } => {
                let pairs = form_urlencoded::parse(head.uri.query()?.as_bytes());
                Some(only(pairs.filter(|(key, _)| key == name))?.1.as_bytes().into())
            }
        }
    }

    /// Puts the secret in its place, replacing whatever the client put there.
    pub fn inject(&self, head: &mut Parts) -> Result<(), InjectError> {
        match self {
            Self::Header { name, as_bearer: Some(real), .. }
                if !head.headers.contains_key(name) =>
            {
                head.headers.insert(AUTHORIZATION, real.clone());
            }
            Self::Header { name, real, as_bearer, .. } => {
                // Any other token is dropped, or the server would choose between the operator's key and the agent's.
                if let Some(as_bearer) = as_bearer
                    && let Some(sent) = head.headers.remove(AUTHORIZATION)
                    && sent.as_bytes().strip_prefix(BEARER.as_bytes())
                        == head.headers.get(name).map(HeaderValue::as_bytes)
                {
                    head.headers.insert(AUTHORIZATION, as_bearer.clone());
                }
                head.headers.insert(name, real.clone());
            }
            Self::Basic { real } => drop(head.headers.insert(AUTHORIZATION, real.clone())),
            Self::Query { name, real_pair } => {
                rewrite_query(head, |key| key == name, Some(real_pair))?
            }
        }
        Ok(())
    }
}

/// Drops some pairs from the query and adds one. The others stay byte for byte.
pub fn rewrite_query(
    head: &mut Parts,
    is_dropped: impl Fn(&str) -> bool,
    added: Option<&str>,
) -> Result<(), InjectError> {
    let is_kept = |pair: &&str| {
        form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(key, _)| !is_dropped(&key))
    };
    let kept = head.uri.query().unwrap_or_default().split('&').filter(is_kept);
    let query = kept.chain(added).collect::<Vec<_>>().join("&");
    let mark = if query.is_empty() { "" } else { "?" };
    head.uri = format!("{}{mark}{query}", head.uri.path())
        .try_into()
        .map_err(|_| InjectError::UrlTooLong)?;
    Ok(())
}

fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    let first = items.next()?;
    items.next().is_none().then_some(first)
}

fn escaped(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
