//! Sends Python's HTTP requests through the proxy that the environment names, on one connection
//! each.
//!
//! An HTTP library would throw away the text with which the gateway refuses a tunnel.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use bashkit::{
    HttpMethod, HttpResponse, HttpTransport, HttpTransportError, HttpTransportRequest, async_trait,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use url::{Position, Url};

use crate::escape;
use crate::job::Job;

const HEAD_BYTES: u64 = 256 << 10;
/// Headers that this module sets itself.
const FRAMING: &[&str] = &["connection", "content-length", "host", "transfer-encoding"];

pub struct Gateway(Job);

impl Gateway {
    pub fn new(job: &Job) -> Self {
        Self(job.clone())
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.0.variable(&name.to_lowercase()).or(self.0.variable(&name.to_uppercase()))
    }

    fn exchange(&self, request: &HttpTransportRequest) -> io::Result<HttpResponse> {
        let url = Url::parse(&request.url).map_err(io::Error::other)?;
        let host = url.host_str().unwrap_or_default();
        let is_direct = self.variable("no_proxy").is_some_and(|hosts| {
            hosts.split(',').any(|direct| direct.trim() == host.trim_matches(['[', ']']))
        });
        let proxy =
            if is_direct { None } else { self.variable(&format!("{}_proxy", url.scheme())) };
        let proxy = proxy.map(Url::parse).transpose().map_err(io::Error::other)?;
        let mut stream =
            TcpStream::connect(&*proxy.as_ref().unwrap_or(&url).socket_addrs(|| None)?)?;
        stream.set_read_timeout(Some(request.timeout))?;
        stream.set_write_timeout(Some(request.timeout))?;
        let path = &url[Position::BeforePath..Position::AfterQuery];
        let authority = &url[Position::BeforeHost..Position::AfterPort];
        if url.scheme() != "https" {
            let target =
                proxy.as_ref().map_or(path.to_owned(), |_| format!("http://{authority}{path}"));
            return send(stream, request, authority, &target);
        }
        if proxy.is_some() {
            let server = format!("{host}:{}", url.port().unwrap_or(443));
            stream.write_all(
                format!("CONNECT {server} HTTP/1.1\r\nHost: {server}\r\n\r\n").as_bytes(),
            )?;
            // A TLS server waits for the client to speak, so this buffer takes none of its bytes.
            let mut reader = BufReader::new(&stream);
            let answer = read_head(&mut reader)?;
            if answer.status != 200 {
                return read_body(answer, reader, request.max_response_bytes);
            }
        }
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let session = ClientConnection::new(self.tls_config()?, name.map_err(io::Error::other)?);
        send(StreamOwned::new(session.map_err(io::Error::other)?, stream), request, authority, path)
    }

    fn tls_config(&self) -> io::Result<Arc<ClientConfig>> {
        let file = self.0.variable("SSL_CERT_FILE");
        let file = file.ok_or_else(|| io::Error::other("SSL_CERT_FILE is not set"))?;
        let text = self.0.files().read(&escape::path(file))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&text).flatten());
        #[allow(deprecated, reason = "the gateway has no post-quantum key exchange either")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        Ok(Arc::new(
            config.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth(),
        ))
    }
}

#[async_trait]
impl HttpTransport for Gateway {
    /// This may block, since Python has one thread and that is waiting for the reply.
    async fn execute(
        &self,
        request: HttpTransportRequest,
    ) -> Result<HttpResponse, HttpTransportError> {
        self.exchange(&request).map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => HttpTransportError::Timeout,
            _ => HttpTransportError::Transport(error.to_string()),
        })
    }
}

fn send(
    mut stream: impl Read + Write,
    request: &HttpTransportRequest,
    host: &str,
    target: &str,
) -> io::Result<HttpResponse> {
    let method = format!("{:?}", request.method).to_uppercase();
    let mut text = format!("{method} {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n");
    for (name, value) in &request.headers {
        if !FRAMING.contains(&name.to_lowercase().as_str()) {
            text += &format!("{name}: {value}\r\n");
        }
    }
    let body = request.body.as_deref().unwrap_or_default();
    if !body.is_empty() || !matches!(request.method, HttpMethod::Get | HttpMethod::Head) {
        text += &format!("Content-Length: {}\r\n", body.len());
    }
    // A refusal may come, and the connection close, before the body has been sent.
    let sent = stream.write_all(&[text.as_bytes(), b"\r\n", body].concat());
    let mut reader = BufReader::new(stream);
    let mut answer = read_head(&mut reader).map_err(|error| sent.err().unwrap_or(error))?;
    while (100..200).contains(&answer.status) {
        answer = read_head(&mut reader)?;
    }
    if matches!(request.method, HttpMethod::Head) || matches!(answer.status, 204 | 304) {
        return Ok(answer);
    }
    read_body(answer, reader, request.max_response_bytes)
}

fn malformed() -> io::Error {
    io::Error::other("the reply is malformed or cut short")
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut bytes = Vec::new();
    reader.take(HEAD_BYTES).read_until(b'\n', &mut bytes)?;
    bytes.pop_if(|end| *end == b'\n').ok_or_else(malformed)?;
    Ok(bytes.trim_ascii().iter().copied().map(char::from).collect())
}

fn read_head(reader: &mut impl BufRead) -> io::Result<HttpResponse> {
    let reader = &mut reader.take(HEAD_BYTES);
    let status = read_line(reader)?.split(' ').nth(1).and_then(|status| status.parse().ok());
    let status = status.ok_or_else(malformed)?;
    let mut headers = Vec::new();
    while let Some((name, value)) = read_line(reader)?.split_once(':') {
        headers.push((name.to_owned(), value.trim().to_owned()));
    }
    Ok(HttpResponse { status, headers, body: Vec::new() })
}

/// Adds the body to `answer`. It may be chunked, have a length, or end with the connection.
fn read_body(answer: HttpResponse, reader: impl BufRead, limit: usize) -> io::Result<HttpResponse> {
    let header = |wanted: &str| {
        let found = answer.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.as_str())
    };
    let mut reader = reader.take(limit as u64);
    let mut body = Vec::new();
    let mut read_exactly = |reader: &mut dyn BufRead, length: Option<u64>| {
        let length = length.ok_or_else(malformed)?;
        let read = reader.take(length).read_to_end(&mut body)? as u64;
        if read == length { Ok(length) } else { Err(malformed()) }
    };
    let read = (|| match (header("transfer-encoding"), header("content-length")) {
        (Some(_), _) => loop {
            let size = read_line(&mut reader)?;
            let size = u64::from_str_radix(size.split(';').next().unwrap_or_default(), 16);
            if read_exactly(&mut reader, size.ok())? == 0 {
                return Ok(true);
            }
            read_line(&mut reader)?;
        },
        (None, Some(length)) => read_exactly(&mut reader, length.parse().ok()).map(|_| true),
        (None, None) => Ok(false),
    })();
    let read =
        read.and_then(|is_framed| if is_framed { Ok(0) } else { reader.read_to_end(&mut body) });
    if reader.limit() == 0 {
        return Err(io::Error::other(format!("the reply is over the limit of {limit} bytes")));
    }
    read.map(|_| HttpResponse { body, ..answer })
}
