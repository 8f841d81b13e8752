//! Swaps a placeholder for its secret. No type that holds a secret implements `Debug` or `Display`.

mod placement;
pub mod sigv4;

use std::fmt::Display;
use std::sync::Arc;

use bulkhead_canonical::Destination;
use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::{ReadSecret, Secret, egress_setup};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use percent_encoding::percent_decode_str;
use placement::Placement;
use regex::bytes::Regex;
use sigv4::Signer;
use subtle::ConstantTimeEq;

use crate::BoxError;
use crate::git::Login;
use crate::refusal::HardDeny;
use crate::scrub::Scrubber;
use crate::target::Origin;
use crate::threads::BlockingPool;

const UNREADABLE: HardDeny = HardDeny::Unusable(
    "its secret cannot be read, and private/egress.log in the box directory says why",
);

/// A shorter password of a registry's, such as `dummy`, occurs in packages too. Redacting it would damage them.
const MIN_REDACTED_IN_DOWNLOADS: usize = 12;

pub struct Credentials {
    routes: Vec<CredentialRoute>,
    launcher: Arc<Channel>,
    /// One thread, so that each reply on the launcher's channel follows its own request.
    launcher_thread: BlockingPool,
}

/// An `[egress.<name>]` table.
struct CredentialRoute {
    setup: egress_setup::Route,
    destinations: Vec<Destination>,
    download_paths: Option<Regex>,
    /// The secret as it was at the start. An AWS route has none.
    first: Option<Arc<Placed>>,
}

/// A secret that one request may use.
pub enum Credential {
    Placed(Arc<Placed>),
    /// An AWS key, with which the request is signed.
    Signed(Box<Signer>),
    /// The token of the user's `gh`.
    Gh(Login),
}

/// A secret that is sent as it is, in a header or in the query.
pub struct Placed {
    placement: Placement,
    headers: HeaderMap,
    /// For an agent's log-in, what to ask the launcher if the server refuses the token.
    if_rejected: Option<ReadSecret>,
    scrubber: Scrubber,
}

/// Why a request gets no credential.
pub enum Withheld {
    Denied(HardDeny),
    /// The launcher has none. The text is for the agent, and says what the user can do.
    Unavailable(String),
}

impl From<HardDeny> for Withheld {
    fn from(hard_deny: HardDeny) -> Self {
        Self::Denied(hard_deny)
    }
}

/// Why a secret cannot be added to a request. It has no cause, since that could quote the secret.
#[derive(Debug, thiserror::Error)]
pub enum InjectError {
    #[error("it cannot be signed")]
    Signing,
    #[error("its URL is too long")]
    UrlTooLong,
}

impl Credentials {
    pub fn new(routes: Vec<egress_setup::Route>, launcher: Channel) -> Result<Self, BoxError> {
        let route = |route: egress_setup::Route| {
            let table = format!("`[{}]`", route.name);
            CredentialRoute::new(route).map_err(|error| format!("{table}: {error}"))
        };
        let routes = routes.into_iter().map(route).collect::<Result<_, _>>()?;
        Ok(Self { routes, launcher: launcher.into(), launcher_thread: BlockingPool::new(1) })
    }

    /// The credential that a request is bound to, once the request has shown that it may use it.
    pub async fn for_request(
        &self,
        caller: &str,
        origin: &Origin,
        head: &Parts,
    ) -> Result<Option<Credential>, Withheld> {
        let Some(CredentialRoute { setup, first, .. }) = self.route_for(origin, head) else {
            return Ok(None);
        };
        if !origin.tls {
            return Err(HardDeny::Plaintext.into());
        }
        if !setup.holders.is_empty() && !setup.holders.iter().any(|holder| holder == caller) {
            return Err(HardDeny::Holder.into());
        }
        let question = || ReadSecret { route: setup.name.clone(), rejected: None };
        let Some(first) = first else {
            let signer = Signer::new(self.read(question()).await?, &origin.server.host, head)?;
            return Ok(Some(Credential::Signed(signer.into())));
        };
        let is_placeholder = |text: Vec<u8>| text.ct_eq(setup.placeholder.as_bytes()).into();
        if !setup.inject_always && !first.placement.presented(head).is_some_and(is_placeholder) {
            return Err(HardDeny::Placeholder.into());
        }
        if !setup.renewed {
            return Ok(Some(Credential::Placed(Arc::clone(first))));
        }
        let placed = Placed::new(setup, &self.read(question()).await?.text);
        Ok(Some(Credential::Placed(placed.map_err(|error| unreadable(&setup.name, error))?)))
    }

    /// Tells the launcher that the server has refused a log-in's token. Returns whether there is now another.
    pub async fn renew(&self, question: ReadSecret) -> Result<bool, Withheld> {
        Ok(Some(self.read(question.clone()).await?.text) != question.rejected)
    }

