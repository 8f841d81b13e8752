//! The client for one model's server. Each question gets a connection of its own.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bulkhead_checkpoint::proto::score_setup;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;

use crate::api::{self, Answer, Question};

/// More questions at once would only make each slower. Further ones wait, which counts against
/// their timeout.
const QUESTIONS_AT_ONCE: usize = 4;
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The context window of Strands Decider, which is assumed for a server that does not state its
/// own.
const USUAL_WINDOW: u64 = 4096;
/// An allowance for the prompt that the server puts around a question.
const PROMPT_TOKENS: usize = 128;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// Returns a socket that is connecting to the endpoint's address with this index, if it has one.
pub type Dialer<'a> = &'a dyn Fn(u32) -> Result<Option<OwnedFd>, BoxError>;

/// Each message is a clause that the caller puts in its own sentence.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("the model at {url} gave no answer: {cause}")]
    NoAnswer { url: String, cause: BoxError },
    #[error("the model at {url} was not asked: {cause}")]
    NotAsked { url: String, cause: std::io::Error },
    #[error("the model at {url} did not answer in {timeout:?}")]
    Timeout { url: String, timeout: Duration },
    #[error("{url} is not a URL: {cause}")]
    Url { url: String, cause: http::uri::InvalidUri },
}

pub struct Model {
    url: Uri,
    timeout: Duration,
    window: Option<u64>,
    slots: Semaphore,
    roots: Arc<Roots>,
}

/// The certificates that a model's server is verified against.
pub struct Roots {
    extra_pem: Vec<String>,
    /// Made on first use, since most servers are on loopback.
    connector: OnceLock<Result<TlsConnector, rustls::Error>>,
}

impl Model {
    pub fn new(score: &score_setup::Score, roots: Arc<Roots>) -> Result<Self, ModelError> {
        Ok(Self {
            url: score
                .url
                .parse()
                .map_err(|cause| ModelError::Url { url: score.url.clone(), cause })?,
            timeout: Duration::from_millis(score.timeout_ms),
            window: score.window,
            slots: Semaphore::new(QUESTIONS_AT_ONCE),
            roots,
        })
    }

    /// Blocks until the model has answered, or the score's timeout has passed.
    pub fn ask(
        &self,
        question: &Question,
        text: &str,
        dial: Dialer<'_>,
    ) -> Result<Answer, ModelError> {
        let url = self.url.to_string().trim_end_matches('/').to_owned();
        let timeout = self.timeout;
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(cause) => return Err(ModelError::NotAsked { url, cause }),
        };
        let query = self.query(question, text, dial);
        match runtime.block_on(async { tokio::time::timeout(timeout, query).await }) {
            Ok(answer) => answer.map_err(|cause| ModelError::NoAnswer { url, cause }),
            Err(_) => Err(ModelError::Timeout { url, timeout }),
        }
    }

    async fn query(
        &self,
        question: &Question,
        text: &str,
        dial: Dialer<'_>,
    ) -> Result<Answer, BoxError> {
        let _slot = self.slots.acquire().await?;
        let request = question.to_request(text);
        let most_tokens = (request.len() + PROMPT_TOKENS) as u64;
        let (status, reply) = self.exchange(Method::POST, "/v1/systemone", request, dial).await?;
        if status != StatusCode::OK {
            let detail =
                api::detail(&reply).map(|detail| format!(": {detail}")).unwrap_or_default();
            return Err(
                format!("it replied {} to POST /v1/systemone{detail}", status.as_u16()).into()
            );
        }
        let answer = question.parse_reply(&reply)?;
        // A server may cut a text to its window silently, and what matters may have been at the
        // end.
        let tokens = Some(answer.input_tokens).filter(|tokens| *tokens > 0).unwrap_or(most_tokens);
        let window = match self.window {
            Some(window) => window,
            None => {
                let health = self.exchange(Method::GET, "/health", Vec::new(), dial).await?;
                api::window(&health.1).unwrap_or(USUAL_WINDOW)
            }
        };
        if tokens >= window {
            return Err(format!("the text is beyond its window of {window} tokens").into());
        }
        Ok(answer)
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        dial: Dialer<'_>,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let authority = self.url.authority().ok_or("its URL has no host")?;
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url.path().trim_end_matches('/')))
            .header(HOST, authority.as_str())
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body))?;
        let stream = connect(dial).await?;
        let mut sender = if self.url.scheme_str() == Some("https") {
            let name = ServerName::try_from(authority.host().trim_matches(['[', ']']).to_owned())?;
            start_http(self.roots.connector()?.connect(name, stream).await?).await?
        } else {
            start_http(stream).await?
        };
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes()))
    }
}

impl Roots {
    pub fn new(extra_pem: Vec<String>) -> Self {
        Self { extra_pem, connector: OnceLock::new() }
    }

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, as docs/network.md says")]
    fn connector(&self) -> Result<TlsConnector, rustls::Error> {
        let load = || {
            let mut roots = RootCertStore::empty();
            let extra = self.extra_pem.iter().map(String::as_bytes);
            roots.add_parsable_certificates(
                extra.flat_map(CertificateDer::pem_slice_iter).flatten(),
            );
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let config = ClientConfig::builder_with_provider(
                rustls::crypto::ring::default_provider().into(),
            );
            let config =
                config.with_safe_default_protocol_versions()?.with_root_certificates(roots);
            Ok(Arc::new(config.with_no_client_auth()).into())
        };
        self.connector.get_or_init(load).clone()
    }
}

/// Tries each of the endpoint's addresses in turn.
async fn connect(dial: Dialer<'_>) -> Result<TcpStream, BoxError> {
    let mut failure = BoxError::from("its host has no address");
    for attempt in 0.. {
        let socket = match dial(attempt) {
            Ok(Some(socket)) => socket,
            Ok(None) => break,
            Err(cause) => {
                failure = cause;
                // The attempts are bounded, since a launcher that has gone would fail every one.
                if attempt < bulkhead_checkpoint::MAX_SCORE_ADDRESSES { continue } else { break }
            }
        };
        let stream = TcpStream::from_std(socket.into())?;
        stream.writable().await?;
        match stream.take_error()? {
            Some(error) => failure = error.into(),
            None => return Ok(stream),
        }
    }
    Err(failure)
}

/// The connection ends with the runtime.
async fn start_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Full<Bytes>>, BoxError> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
