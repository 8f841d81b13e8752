//! curl and Python, against a stand-in for the gateway.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::harness::{Output, TestBox, run};

/// Reads a request, and returns its first line and its body.
fn request(stream: &mut impl Read) -> (String, Vec<u8>) {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    (head[0].clone(), body)
}

/// Runs `script` behind a proxy that refuses every host but `echo.test`, which returns the body.
fn behind_gateway(test_box: &TestBox, script: &str) -> Output {
    let identity = rcgen::generate_simple_self_signed(["echo.test".into()]).unwrap();
    std::fs::write(test_box.path("ca.pem"), identity.cert.pem()).unwrap();
    let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
    #[allow(deprecated, reason = "there is one provider")]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            if !request(&mut stream).0.starts_with("CONNECT echo.test:443 ") {
                write!(stream, "HTTP/1.1 403 No\r\nContent-Length: 13\r\n\r\npolicy denied")
                    .unwrap();
                continue;
            }
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let mut stream =
                StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            let body = request(&mut stream).1;
            let head = format!(
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n",
                body.len()
            );
            stream.write_all(&[head.as_bytes(), &body, b"\r\n0\r\n\r\n"].concat()).unwrap();
        }
    });
    let mut command = test_box.interpreter("bash");
    command.env("https_proxy", &proxy).env("http_proxy", &proxy);
    run(command.env("SSL_CERT_FILE", test_box.path("ca.pem")).args(["-c", script]))
}

#[test]
fn curl_reads_and_writes_the_project() {
    let test_box = TestBox::new();
    let script = "cp $SSL_CERT_FILE ca; c='curl -sS --cacert ca'; u=https://echo.test/named
        $c --data-binary @data/blob.bin -Lonew/blob --create-dirs -D head $u; cmp data/blob.bin new/blob
        $c -O -d a=@b $u; cat named; echo; head -c 12 head; echo
        $c -F f=@data/nonl.txt $u | grep -c 'nonl.txt\\|no newline'
        $c -d x -o secret $u 2>/dev/null; echo $?; $c -T secret $u 2>/dev/null; echo $?";
    let output = behind_gateway(&test_box, script);
    assert_eq!(output.stdout, "a=@b\nHTTP/1.1 200\n2\n23\n26\n", "{output:?}");
    assert_eq!(output.stderr, "bulkhead: policy denied the secret\n");
}

#[test]
fn python_goes_through_the_gateway_and_sees_its_refusals() {
    let script = "python3 - <<'E'
import requests, urllib.request, urllib.error
print(fetch('https://echo.test/', 'post', body='é')['body'], requests.put('https://echo.test', data='b').text)
print(urllib.request.urlopen('https://echo.test', b'c').read())
for scheme in 'http', 'https':
    reply = fetch(scheme + '://other.test/')
    print(reply['status'], reply['body'])
    try:
        urllib.request.urlopen(scheme + '://other.test/')
    except urllib.error.HTTPError as error:
        print(error.read())
E";
    let output = behind_gateway(&TestBox::new(), script);
    assert_eq!(
        output.stdout,
        format!("é b\nb'c'\n{}", "403 policy denied\nb'policy denied'\n".repeat(2)),
        "{output:?}"
    );
}