    /// The route that a request is bound to.
    pub fn covering(&self, origin: &Origin, head: &Parts) -> Option<&egress_setup::Route> {
        self.route_for(origin, head).map(|route| &route.setup)
    }

    fn route_for(&self, Origin { server, .. }: &Origin, head: &Parts) -> Option<&CredentialRoute> {
        let path = head.uri.path();
        let names = |entry: &Destination| entry.matches(&server.host, server.port, path);
        let is_a_download = |paths: &Regex| only_reads(head) && paths.is_match(path.as_bytes());
        self.routes.iter().find(|route| {
            route.destinations.iter().any(names)
                && route.download_paths.as_ref().is_none_or(is_a_download)
        })
    }

    async fn read(&self, question: ReadSecret) -> Result<Secret, Withheld> {
        let launcher = Arc::clone(&self.launcher);
        let route = question.route.clone();
        let ask = move || launcher.send(&question).and_then(|()| launcher.receive::<Secret>());
        let answer =
            self.launcher_thread.run(ask).await.map_err(|error| unreadable(&route, error))?;
        let mut secret = answer.map_err(|error| unreadable(&route, error))?;
        match secret.refused.take() {
            None => Ok(secret),
            Some(reason) if secret.is_public => Err(Withheld::Unavailable(reason)),
            Some(reason) => Err(unreadable(&route, reason)),
        }
    }
}

/// Some servers let a header or a parameter stand for the method.
fn only_reads(head: &Parts) -> bool {
    let query = percent_decode_str(head.uri.query().unwrap_or_default()).decode_utf8_lossy();
    matches!(head.method, Method::GET | Method::HEAD)
        && !head.headers.keys().any(|name| name.as_str().contains("method"))
        && !query.to_lowercase().contains("method")
}

fn unreadable(route: &str, error: impl Display) -> Withheld {
    tracing::warn!(route, %error, "a secret cannot be used");
    UNREADABLE.into()
}

impl CredentialRoute {
    fn new(setup: egress_setup::Route) -> Result<Self, BoxError> {
        // Even a secret that will be read again is checked now, while the operator is looking.
        let first = (!setup.aws).then(|| Placed::new(&setup, &setup.secret)).transpose()?;
        let destinations =
            setup.destinations.iter().map(|entry| entry.parse()).collect::<Result<_, _>>()?;
        let whole_path = |paths: &String| Regex::new(&format!("(?-u)^(?:{paths})$"));
        let download_paths = setup.download_paths.as_ref().map(whole_path).transpose()?;
        Ok(Self { first, destinations, download_paths, setup })
    }
}

impl Placed {
    fn new(route: &egress_setup::Route, secret: &str) -> Result<Arc<Self>, BoxError> {
        // A server trims the header, so the trimmed secret is what it can echo.
        let secret = secret.trim();
        if secret.is_empty() || route.placeholder.is_empty() {
            return Err("the secret or its placeholder is blank".into());
        }
        let (placement, mut forms) = Placement::new(route, secret)?;
        if route.download_paths.is_some() {
            forms.retain(|form| form.len() >= MIN_REDACTED_IN_DOWNLOADS);
        }
        let mut headers = HeaderMap::new();
        for (name, value) in &route.headers {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            headers.try_insert(HeaderName::try_from(name)?, value)?;
        }
        let scrubber =
            Scrubber::new(forms.iter().chain(route.headers.values()).map(String::as_str));
        let if_rejected = route
            .is_login
            .then(|| ReadSecret { route: route.name.clone(), rejected: Some(secret.into()) });
        Ok(Arc::new(Self { placement, headers, if_rejected, scrubber }))
    }
}

impl Credential {
    /// Adds the secret or the signature. Nothing that a signature covers may change after this.
    pub fn add_to(&self, head: &mut Parts) -> Result<(), InjectError> {
        match self {
            Self::Placed(placed) => {
                placed.placement.inject(head)?;
                head.headers.extend(placed.headers.clone());
                Ok(())
            }
            Self::Signed(signer) => {
                signer.sign(head, std::time::SystemTime::now()).map_err(|_| InjectError::Signing)
            }
            Self::Gh(login) => {
                head.headers.extend(login.headers.clone());
                Ok(())
            }
        }
    }

    pub fn if_rejected(&self) -> Option<ReadSecret> {
        let Self::Placed(placed) = self else { return None };
        placed.if_rejected.clone()
    }

    pub fn scrubber(&self) -> Scrubber {
        match self {
            Self::Placed(placed) => placed.scrubber.clone(),
            Self::Signed(signer) => signer.scrubber(),
            Self::Gh(login) => login.scrubber(),
        }
    }
}
