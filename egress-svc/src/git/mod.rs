//! What the gateway knows of git: which requests are git's, which remotes are the user's, and how to get the user's
//! log-in for one. The git checkpoint decides them, and `exchange::git` takes each through those steps.

pub mod lfs;
mod request;

use bulkhead_checkpoint::proto::{GitLogin, ReadGitLogin};
use http::header::{CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::net::UnixStream;

pub use request::{GitRequest, Service, presents_stand_in};

use crate::scrub::Scrubber;
use crate::target::Origin;
use crate::{BoxError, framed, headers};

/// A shorter secret would be found in every reply.
const MIN_SCRUBBED_BYTES: usize = 4;

pub struct Git {
    /// Empty if no request is shown to the git checkpoint.
    pub checkpoint_socket: String,
    pub logins_socket: String,
    pub tickets: lfs::Tickets,
}

/// Headers that the box must not see. It implements neither `Debug` nor `Display`.
#[derive(Clone, Default)]
pub struct Login {
    pub headers: HeaderMap,
    secrets: Vec<String>,
}

/// A URL that a server has named, and that may itself hold a token.
#[derive(Clone)]
pub struct Link {
    pub origin: Origin,
    pub path_and_query: String,
}

impl Git {
    /// Also returns the LFS server that an SSH remote has named. The launcher bounds the wait.
    pub async fn read_login(
        &self,
        question: &ReadGitLogin,
    ) -> Result<(Login, Option<Link>), BoxError> {
        let mut launcher = UnixStream::connect(&self.logins_socket).await?;
        framed::send(&mut launcher, question).await?;
        let GitLogin { headers, secrets, lfs_url, refused } =
            framed::receive(&mut launcher).await?;
        if let Some(cause) = refused {
            return Err(cause.into());
        }
        let login = Login { secrets, ..Login::of(headers)? };
        Ok((login, lfs_url.as_deref().map(Link::parse).transpose()?))
    }
}

impl Login {
    fn of(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Self, BoxError> {
        let mut headers = HeaderMap::new();
        for (name, value) in pairs {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            headers.try_insert(HeaderName::try_from(name)?, value)?;
        }
        // The gateway frames and addresses the request itself.
        headers::strip_hop_by_hop(&mut headers);
        headers.remove(CONTENT_LENGTH);
        headers.remove(HOST);
        let token = headers
            .get(http::header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.rsplit(' ').next());
        Ok(Self { secrets: Vec::from_iter(token.map(Into::into)), headers })
    }

    pub fn scrubber(&self) -> Scrubber {
        Scrubber::new(
            self.secrets.iter().map(String::as_str).filter(|it| it.len() >= MIN_SCRUBBED_BYTES),
        )
    }
}

impl Link {
    /// The error does not quote it.
    pub fn parse(text: &str) -> Result<Self, BoxError> {
        let parse = || {
            let url: http::Uri = text.parse().ok()?;
            let origin = Origin::of_url(&url).ok().filter(|it| it.tls)?;
            Some(Self { origin, path_and_query: url.path_and_query()?.to_string() })
        };
        Ok(parse().ok_or("the server has named a place that is no https URL")?)
    }
}
