//! The bus against peers that break its rules, and a decider that is not there.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use bulkhead_bus::{Endpoint, PeerSession, ProtocolViolation, read_request};
use bulkhead_proto::v1::{
    Ask, Cause, Decide, Outcome, Recorded, Reply, Report, Request, Verdict, Verdicts, reply,
    request,
};
use prost::Message;
use tempfile::TempDir;

use crate::{Client, DEADLINE, MAX_MESSAGE_BYTES, MAX_STEPS, VERSION};

/// An endpoint that gives every request the same reply.
struct Decider {
    path: String,
    _folder: TempDir,
}

impl Decider {
    fn replying(reply: reply::Body) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = format!("{}/role", folder.path().display());
        let endpoint = Endpoint::listen(&path, PeerSession::admit).unwrap();
        std::thread::spawn(move || {
            while let Ok((_, responder)) = endpoint.receive() {
                responder.send(reply.clone());
            }
        });
        Self { path, _folder: folder }
    }

    fn giving(causes: &[Cause]) -> Self {
        let verdict = |cause: &Cause| Verdict { cause: (*cause).into(), ..Verdict::default() };
        let verdicts = causes.iter().map(verdict).collect();
        Self::replying(reply::Body::Verdicts(Verdicts { verdicts }))
    }

    /// Speaks nng's IPC framing directly, so that it can lie about the length and see the close.
    fn send_raw(&self, body: &[u8], announced: usize) -> UnixStream {
        let mut stream = UnixStream::connect(&self.path).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(b"\0SP\0\0\x30\0\0").unwrap();
        stream.read_exact(&mut [0; 8]).unwrap();
        let length = (announced as u64 + 4).to_be_bytes();
        let request_id = [0x80, 0, 0, 1];
        stream.write_all(&[&[1], &length[..], &request_id, body].concat()).unwrap();
        stream
    }
}

/// `None` if the connection was closed instead.
fn reply_on(mut stream: UnixStream) -> Option<reply::Body> {
    let mut header = [0; 13];
    if let Err(error) = stream.read_exact(&mut header) {
        assert!(matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset));
        return None;
    }
    let mut body = vec![0; u64::from_be_bytes(header[1..9].try_into().unwrap()) as usize - 4];
    stream.read_exact(&mut body).unwrap();
    Reply::decode(body.as_slice()).unwrap().body
}

fn request(version: u32) -> Vec<u8> {
    Request { version, body: Some(request::Body::Decide(Decide::default())) }.encode_to_vec()
}

fn permits(client: &Client) -> bool {
    client.decide(vec![Ask::default()]).is_ok()
}

#[test]
fn a_malformed_or_oversized_request_ends_only_its_connection() {
    let decider = Decider::giving(&[Cause::Permitted]);
    let bystander = Client::new(&decider.path).unwrap();
    let sound = request(VERSION);
    assert!(reply_on(decider.send_raw(&sound, sound.len())).is_some());
    let no_body = Request { version: VERSION, body: None }.encode_to_vec();
    let cases =
        [(&[0xff; 9][..], 9), (&[], 0), (&no_body, no_body.len()), (&sound, MAX_MESSAGE_BYTES)];
    for (body, announced) in cases {
        assert!(permits(&bystander));
        assert_eq!(reply_on(decider.send_raw(body, announced)), None);
    }
    assert!(permits(&bystander));
}

#[test]
fn a_stalled_request_holds_up_nobody() {
    let decider = Decider::giving(&[Cause::Permitted]);
    let _stalled = decider.send_raw(&[], 100);
    assert!(permits(&Client::new(&decider.path).unwrap()));
}

#[test]
fn another_version_is_refused_and_told_why() {
    let decider = Decider::giving(&[Cause::Permitted]);
    let future = request(VERSION + 1);
    let refusal = reply::Body::Refused("it speaks contract version 1, not 2".into());
    assert_eq!(reply_on(decider.send_raw(&future, future.len())), Some(refusal));
    assert!(permits(&Client::new(&decider.path).unwrap()));
}

#[test]
fn an_oversized_ask_is_denied_without_being_sent() {
    let decider = Decider::giving(&[Cause::Permitted]);
    let client = Client::new(&decider.path).unwrap();
    let ask = |bytes| vec![Ask { caller: "x".repeat(bytes), ..Ask::default() }];
    assert!(client.decide(ask(MAX_MESSAGE_BYTES)).unwrap_err().text.contains("over the limit"));
    assert!(client.decide(ask(MAX_MESSAGE_BYTES - 1024)).is_ok());
}

#[test]
fn steps_beyond_the_limit_are_refused_and_a_long_report_is_split() {
    let read = |body| read_request(&Request { version: VERSION, body: Some(body) }.encode_to_vec());
    let decide = |steps| request::Body::Decide(Decide { asks: vec![Ask::default(); steps] });
    let outcomes = vec![Outcome::default(); MAX_STEPS + 1];
    assert!(read(decide(MAX_STEPS)).is_ok());
    assert_eq!(read(decide(MAX_STEPS + 1)), Err(ProtocolViolation::TooManySteps));
    let report = request::Body::Report(Report { outcomes: outcomes.clone() });
    assert_eq!(read(report), Err(ProtocolViolation::TooManySteps));
    // Protobuf joins the asks of a field that is repeated.
    let half = Request { version: VERSION, body: Some(decide(MAX_STEPS / 2 + 1)) };
    assert_eq!(read_request(&half.encode_to_vec().repeat(2)), Err(ProtocolViolation::TooManySteps));

    let decider = Decider::replying(reply::Body::Recorded(Recorded {}));
    Client::new(&decider.path).unwrap().report(outcomes).unwrap();
}

#[test]
fn anything_but_a_permit_for_every_step_denies() {
    let deciders = [
        Decider::giving(&[]),
        Decider::giving(&[Cause::Unspecified]),
        Decider::giving(&[Cause::Permitted, Cause::Permitted]),
        Decider::replying(reply::Body::Recorded(Recorded {})),
        Decider::replying(reply::Body::Refused("no".into())),
    ];
    for decider in deciders {
        assert!(!permits(&Client::new(&decider.path).unwrap()));
    }
}

#[test]
fn an_absent_decider_denies_and_so_does_one_that_dies_before_it_replies() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/role", folder.path().display());
    let client = Client::new(&path).unwrap();
    assert_eq!(client.decide(vec![Ask::default()]).unwrap_err().cause, Cause::InternalFault);

    let (arrived, peers) = std::sync::mpsc::channel();
    let endpoint = Endpoint::listen(&path, move |peer| {
        peer.send(bulkhead_proto::v1::to_checkpoint::Body::Welcome(true))?;
        drop(arrived.send(peer));
        Ok(())
    })
    .unwrap();
    std::thread::spawn(move || drop((endpoint.receive().unwrap(), peers.recv())));
    let denial = client.decide(vec![Ask::default()]).unwrap_err();
    assert!(denial.text.contains("the decider stopped before it answered"), "{denial:?}");
}
