//! Each parser of the gateway's own, with what must hold of it for any input.
//!
//! `make fuzz` drives these with libFuzzer, and a test with seeded mutations of the same samples.
#![allow(clippy::unwrap_used, clippy::indexing_slicing, reason = "a panic is the finding")]

use std::sync::LazyLock;

use bulkhead_canonical::{Destination, canonical_host, canonical_path, split_authority};
use bulkhead_checkpoint::proto::egress_setup;
use http::{HeaderMap, Request};
use memchr::memmem;

use crate::credential::sigv4::{Signer, SigningScope};
use crate::dns::StubResolver;
use crate::exchange::websocket::FrameScrubber;
use crate::fields::Field;
use crate::framing::{Framing, Kind};
use crate::scrub::Scrubber;
use crate::usage::{Estimate, Reader};
use crate::{http1, http2};

const SECRET: &str = "k/y+9";

/// Takes the input, and the size of the chunks in which it arrives.
type Check = fn(&[u8], usize);

/// Each check, with samples that its parser accepts.
const TARGETS: [(Check, &[&[u8]]); 12] = [
    (http1_heads, &[b"PUT /<a>?\" HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\nGET / HTTP/1.0\n\n"]),
    (http2_heads, &[b"\0\0\x06\x01\x08\0\0\0\x01\0\x44\x02/\"\x82\0\0\x04\x09\x04\0\0\0\x01\xbe\x41\x81\x1f"]),
    (destinations, &[b"*.API.test:8443/v1/../%41/*/x", b"/a/./%2e%2E/b;c", b"[::ffff:1.2.3.4]:80"]),
    (fields, &[br#"{"a":{"b":"12.50"},"c":[1,{"a":2}]}"#, b"x=1&a=12.5&y=%41"]),
    (dns, &[b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03api\x04test\0\0\x01\0\x01"]),
    (websocket, &[b"\x01\x04a k/\x89\x05k/y+9\x80\x7e\0\x04y+9b\x88\x02\x03\xe8"]),
    (framing, &[b"\0\0\0\0\x02hi\0\0\0\0\0", b"\0\0\0\x06hi\0\0\0\x04"]),
    (scrubbing, &[b"a k/y+9 k%2Fy%2B9\nk\\/y+9 k/y"]),
    (
        usage,
        &[
            b"data: {\"message\":{\"usage\":{\"input_tokens\":3}}}\r\n\r\ndata: {\"delta\":\"hi\"}\n\ndata: [DONE]\n\n",
            br#"{"choices":[],"usage":{"prompt_tokens":1,"completion_tokens":2}}"#,
            br#"[{"candidates":[{"finishReason":"STOP"}]},{"usageMetadata":{"promptTokenCount":1}}]"#,
        ],
    ),
    (
        estimate,
        &[
            br#"{"max_tokens":9e9,"n":"3","prompt":["a","b"],"tools":[{"type":"c"}]}"#,
            b"\x28\xb5\x2f\xfd\x20\x07\x39\0\0{\"n\":2}",
        ],
    ),
    (signing, &[b"/a%2Fb/(c)?x=1,2&X-Amz-Date=3&e=%20+"]),
    (aws_scope, &[b"b.s3-eu-west-1.amazonaws.com\nCredential=K/20260101/eu-west-1/s3/aws4_request,"]),
];

/// The first byte chooses the parser, and the second the size of its chunks.
pub fn check(input: &[u8]) {
    if let [target, chunk, rest @ ..] = input {
        TARGETS[usize::from(*target) % TARGETS.len()].0(rest, usize::from(*chunk) + 1);
    }
}

pub fn samples() -> impl Iterator<Item = Vec<u8>> {
    let numbered = (0..).zip(TARGETS);
    numbered.flat_map(|(number, (_, samples))| {
        samples.iter().map(move |it| [&[number, 2], *it].concat())
    })
}

/// What is passed on needs no further change.
fn http1_heads(input: &[u8], chunk: usize) {
    let scan = |input: &[u8], chunk: usize| {
        let mut scanner = http1::Scanner::default();
        let mut passed = Vec::new();
        for piece in input.chunks(chunk) {
            scanner.input.extend(piece);
            while let Ok(Some(bytes)) = scanner.advance() {
                passed.extend(bytes);
            }
        }
        passed
    };
    let passed = scan(input, chunk);
    assert_eq!(scan(&passed, usize::MAX), passed);
}

fn http2_heads(input: &[u8], chunk: usize) {
    let scan = |chunk: usize| {
        let mut frames = http2::Frames::default();
        frames.input.extend(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        let mut passed = Vec::new();
        for piece in input.chunks(chunk) {
            frames.input.extend(piece);
            while let Some(bytes) = frames.advance().ok()? {
                passed.extend(bytes);
            }
        }
        Some(passed)
    };
    assert_eq!(scan(chunk), scan(usize::MAX));
}

fn destinations(input: &[u8], _: usize) {
    let text = String::from_utf8_lossy(input);
    if let Ok((host, _)) = split_authority(&text) {
        assert_eq!(canonical_host(&host).as_ref(), Ok(&host));
    }
    if let Ok(path) = canonical_path(&text) {
        assert_eq!(canonical_path(&path).as_ref(), Ok(&path));
        assert!(path.split('/').all(|segment| !matches!(segment, "." | "..")));
    }
    if let Ok(destination) = text.parse::<Destination>() {
        assert!(destination.overlaps(&destination));
    }
}

/// A number that is read is the one that an ordinary reader finds.
fn fields(body: &[u8], _: usize) {
    let setup = egress_setup::Field {
        json: Some("/a/b".into()),
        form: Some("a".into()),
        scale: 100,
        ..Default::default()
    };
    let field = Field::new(setup).unwrap();
    let in_json = serde_json::from_slice::<serde_json::Value>(body).ok().and_then(|json| {
        let found = json.pointer("/a/b")?;
        Some(found.as_str().map_or_else(|| found.to_string(), String::from))
    });
    let in_form =
        form_urlencoded::parse(body).find(|(key, _)| key == "a").map(|(_, value)| value.into());
    for (media, text) in
        [("application/json", in_json), ("application/x-www-form-urlencoded", in_form)]
    {
        let (head, ()) =
            Request::builder().header("content-type", media).body(()).unwrap().into_parts();
        let Ok(read) = field.read(&head, Some(body)) else { continue };
        assert_eq!(read.is_some(), text.is_some());
        if let Some((read, text)) = read.zip(text) {
            let expected = text.parse::<f64>().unwrap() * 100.0;
            assert!((read.value as f64 - expected).abs() <= expected.abs() * 1e-9);
        }
    }
}

fn dns(query: &[u8], _: usize) {
    static NAMES: LazyLock<StubResolver> = LazyLock::new(|| StubResolver::new().unwrap());
    if let Some(answer) = NAMES.answer(query) {
        assert_eq!(answer[..2], query[..2]);
        // An answer is not answered.
        assert_eq!(NAMES.answer(&answer), None);
    }
}

fn websocket(input: &[u8], chunk: usize) {
    let relay = |input: &[u8], chunk: usize| {
        let mut frames = FrameScrubber::new(Scrubber::new([SECRET]));
        input
            .chunks(chunk)
            .map(|bytes| frames.advance(bytes).ok())
            .collect::<Option<Vec<_>>>()
            .map(|all| all.concat())
    };
    let output = relay(input, chunk);
    assert_eq!(output, relay(input, usize::MAX));
    // What is passed on is itself sound frames.
    assert!(output.is_none_or(|output| relay(&output, chunk).is_some()));
}

fn framing(input: &[u8], chunk: usize) {
    for kind in [Kind::Grpc, Kind::AwsEvents] {
        let ends = |chunk: usize| -> Option<Vec<usize>> {
            let mut framing = Framing::new(kind);
            let mut ends = Vec::new();
            let mut at = 0;
            for mut rest in input.chunks(chunk) {
                while !rest.is_empty() {
                    let (part, is_end) = framing.take(&mut rest).ok()?;
                    assert!(!part.is_empty());
                    at += part.len();
                    ends.extend(is_end.then_some(at));
                }
            }
            Some(ends)
        };
        assert_eq!(ends(chunk), ends(usize::MAX));
    }
}

fn scrubbing(input: &[u8], chunk: usize) {
    for scrubber in [Scrubber::new([SECRET]), Scrubber::new([SECRET]).keeping_length()] {
        let mut scrubbing = scrubber.start();
        let mut clean: Vec<u8> =
            input.chunks(chunk).flat_map(|bytes| scrubbing.advance(bytes, false)).collect();
        clean.extend(scrubbing.advance(&[], true));
        assert_eq!(clean, scrubber.whole(input));
        assert_eq!(memmem::find(&clean, SECRET.as_bytes()), None);
        assert!(!scrubber.keeps_length() || clean.len() == input.len());
    }
}

fn usage(input: &[u8], chunk: usize) {
    let read = |chunk: usize| {
        let mut reader = Reader::new(&HeaderMap::new());
        input.chunks(chunk).for_each(|bytes| _ = reader.read(bytes));
        reader.counts()
    };
    assert_eq!(read(chunk), read(usize::MAX));
}

/// No request is free, and none is expected to spend more than its bounds.
fn estimate(body: &[u8], _: usize) {
    for codings in ["", "gzip", "zstd"] {
        let estimate = Estimate::of_body("/", codings, body);
        assert!((1..=estimate.max_input_tokens).contains(&estimate.input_tokens));
        assert!((1..=estimate.max_output_tokens).contains(&estimate.unseen_output_tokens));
    }
}

fn aws_scope(input: &[u8], _: usize) {
    let text = String::from_utf8_lossy(input);
    let (host, authorization) = text.split_once('\n').unwrap_or((&text, ""));
    let Ok(host) = canonical_host(host) else { return };
    // It goes into a header, between slashes.
    if let Some(SigningScope { service, region }) = SigningScope::new(&host, authorization) {
        assert!(
            [service, region]
                .concat()
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"/,".contains(&byte))
        );
    }
}

/// The input is a URL's path and query, whose last byte is repeated up to the size of a head.
fn signing(input: &[u8], chunk: usize) {
    let padding = input.last().map(|byte| vec![*byte; if chunk > 250 { chunk << 7 } else { 0 }]);
    for host in ["s3.amazonaws.com", "sts.amazonaws.com"] {
        let request = Request::get([input, padding.as_deref().unwrap_or_default()].concat())
            .header("host", host);
        let Ok((mut head, ())) = request.body(()).map(Request::into_parts) else { return };
        if canonical_path(head.uri.path()).is_ok()
            && let Ok(signer) = Signer::new(Default::default(), host, &head)
            && signer.encode_s3_path(&mut head).is_ok()
            && signer.sign(&mut head, std::time::SystemTime::now()).is_ok()
        {
            assert!(head.headers.contains_key("authorization"));
        }
    }
}

#[test]
fn a_url_too_long_to_sign_is_not_given_to_the_library() {
    signing(b"/?a=,", 256);
}

#[test]
fn every_parser_holds_under_mutation() {
    let mut random = fastrand::Rng::with_seed(11);
    for sample in samples() {
        for _ in 0..2000 {
            let mut input = sample.clone();
            input[1] = random.u8(..9);
            for _ in 0..random.u8(..4) {
                let at = random.usize(2..input.len());
                let other = random.usize(2..sample.len());
                match random.u8(..4) {
                    0 => input[at] = random.u8(..),
                    1 => input[at] = sample[other],
                    2 => drop(input.remove(at)),
                    _ => {
                        drop(input.splice(
                            at..at,
                            sample[other..].iter().copied().take(random.usize(1..12)),
                        ))
                    }
                }
            }
            check(&input);
        }
    }
}
