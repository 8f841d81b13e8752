//! What the launcher asks of `bulkhead-credential` on its standard input, and the answer on its standard output.
//! Both are JSON, and hold secrets, so nothing here implements `Debug`.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::login::Login;
use crate::model::HostMapping;

/// A credential that expires sooner than this is renewed. The agents renew five minutes ahead, so one that is at work
/// on the host goes first.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
pub struct Request {
    pub wanted: Wanted,
    pub network: Network,
}

#[derive(Deserialize, Serialize)]
pub enum Wanted {
    /// `rejected` is an access token that the provider has refused, whatever its expiry says.
    Login { login: Box<Login>, rejected: Option<String> },
    /// The texts are those of the SDK's two files.
    Aws { profile: Option<String>, config: String, credentials: String },
}

/// How the gateway reaches a server.
#[derive(Clone, Deserialize, Serialize)]
pub struct Network {
    pub hosts: Vec<HostMapping>,
    pub extra_roots_pem: Vec<String>,
    /// The proxy for HTTPS, or nothing.
    pub proxy: String,
    /// In the form of `NO_PROXY`.
    pub no_proxy: String,
}

/// The error says what the user can do, and quotes no secret.
pub type Answer = Result<Fetched, String>;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Fetched {
    /// For AWS, the secret access key.
    pub text: String,
    pub aws_key_id: String,
    pub aws_session_token: Option<String>,
    pub expires: Option<SystemTime>,
}

pub fn is_about_to_expire(expires: Option<SystemTime>) -> bool {
    expires.is_some_and(|time| time < SystemTime::now() + EXPIRY_MARGIN)
}
