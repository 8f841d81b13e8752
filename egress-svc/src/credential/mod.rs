//! Swaps a placeholder for its secret. No type that holds a secret implements `Debug` or `Display`.

mod placement;
pub mod sigv4;

use std::sync::Arc;

use bulkhead_canonical::Destination;
use bulkhead_checkpoint::Channel;
use bulkhead_checkpoint::proto::{ReadSecret, Secret, egress_setup};
use http::request::Parts;
use placement::Placement;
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
    /// Absent if the secret is read from the launcher at each request.
    fixed: Option<Arc<Placed>>,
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
    scrubber: Scrubber,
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
    ) -> Result<Option<Credential>, HardDeny> {
        let server = &origin.server;
        let Some(CredentialRoute { setup, fixed, .. }) = self.route_for(origin, head.uri.path()) else {
            return Ok(None);
        };
        if !origin.tls {
            return Err(HardDeny::Plaintext);
        }
        if !setup.holders.is_empty() && !setup.holders.iter().any(|holder| holder == caller) {
            return Err(HardDeny::Holder);
        }
        let unreadable = |error: BoxError| {
            tracing::warn!(route = setup.name, %error, "a secret cannot be used");
            UNREADABLE
        };
        let placed = match fixed {
            Some(placed) => Arc::clone(placed),
            None => {
                let secret = self.read(&setup.name).await.map_err(unreadable)?;
                if setup.aws {
                    return Ok(Some(Credential::Signed(
                        Signer::new(secret, &server.host, head)?.into(),
                    )));
                }
                Placed::new(setup, &secret.text).map_err(unreadable)?
            }
        };
        let is_placeholder = |text: Vec<u8>| text.ct_eq(setup.placeholder.as_bytes()).into();
        if !setup.inject_always && !placed.placement.presented(head).is_some_and(is_placeholder) {
            return Err(HardDeny::Placeholder);
        }
        Ok(Some(Credential::Placed(placed)))
    }

    pub fn covers(&self, origin: &Origin, path: &str) -> bool {
        self.route_for(origin, path).is_some()
    }

    fn route_for(&self, Origin { server, .. }: &Origin, path: &str) -> Option<&CredentialRoute> {
        let names = |entry: &Destination| entry.matches(&server.host, server.port, path);
        self.routes.iter().find(|route| route.destinations.iter().any(names))
    }

    async fn read(&self, route: &str) -> Result<Secret, BoxError> {
        let launcher = Arc::clone(&self.launcher);
        let question = ReadSecret { route: route.into() };
        let ask = move || launcher.send(&question).and_then(|()| launcher.receive::<Secret>());
        let mut secret = self.launcher_thread.run(ask).await??;
        secret.refused.take().map_or(Ok(secret), |reason| Err(reason.into()))
    }
}

impl CredentialRoute {
    fn new(setup: egress_setup::Route) -> Result<Self, BoxError> {
        // Even a secret that will be read again is checked now, while the operator is looking.
        let first = (!setup.aws).then(|| Placed::new(&setup, &setup.secret)).transpose()?;
        let destinations =
            setup.destinations.iter().map(|entry| entry.parse()).collect::<Result<_, _>>()?;
        let fixed = if setup.renewed { None } else { first };
        Ok(Self { fixed, destinations, setup })
    }
}

impl Placed {
    fn new(route: &egress_setup::Route, secret: &str) -> Result<Arc<Self>, BoxError> {
        // A server trims the header, so the trimmed secret is what it can echo.
        let secret = secret.trim();
        if secret.is_empty() || route.placeholder.is_empty() {
            return Err("the secret or its placeholder is blank".into());
        }
        let (placement, forms) = Placement::new(route, secret)?;
        Ok(Arc::new(Self { placement, scrubber: Scrubber::new(forms.iter().map(String::as_str)) }))
    }
}

impl Credential {
    /// Adds the secret or the signature. Nothing that a signature covers may change after this.
    pub fn add_to(&self, head: &mut Parts) -> Result<(), InjectError> {
        match self {
            Self::Placed(placed) => placed.placement.inject(head),
            Self::Signed(signer) => {
                signer.sign(head, std::time::SystemTime::now()).map_err(|_| InjectError::Signing)
            }
            Self::Gh(login) => {
                head.headers.extend(login.headers.clone());
                Ok(())
            }
        }
    }

    pub fn scrubber(&self) -> Scrubber {
        match self {
            Self::Placed(placed) => placed.scrubber.clone(),
            Self::Signed(signer) => signer.scrubber(),
            Self::Gh(login) => login.scrubber(),
        }
    }
}
