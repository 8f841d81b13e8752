//! An HTTP client that reaches a server as the gateway would: with `hosts`, `ca_files` and the upstream proxy.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_config::fetch::Network;
use http::{Request, Response, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::config::Config;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Error, Proxy};

/// With the wait for a lock, this stays below the launcher's limit, so no renewal is killed halfway.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct Client(Network);

/// Gives one address for every name.
#[derive(Debug)]
struct Mapped(SocketAddr);

impl Client {
    pub fn new(network: Network) -> Self {
        Self(network)
    }

    /// No redirection is followed, since the request holds a secret.
    pub fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
        let uri = request.uri();
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(TIMEOUT))
            .user_agent("bulkhead")
            .tls_config(self.tls());
        let agent = match self.0.hosts.iter().find(|host| uri.host() == Some(&host.name)) {
            Some(host) => {
                let usual_port = if uri.scheme_str() == Some("http") { 80 } else { 443 };
                let address =
                    SocketAddr::new(host.ip, host.port.or(uri.port_u16()).unwrap_or(usual_port));
                Agent::with_parts(
                    config.proxy(None).build(),
                    DefaultConnector::default(),
                    Mapped(address),
                )
            }
            None => config.proxy(self.proxy_for(uri)?).build().new_agent(),
        };
        let (head, mut body) = agent.run(request)?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?))
    }

    fn proxy_for(&self, uri: &Uri) -> Result<Option<Proxy>, Error> {
        let Network { proxy, no_proxy, .. } = &self.0;
        let matcher = Matcher::builder().https(proxy).no(no_proxy).build();
        matcher.intercept(uri).map(|_| Proxy::new(proxy)).transpose()
    }

    #[expect(deprecated, reason = "the gateway has the same provider")]
    fn tls(&self) -> TlsConfig {
        let extra = self
            .0
            .extra_roots_pem
            .iter()
            .flat_map(|pem| CertificateDer::pem_slice_iter(pem.as_bytes()));
        let roots =
            rustls_native_certs::load_native_certs().certs.into_iter().chain(extra.flatten());
        let roots: Vec<_> = roots.map(|root| Certificate::from_der(&root).to_owned()).collect();
        TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .build()
    }
}

/// The proxy's URL may hold a password.
impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").finish_non_exhaustive()
    }
}

impl Resolver for Mapped {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let mut addresses = self.empty();
        addresses.push(self.0);
        Ok(addresses)
    }
}
