//! What HTTP/2 adds to the ways of naming a host and of sending a body. Real clients are in `tests/e2e`.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;

use super::fixture::*;

/// HTTP/2 in TLS, in a tunnel to a server that has only HTTP/1.1.
async fn connect(fixture: &Fixture) -> (SendRequest<Full<Bytes>>, JoinHandle<hyper::Result<()>>) {
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", fixture.port)).await.unwrap();
    socket.write_all(b"CONNECT api.test:443 HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(socket.read(&mut [0; 100]).await.unwrap() > 0);
    let connector = tokio_rustls::TlsConnector::from(fixture.client.clone());
    let stream = connector
        .with_alpn(vec![b"h2".into()])
        .connect("api.test".try_into().unwrap(), socket)
        .await
        .unwrap();
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    (sender, tokio::spawn(connection))
}

async fn send(
    sender: &SendRequest<Full<Bytes>>,
    url: &str,
    headers: &[(&str, &str)],
) -> Response<Bytes> {
    let request = headers
        .iter()
        .fold(Request::post(url), |request, (name, value)| request.header(*name, *value));
    let (head, body) =
        sender.clone().send_request(request.body("hi".into()).unwrap()).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

#[tokio::test]
async fn each_stream_is_decided_and_reaches_an_older_server_in_its_own_form() {
    let fixture = Fixture::new();
    fixture.seen().denied = Some("/closed");
    let (sender, _) = connect(&fixture).await;
    let cookies = [("cookie", "a=1"), ("cookie", "b=2")];
    let (open, closed, grpc) = tokio::join!(
        send(&sender, "https://api.test/%6fpen", &cookies),
        send(&sender, "https://api.test/closed", &[]),
        send(&sender, "https://api.test/closed", &[("content-type", "application/grpc+proto")]),
    );
    assert_eq!((open.body().as_ref(), closed.status().as_u16()), (&b"ok"[..], 403));
    assert_eq!(grpc.headers()["grpc-status"], "7");
    let request = fixture.received();
    assert!(request.head.starts_with("POST /open HTTP/1.1"));
    assert_eq!(
        (request.header("host"), request.header("cookie")),
        (Some("api.test"), Some("a=1; b=2"))
    );
    assert_eq!(fixture.seen().heads.len(), 1);
}

#[tokio::test]
async fn a_stream_cannot_name_another_host() {
    let fixture = Fixture::new();
    let (sender, _) = connect(&fixture).await;
    for (url, host) in [("https://other.test/", "api.test"), ("https://api.test/", "other.test")] {
        assert_eq!(
            send(&sender, url, &[("host", host)]).await.body(),
            "request authority rejected"
        );
    }
    assert!(fixture.seen().heads.is_empty());
}

#[tokio::test]
async fn an_idle_connection_is_closed() {
    let fixture =
        Fixture::limited(OK, Limits { idle: Duration::from_millis(300), ..Limits::default() });
    let (_sender, connection) = connect(&fixture).await;
    assert!(tokio::time::timeout(READ_TIMEOUT, connection).await.is_ok());
}
