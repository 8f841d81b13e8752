//! `bulkhead-credential tunnel HOST PORT` is the `ProxyCommand` that takes the user's ssh through the upstream proxy.
//! It finds that in `https_proxy` and `no_proxy`.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;

pub(crate) fn run(host: &str, port: &str) -> Result<(), Box<dyn Error>> {
    let server =
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let [proxy, except] =
        ["https_proxy", "no_proxy"].map(|name| std::env::var(name).unwrap_or_default());
    let matcher = Matcher::builder().https(proxy).no(except).build();
    let (stream, received) = match matcher.intercept(&format!("https://{server}").parse::<Uri>()?) {
        Some(proxy) => tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?
            .block_on(open(&proxy, &server))?,
        None => (TcpStream::connect(&server)?, Vec::new()),
    };
    let to_server = stream.try_clone()?;
    std::thread::spawn(move || {
        drop(copy(io::stdin().lock(), &to_server));
        drop(to_server.shutdown(Shutdown::Write));
    });
    // Standard output would keep back whatever follows a line break.
    let to_ssh = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok(copy(received.chain(stream), to_ssh)?)
}

/// Also returns the server's bytes that came with the proxy's answer.
async fn open(proxy: &Intercept, server: &str) -> Result<(TcpStream, Vec<u8>), Box<dyn Error>> {
    let uri = proxy.uri();
    let host = uri
        .host()
        .filter(|_| uri.scheme_str() == Some("http"))
        .ok_or("SSH needs an http:// proxy")?;
    let stream =
        tokio::net::TcpStream::connect(format!("{host}:{}", uri.port_u16().unwrap_or(80))).await?;
    let mut request = Request::connect(server).header(HOST, server).body(String::new())?;
    request
        .headers_mut()
        .extend(proxy.basic_auth().map(|value| (PROXY_AUTHORIZATION, value.clone())));
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request).await?;
    if !response.status().is_success() {
        return Err(format!("it answered {}", response.status()).into());
    }
    let parts = hyper::upgrade::on(response).await?.downcast::<TokioIo<tokio::net::TcpStream>>();
    let parts = parts.map_err(|_| "its connection is lost")?;
    let stream = parts.io.into_inner().into_std()?;
    stream.set_nonblocking(false)?;
    Ok((stream, parts.read_buf.into()))
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for the socket. The indirection prevents that.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    io::copy(&mut from as &mut dyn Read, &mut to).map(drop)
}
