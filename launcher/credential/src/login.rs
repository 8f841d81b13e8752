//! Renews an agent's log-in with its refresh token, as RFC 6749 describes in section 6.
//!
//! INVARIANT: the store is written only with tokens that the server has just given, so a failure leaves it as it was.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant, SystemTime};

use bulkhead_config::fetch::{Fetched, is_about_to_expire};
use bulkhead_config::login::{Login, LoginFormat, text_at};
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode};
use serde_json::Value;

use crate::client::Client;
use crate::locks;
use crate::store::{self, Writer};

const RIVAL_TIMEOUT: Duration = Duration::from_secs(2);
/// For a server that does not say how long its token lasts.
const USUAL_LIFETIME_SECONDS: u64 = 3600;

/// Each message continues "the log-in …", and quotes nothing that the server has sent.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LoginError {
    #[error("is gone from the host")]
    LoggedOut,
    #[error("has expired, and was not renewed, since {0}")]
    NotTried(io::Error),
    #[error("has expired, and its token server was not reached ({0})")]
    Unreachable(ureq::Error),
    #[error("has expired, and its token server gave no new token (status {0})")]
    Refused(StatusCode),
    #[error("was renewed, but could not be stored ({0})")]
    NotStored(io::Error),
}

/// The access token in the host's store, after a renewal if it needs one.
pub(crate) fn current(
    login: &Login,
    rejected: Option<&str>,
    client: &Client,
) -> Result<Fetched, LoginError> {
    let read = || {
        let document = store::read(&login.store);
        let text = text_at(&document, &login.format.access).ok_or(LoginError::LoggedOut)?.into();
        Ok((
            Fetched { text, expires: login.format.expiry(&document), ..Fetched::default() },
            document,
        ))
    };
    let is_fresh =
        |token: &Fetched| rejected != Some(&token.text) && !is_about_to_expire(token.expires);
    // A store that cannot be read may be one that its agent is writing, under the lock.
    if let Ok((token, _)) = read()
        && is_fresh(&token)
    {
        return Ok(token);
    }
    let locks = locks::take(&login.locks);
    let (old, document) = read()?;
    if is_fresh(&old) {
        return Ok(old);
    }
    let renewed =
        locks.map_err(LoginError::NotTried).and_then(|_held| renew(login, &document, client));
    // Codex locks only while it saves, so it may have spent the refresh token first, and be waiting to store the next.
    let deadline = Instant::now() + RIVAL_TIMEOUT;
    while matches!(renewed, Err(LoginError::Refused(_)))
        && read()?.0.text == old.text
        && Instant::now() < deadline
    {
        std::thread::sleep(RIVAL_TIMEOUT / 20);
    }
    // After a failure too, since the old token may have a minute left.
    let (token, _) = read()?;
    let still_works =
        rejected != Some(&token.text) && token.expires.is_none_or(|time| time > SystemTime::now());
    match renewed {
        Err(error) if !still_works => Err(error),
        _ => Ok(token),
    }
}

fn renew(
    Login { store, format, .. }: &Login,
    old: &Value,
    client: &Client,
) -> Result<(), LoginError> {
    let refresh_token = text_at(old, &format.refresh).ok_or(LoginError::LoggedOut)?;
    let writer = Writer::prepare(store, old).map_err(LoginError::NotTried)?;
    let sent =
        request(format, old, refresh_token).map_err(Into::into).and_then(|it| client.send(it));
    let reply = sent.map_err(LoginError::Unreachable)?;
    let granted: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    if !reply.status().is_success() || text_at(&granted, "/access_token").is_none() {
        return Err(LoginError::Refused(reply.status()));
    }
    // Meanwhile the agent may have stored something else in it, or the user may have logged out.
    let mut document = store::read(store);
    if text_at(&document, &format.refresh) != Some(refresh_token) {
        return Ok(());
    }
    put_tokens(format, &granted, &mut document);
    writer.write(&document).map_err(LoginError::NotStored)
}

fn request(
    format: &LoginFormat,
    store: &Value,
    refresh_token: &str,
) -> http::Result<Request<Vec<u8>>> {
    let mut fields =
        BTreeMap::from([("grant_type", "refresh_token"), ("refresh_token", refresh_token)]);
    for (name, value) in &format.parameters {
        let value =
            if value.starts_with('/') { text_at(store, value) } else { Some(value.as_str()) };
        fields.extend(value.map(|value| (name.as_str(), value)));
    }
    let (media_type, body) = if format.takes_a_form {
        (
            "application/x-www-form-urlencoded",
            form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish(),
        )
    } else {
        ("application/json", Value::from_iter(fields).to_string())
    };
    Request::post(&format.token_url).header(CONTENT_TYPE, media_type).body(body.into())
}

/// A token that the server has not replaced stays.
fn put_tokens(format: &LoginFormat, granted: &Value, document: &mut Value) {
    let now = SystemTime::now();
    let seconds =
        granted.get("expires_in").and_then(Value::as_u64).unwrap_or(USUAL_LIFETIME_SECONDS);
    let expires = now
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .saturating_add(Duration::from_secs(seconds));
    let token = |pointer| text_at(granted, pointer).map(Value::from);
    let values = [
        (Some(&format.access), token("/access_token")),
        (Some(&format.refresh), token("/refresh_token")),
        (format.identity.as_ref(), token("/id_token")),
        (format.expires.as_ref(), u64::try_from(expires.as_millis()).ok().map(Value::from)),
        (format.renewed.as_ref(), Some(humantime::format_rfc3339_millis(now).to_string().into())),
    ];
    for (pointer, value) in values {
        let Some(((above, key), value)) = pointer.and_then(|it| it.rsplit_once('/')).zip(value)
        else {
            continue;
        };
        if let Some(entry) = document.pointer_mut(above).and_then(Value::as_object_mut) {
            entry.insert(key.into(), value);
        }
    }
}
