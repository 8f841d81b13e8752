//! Swaps a placeholder for its secret. No type here implements `Debug` or `Display`.

use bulkhead_bus::proto::egress_setup;
use bulkhead_destination::Destination;
use http::header::{ACCEPT_ENCODING, HeaderMap, HeaderName, HeaderValue};
use subtle::ConstantTimeEq;

use crate::BoxError;
use crate::refusal::Gate;
use crate::scrub::Scrubber;
use crate::target::Origin;

pub struct Credentials {
    routes: Vec<Route>,
}

/// An `[egress.<name>]` table.
pub struct Route {
    destinations: Vec<Destination>,
    header: HeaderName,
    /// The header's value as a client sends it.
    presented: String,
    /// The header's value as the server gets it.
    real: HeaderValue,
    inject_always: bool,
    pub scrubber: Scrubber,
}

impl Credentials {
    pub fn new(routes: Vec<egress_setup::Route>) -> Result<Self, BoxError> {
        let route = |route: egress_setup::Route| {
            Route::new(&route).map_err(|error| format!("`[egress.{}]`: {error}", route.name))
        };
        Ok(Self { routes: routes.into_iter().map(route).collect::<Result<_, _>>()? })
    }

    /// The route that a request is bound to, once the request has shown that it may use it.
    pub fn route_for(
        &self,
        origin: &Origin,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<Option<&Route>, Gate> {
        let server = &origin.server;
        let names = |entry: &Destination| entry.matches(&server.host, server.port, path);
        match self.routes.iter().find(|route| route.destinations.iter().any(names)) {
            Some(_) if !origin.tls => Err(Gate::Plaintext),
            Some(route) if !route.accepts(headers) => Err(Gate::Placeholder),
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
        let mut real = HeaderValue::try_from(format!("{}{secret}", route.prefix))
            .map_err(|_| "the secret or its prefix holds a control character; remove it")?;
        real.set_sensitive(true);
        let destinations = route.destinations.iter().map(|entry| entry.parse());
        Ok(Self {
            destinations: destinations.collect::<Result<_, _>>()?,
            header: route.header.parse()?,
            presented: format!("{}{}", route.prefix, route.placeholder),
            real,
            inject_always: route.inject_always,
            scrubber: Scrubber::new(secret),
        })
    }

    /// Adds the secret, and asks for a reply that can be searched for it.
    pub fn inject(&self, headers: &mut HeaderMap) {
        headers.insert(&self.header, self.real.clone());
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }

    fn accepts(&self, headers: &HeaderMap) -> bool {
        let is_placeholder =
            |value: &HeaderValue| value.as_bytes().ct_eq(self.presented.as_bytes()).into();
        let mut values = headers.get_all(&self.header).iter();
        self.inject_always || (values.next().is_some_and(is_placeholder) && values.next().is_none())
    }
}
