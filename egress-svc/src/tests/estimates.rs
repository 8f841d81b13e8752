//! What a model call is expected to spend, from its request.

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http::{HeaderMap, StatusCode};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use crate::limits::UNCOMPRESSED_BYTES;
use crate::usage::{Call, Estimate, Overruns, Reply, Usage};

const WINDOW: u64 = 1_048_576;
const LONGEST_OUTPUT: u64 = 131_072;

fn estimate(body: &str) -> Estimate {
    Estimate::of_body("/", "", body.as_bytes())
}

fn reply(status: u16, body: &str) -> Reply {
    let mut reply = Reply::new(StatusCode::from_u16(status).unwrap(), &HeaderMap::new());
    reply.read(body.as_bytes());
    reply
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn the_output_is_bounded_by_the_requests_own_limit_in_each_dialect() {
    for (body, bound) in [
        (r#"{"max_tokens":60}"#, 60),
        (r#"{"max_completion_tokens":20,"n":3}"#, 60),
        (r#"{"max_output_tokens":60,"max_output_tokens":1}"#, 60),
        (r#"{"generationConfig":{"maxOutputTokens":30,"candidateCount":2}}"#, 60),
        (r#"{"generation_config":{"max_output_tokens":"60"}}"#, 60),
        (r#"{"inferenceConfig":{"maxTokens":6e1}}"#, 60),
        (r#"{"prompt":["a","b"],"max_tokens":30}"#, 60),
        (r#"{"requests":[{"params":{"max_tokens":30}},{"params":{"max_tokens":1}}]}"#, 60),
        (r#"{"max_tokens":1e300,"n":1e300}"#, 1 << 40),
        (r#"{"max_tokens":null}"#, LONGEST_OUTPUT),
        (r#"{"options":{"num_predict":-1}}"#, LONGEST_OUTPUT),
        (r#"{"messages":[{"max_tokens":1,"options":{"max_tokens":1}}]}"#, LONGEST_OUTPUT),
        (r#"{"max_tokens":1} {"#, LONGEST_OUTPUT),
    ] {
        assert_eq!(estimate(body).max_output_tokens, bound, "{body}");
    }
}

#[test]
fn the_input_is_bounded_by_its_size_unless_it_brings_in_other_content() {
    for body in [
        r#"{"messages":[{"content":"See https://example.test"}],"previous_response_id":null}"#,
        r#"{"tools":[{"name":"a","input_schema":{"type":"object","properties":{"url":{"type":"string"}}}}]}"#,
        r#"{"tools":[{"type":"function"},{"functionDeclarations":[]}]}"#,
        r#"{"context_management":{"edits":[{"type":"clear_thinking_20251015"}]}}"#,
    ] {
        assert_eq!(estimate(body).max_input_tokens, body.len() as u64 + 2048, "{body}");
    }
    for body in [
        r#"{"previous_response_id":"a"}"#,
        r#"{"conversation":{"id":"a"}}"#,
        r#"{"prompt":{"id":"a"}}"#,
        r#"{"input":[{"type":"item_reference","id":"a"}]}"#,
        r#"{"cachedContent":"a"}"#,
        r#"{"messages":[{"content":[{"source":{"file_id":"a"}}]}]}"#,
        r#"{"messages":[{"content":[{"image_url":{"url":"a"}}]}]}"#,
        r#"{"contents":[{"parts":[{"inlineData":{"data":"a"}}]}]}"#,
        r#"{"tools":[{"type":"web_search_20250305"}]}"#,
        r#"{"tools":[{"google_search":{}}]}"#,
        r#"{"context_management":{"edits":[{"type":"compact_20260112"}]}}"#,
        "not JSON",
    ] {
        assert_eq!(estimate(body).max_input_tokens, WINDOW, "{body}");
    }
}

#[test]
fn a_compressed_request_is_estimated_as_it_is_uncompressed() {
    let body = format!(r#"{{"max_tokens":5,"prompt":"{}"}}"#, "tide ".repeat(2000));
    let (start, end) = body.as_bytes().split_at(100);
    let zstd = |bytes: &[u8]| compress_to_vec(bytes, CompressionLevel::Fastest);
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate.write_all(body.as_bytes()).unwrap();
    for (codings, sent) in [
        ("GZIP", [gzip(start), gzip(end)].concat()),
        ("zstd", [zstd(start), zstd(end)].concat()),
        ("deflate", deflate.finish().unwrap()),
        ("zstd, identity, gzip", gzip(&zstd(body.as_bytes()))),
    ] {
        assert_eq!(Estimate::of_body("/", codings, &sent), estimate(&body), "{codings}");
    }
    let too_large = gzip(&[b' '; 1 << 20]).repeat((UNCOMPRESSED_BYTES >> 20) as usize + 1);
    for (codings, sent) in [("br", &b"any"[..]), ("gzip", b"damaged"), ("gzip", &too_large)] {
        assert_eq!(Estimate::of_body("/", codings, sent).input_tokens, WINDOW, "{codings}");
    }
}

#[test]
fn only_a_call_that_ran_no_model_is_free() {
    let spent = |path: &str, body: &str, reply: Reply| {
        let estimate = Estimate::of_body(path, "", format!("{body:40}").as_bytes());
        let Usage { input_tokens, output_tokens, .. } =
            Call::new("api.test", path, estimate, Arc::default()).usage(&reply, 40);
        (input_tokens, output_tokens)
    };
    let limited = r#"{"max_tokens":50}"#;
    assert_eq!(spent("/", limited, Reply::Unseen), (10, 50));
    assert_eq!(spent("/", r#"{"max_tokens":50,"stream":true}"#, Reply::Unseen), (10, 1));
    assert_eq!(spent("/", r#"{"max_tokens":50,"background":true}"#, reply(200, "{}")), (10, 50));
    assert_eq!(spent("/", limited, reply(504, "")), (10, 1));
    for status in [307, 400, 429, 503, 529] {
        assert_eq!(spent("/", limited, reply(status, "")), (0, 0), "{status}");
    }
    let counting = "/v1/messages/count_tokens";
    assert_eq!(spent(counting, "{}", reply(200, r#"{"input_tokens":7}"#)), (0, 0));
    let ran = reply(200, r#"{"usage":{"input_tokens":7,"output_tokens":9}}"#);
    assert_eq!(spent(counting, "{}", ran), (7, 9));
}

#[test]
fn a_hosts_bounds_follow_what_it_has_reported() {
    let overruns = Arc::<Overruns>::default();
    let small = estimate(r#"{"max_tokens":50}"#);
    let [call, other] = ["api.test", "other.test"]
        .map(|host| Call::new(host, "/", small.clone(), Arc::clone(&overruns)));
    assert_eq!(call.bounds().max_input_tokens, WINDOW);
    for (used, bounds) in
        [((7, 9), (small.max_input_tokens, 50)), ((9000, 60), (9000, 60)), ((7, 9), (9000, 60))]
    {
        let (input, output) = used;
        let usage = format!(r#"{{"usage":{{"input_tokens":{input},"output_tokens":{output}}}}}"#);
        call.usage(&reply(200, &usage), 0);
        assert_eq!((call.bounds().max_input_tokens, call.bounds().max_output_tokens), bounds);
    }
    assert_eq!(other.bounds().max_input_tokens, WINDOW);
}

#[test]
fn the_model_is_the_paths_or_the_one_that_the_body_names() {
    for (path, body, expected) in [
        ("/v1/messages", r#"{"model":"a","messages":[{"model":"b"}]}"#, Some("a")),
        ("/v1/messages", r#"{"model":"a","Model":"b"}"#, None),
        ("/v1/messages", r#"{"model":"a b"}"#, None),
        ("/v1/messages", r#"{"model":"a""#, None),
        (
            "/v1/messages/batches",
            r#"{"requests":[{"params":{"model":"a"}},{"params":{"model":"a"}}]}"#,
            Some("a"),
        ),
        ("/v1beta/models/a:generateContent", r#"{"model":"b"}"#, Some("a")),
        ("/model/us.a-v1%3A0/converse", "{}", Some("us.a-v1:0")),
    ] {
        assert_eq!(
            Estimate::of_body(path, "", body.as_bytes()).model.as_deref(),
            expected,
            "{body}"
        );
    }
}
