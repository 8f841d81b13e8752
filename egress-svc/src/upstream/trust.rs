//! The roots that a server's certificate is verified against.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::certificates::crypto_provider;
use crate::{BoxError, Stream, limits};

pub struct Trust {
    extra: RootCertStore,
    /// Made on first use: reading the system's roots takes longer than starting a box.
    connector: OnceCell<TlsConnector>,
}

impl Trust {
    pub fn new(extra_roots_pem: &[String]) -> Result<Self, BoxError> {
        let mut extra = RootCertStore::empty();
        for (number, pem) in (1..).zip(extra_roots_pem) {
            add_roots(&mut extra, pem).map_err(|error| {
                format!(
                    "entry {number} of `[network] ca_files` must hold PEM certificates: {error}"
                )
            })?;
        }
        Ok(Self { extra, connector: OnceCell::new() })
    }

    /// Starts TLS on the stream, and verifies the server's certificate for `host`.
    pub async fn secure<S: Stream>(
        &self,
        host: &str,
        stream: S,
        offers_http2: bool,
    ) -> Result<TlsStream<S>, BoxError> {
        let connector = self.connector.get_or_try_init(|| self.load()).await?;
        let protocols = offers_http2.then_some("h2").into_iter().chain(["http/1.1"]);
        let connector = connector.with_alpn(protocols.map(Vec::from).collect());
        let mut stream = connector.connect(ServerName::try_from(host.to_owned())?, stream).await?;
        stream.get_mut().1.set_buffer_limit(Some(limits::BULK_BUFFER_BYTES));
        Ok(stream)
    }

    async fn load(&self) -> Result<TlsConnector, BoxError> {
        let system = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
        for error in &system.errors {
            tracing::debug!(%error, "some of the system's roots were not read");
        }
        let mut roots = self.extra.clone();
        roots.add_parsable_certificates(system.certs);
        let config = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

fn add_roots(roots: &mut RootCertStore, pem: &str) -> Result<(), BoxError> {
    // A company's bundle is often the system's with one more, and may have an old certificate that cannot be used.
    let certificates =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    let (added, _) = roots.add_parsable_certificates(certificates);
    if added == 0 { Err("it has none".into()) } else { Ok(()) }
}
