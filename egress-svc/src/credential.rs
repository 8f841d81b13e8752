//! Swaps a placeholder for its secret. No type here implements `Debug` or `Display`.

use bulkhead_bus::proto::egress_setup;
use bulkhead_destination::Destination;
use http::header::{ACCEPT_ENCODING, HeaderValue};
use http::request::Parts;
use subtle::ConstantTimeEq;

use crate::BoxError;
use crate::placement::Placement;
use crate::refusal::Gate;
use crate::scrub::Scrubber;
use crate::target::Origin;

pub struct Credentials {
    routes: Vec<Route>,
}

/// An `[egress.<name>]` table.
pub struct Route {
    destinations: Vec<Destination>,
    placement: Placement,
    placeholder: String,
    inject_always: bool,
    /// One for each form of the secret.
    pub scrubbers: Vec<Scrubber>,
}

impl Credentials {
    pub fn new(routes: Vec<egress_setup::Route>) -> Result<Self, BoxError> {
        let route = |route: egress_setup::Route| {
            Route::new(&route).map_err(|error| format!("`[egress.{}]`: {error}", route.name))
        };
        Ok(Self { routes: routes.into_iter().map(route).collect::<Result<_, _>>()? })
    }

    /// The route that a request is bound to, once the request has shown that it may use it.
    pub fn route_for(&self, origin: &Origin, head: &Parts) -> Result<Option<&Route>, Gate> {
        let server = &origin.server;
        let names = |entry: &Destination| entry.matches(&server.host, server.port, head.uri.path());
        match self.routes.iter().find(|route| route.destinations.iter().any(names)) {
            Some(_) if !origin.tls => Err(Gate::Plaintext),
            Some(route) if !route.accepts(head) => Err(Gate::Placeholder),
            route => Ok(route),
        }
    }
}

impl Route {
    fn new(route: &egress_setup::Route) -> Result<Self, BoxError> {
        // A server trims the header, so the trimmed secret is what it can echo.
        let secret = route.secret.trim();
        if secret.is_empty() || route.placeholder.is_empty() {
            return Err("the secret or its placeholder is blank".into());
        }
        let (placement, mut forms) = Placement::new(route, secret)?;
        forms.dedup();
        let destinations = route.destinations.iter().map(|entry| entry.parse());
        Ok(Self {
            destinations: destinations.collect::<Result<_, _>>()?,
            placement,
            placeholder: route.placeholder.clone(),
            inject_always: route.inject_always,
            scrubbers: forms.iter().map(|form| Scrubber::new(form)).collect(),
        })
    }

    /// Adds the secret, and asks for a reply that can be searched for it.
    pub fn inject(&self, head: &mut Parts) -> Result<(), &'static str> {
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.placement.inject(head)
    }

    fn accepts(&self, head: &Parts) -> bool {
        let is_placeholder = |text: Vec<u8>| text.ct_eq(self.placeholder.as_bytes()).into();
        self.inject_always || self.placement.presented(head).is_some_and(is_placeholder)
    }
}
