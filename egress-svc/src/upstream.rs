//! The connection to a server.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::certificates::cryptography;
use crate::connections::Leash;
use crate::dial::Dialled;
use crate::target::Origin;
use crate::upload::Upload;
use crate::{BoxError, limits};

/// How long the previous exchange has to wind down before its connection is given up.
const WIND_DOWN: Duration = Duration::from_secs(1);

/// The roots that a server's certificate is verified against.
pub struct Trust {
    extra: RootCertStore,
    /// Made on first use: reading the system's roots takes longer than starting a box.
    connector: OnceCell<TlsConnector>,
}

/// A client has at most one of these, and it closes when dropped.
pub enum Upstream {
    /// Not even a handshake is sent before a request is permitted.
    Silent(Dialled),
    Speaking(Connection),
}

pub struct Connection {
    pub origin: Origin,
    pub ip: IpAddr,
    pub sender: SendRequest<Upload>,
    /// Aborts the task that drives the socket when dropped.
    _driver: JoinSet<hyper::Result<()>>,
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

    pub async fn secure(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> Result<TlsStream<TcpStream>, BoxError> {
        let connector = self.connector.get_or_try_init(|| self.load()).await?;
        Ok(connector.connect(ServerName::try_from(host.to_owned())?, socket).await?)
    }

    async fn load(&self) -> Result<TlsConnector, BoxError> {
        let system = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
        for error in &system.errors {
            tracing::debug!(%error, "some of the system's roots were not read");
        }
        let mut roots = self.extra.clone();
        roots.add_parsable_certificates(system.certs);
        let mut config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

fn add_roots(roots: &mut RootCertStore, pem: &str) -> Result<(), BoxError> {
    let before = roots.len();
    for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes())
    {
        roots.add(certificate?)?;
    }
    if roots.len() == before { Err("it has none".into()) } else { Ok(()) }
}

impl Upstream {
    /// Whether a request for `origin` can be sent here. A silent one was dialled for its tunnel.
    pub async fn serves(&mut self, origin: &Origin) -> bool {
        match self {
            Self::Silent(dialled) => is_quiet(&dialled.socket),
            Self::Speaking(connection) => {
                connection.origin == *origin
                    && matches!(timeout(WIND_DOWN, connection.sender.ready()).await, Ok(Ok(())))
            }
        }
    }

    /// Makes the TLS handshake, if one is due.
    pub async fn open(self, origin: &Origin, trust: &Trust) -> Result<Connection, BoxError> {
        match self {
            Self::Speaking(connection) => Ok(connection),
            Self::Silent(Dialled { socket, ip, leash }) if origin.tls => {
                Connection::start(
                    trust.secure(&origin.server.host, socket).await?,
                    origin,
                    ip,
                    leash,
                )
                .await
            }
            Self::Silent(Dialled { socket, ip, leash }) => {
                Connection::start(socket, origin, ip, leash).await
            }
        }
    }
}

/// An HTTP server never speaks first, so anything to read is its goodbye.
fn is_quiet(socket: &TcpStream) -> bool {
    socket.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

impl Connection {
    async fn start(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        origin: &Origin,
        ip: IpAddr,
        leash: Leash,
    ) -> Result<Self, BoxError> {
        let (sender, connection) = Builder::new()
            .preserve_header_case(true)
            .max_headers(limits::HEADERS)
            .max_header_size(limits::HEAD_BYTES)
            .max_buf_size(limits::BUFFER_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        let mut driver = JoinSet::new();
        // The leash keeps the socket open, so it goes when the connection does.
        driver.spawn(async move { connection.await.inspect(|()| drop(leash)) });
        Ok(Self { origin: origin.clone(), ip, sender, _driver: driver })
    }
}
