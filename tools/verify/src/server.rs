//! The servers behind the gateway on trial. They keep every byte that reaches them.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use bulkhead_proto::lock;
use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use rustls_pki_types::PrivateKeyDer;

use bulkhead_launcher::Authority;
use bulkhead_launcher::Result;

const MAX_REQUEST_BYTES: usize = 1 << 20;
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone, Default)]
pub(super) struct Transcript(Arc<Mutex<Vec<u8>>>);

impl Transcript {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&lock(&self.0)).into()
    }

    fn add(&self, bytes: &[u8]) {
        let mut kept = lock(&self.0);
        if kept.len() < 64 * MAX_REQUEST_BYTES {
            kept.extend(bytes);
        }
    }
}

/// Speaks HTTP/1.1 with and without TLS, and notes `greeting` for each connection. Gives its port.
pub(super) fn start(
    tls: &Arc<ServerConfig>,
    transcript: &Transcript,
    greeting: &'static str,
) -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let tls = Arc::clone(tls);
    let transcript = transcript.clone();
    std::thread::Builder::new().spawn(move || {
        for stream in listener.incoming().flatten() {
            transcript.add(greeting.as_bytes());
            let tls = Arc::clone(&tls);
            let transcript = transcript.clone();
            // A connection that fails shows in the check that made it.
            let _ = std::thread::Builder::new().spawn(move || greet(stream, tls, &transcript));
        }
    })?;
    Ok(port)
}

/// A certificate for these names, and the root that a gateway must be told to trust.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which a test server does not need"
)]
pub(super) fn certify(names: &[&str]) -> Result<(Arc<ServerConfig>, String)> {
    let root = Authority::generate("of verify's servers")?;
    let key = KeyPair::generate()?;
    let issuer = Issuer::new(
        Authority::parameters("of verify's servers")?,
        KeyPair::from_pem(&root.key_pem)?,
    );
    let mut parameters =
        CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())?;
    parameters.use_authority_key_identifier_extension = true;
    let certificate = parameters.signed_by(&key, &issuer)?;
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            )?;
    Ok((config.into(), root.certificate_pem))
}

fn greet(stream: TcpStream, tls: Arc<ServerConfig>, transcript: &Transcript) -> io::Result<()> {
    let mut first = [0];
    if stream.peek(&mut first)? == 1 && first == [TLS_HANDSHAKE] {
        return converse(
            StreamOwned::new(ServerConnection::new(tls).map_err(io::Error::other)?, stream),
            transcript,
        );
    }
    converse(stream, transcript)
}

/// Answers each request with `served` and its own head, and `/teapot` with status 418.
fn converse(mut stream: impl Read + Write, transcript: &Transcript) -> io::Result<()> {
    let mut request = String::new();
    let mut chunk = [0; 4096];
    while let (length @ 1.., ..MAX_REQUEST_BYTES) = (stream.read(&mut chunk)?, request.len()) {
        let chunk = chunk.get(..length).unwrap_or_default();
        transcript.add(chunk);
        request += &String::from_utf8_lossy(chunk);
        let Some((head, body)) = request.split_once("\r\n\r\n") else { continue };
        let lowercase = head.to_lowercase();
        let declared = lowercase
            .lines()
            .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
        if body.len() < declared.unwrap_or(0)
            || lowercase.contains("chunked") && !body.ends_with("0\r\n\r\n")
        {
            continue;
        }
        let status = if head.contains("/teapot") { "418 Teapot" } else { "200 OK" };
        let reply = format!("served {head}\n");
        let length = reply.len();
        stream.write_all(
            format!("HTTP/1.1 {status}\r\ncontent-length: {length}\r\n\r\n{reply}").as_bytes(),
        )?;
        stream.flush()?;
        request.clear();
    }
    Ok(())
}
