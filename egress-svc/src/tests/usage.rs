//! Token counts, as each provider reports them.

use std::sync::{Arc, Barrier};

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_checkpoint::proto::Outcome;
use http::{HeaderMap, StatusCode};

use super::fixture::*;
use crate::limits::HELD_BYTES;
use crate::usage::{Call, Estimate, Reader, Reply};

const EVENTS: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
const START: &str = r#"{"type":"message_start","message":{"usage":{"input_tokens":3,"cache_read_input_tokens":4,"output_tokens":1}}}"#;
const TEXT: &str =
    r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"sixteen bytes..."}}"#;
const COUNT: &str =
    r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":9}}"#;
const STOP: &str = r#"{"type":"message_stop"}"#;
const GEMINI_TEXT: &str = r#"{"candidates":[{"content":{"parts":[{"text":"sixteen bytes..."}]}}],"usageMetadata":{"promptTokenCount":6,"totalTokenCount":6}}"#;
const GEMINI_END: &str = r#"{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":6,"cachedContentTokenCount":4,"toolUsePromptTokenCount":1,"candidatesTokenCount":2,"thoughtsTokenCount":7}}"#;

fn events(documents: &[&str]) -> String {
    documents.iter().map(|document| format!("event: any\r\ndata: {document}\r\n\r\n")).collect()
}

fn aws_events(documents: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for document in documents {
        write_message_to(&event_stream::Message::new(document.to_string()), &mut bytes).unwrap();
    }
    bytes
}

/// For a request of 40 bytes. Also says whether the reply announced its end.
fn read(headers: &[(&'static str, &str)], body: &[u8]) -> (u64, u64, bool) {
    let headers: HeaderMap = headers
        .iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
    let mut reply = Reply::new(StatusCode::OK, &headers);
    let is_complete = body.chunks(3).fold(false, |_, chunk| reply.read(chunk));
    let call = Call::new("api.test", "/", Estimate::of_body("/", "", &[b' '; 40]), Arc::default());
    let usage = call.usage(&reply, 40);
    (usage.input_tokens, usage.output_tokens, is_complete)
}

#[test]
fn each_provider_is_read_whole_and_streamed() {
    let json = [("content-type", "application/json; charset=utf-8")];
    for document in [
        r#"{"usage":{"input_tokens":3,"cache_creation_input_tokens":4,"output_tokens":9}}"#,
        r#"{"choices":[{}],"usage":{"prompt_tokens":7,"completion_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}}"#,
        r#"{"output":{"message":{"usage":{"inputTokens":99}}},"usage":{"inputTokens":7,"outputTokens":9}}"#,
        r#"{"usage":{"prompt_tokens":7,"completion_tokens":2,"total_tokens":16}}"#,
        r#"{"usage":{"input_tokens":1,"output_tokens":1,"iterations":[{"input_tokens":2,"cache_read_input_tokens":4,"output_tokens":8},{"input_tokens":1,"output_tokens":1}]}}"#,
        GEMINI_END,
        &format!("\u{feff} [{GEMINI_TEXT},\r\n{GEMINI_END}]"),
        &format!(r#"{{"response":{GEMINI_END}}}"#),
        "{\"message\":{\"content\":\"Hi\"}}\n{\"prompt_eval_count\":7,\"eval_count\":9}\n",
    ] {
        assert_eq!(read(&json, document.as_bytes()), (7, 9, false), "{document}");
    }
    let invoked =
        [("x-amzn-bedrock-input-token-count", "7"), ("x-amzn-bedrock-output-token-count", "9")];
    assert_eq!(read(&invoked, b"any"), (7, 9, false));
    let embedding = br#"{"data":[0.25,0.5],"usage":{"prompt_tokens":7,"total_tokens":7}}"#;
    assert_eq!(read(&json, embedding), (7, 0, false));
    assert_eq!(read(&[], events(&[GEMINI_TEXT, GEMINI_END]).as_bytes()), (7, 9, false));

    for stream in [
        &[START, TEXT, COUNT, STOP][..],
        &[
            r#"{"choices":[{"delta":{"content":"Hi"}}],"usage":null}"#,
            r#"{"usage":{"prompt_tokens":7,"completion_tokens":9}}"#,
            "[DONE]",
        ],
        &[
            r#"{"delta":"Hi"}"#,
            r#"{"type":"response.completed","response":{"usage":{"input_tokens":7,"output_tokens":9}}}"#,
        ],
    ] {
        assert_eq!(
            read(&[("content-type", "text/event-stream")], events(stream).as_bytes()),
            (7, 9, true)
        );
    }
    let metrics = r#"{"type":"message_stop","amazon-bedrock-invocationMetrics":{"inputTokenCount":7,"outputTokenCount":9}}"#;
    let wrapped =
        [TEXT, metrics].map(|event| format!(r#"{{"bytes":"{}"}}"#, STANDARD.encode(event)));
    for stream in [
        [&*wrapped[0], &*wrapped[1]],
        [r#"{"delta":{"text":"Hi"}}"#, r#"{"usage":{"inputTokens":7,"outputTokens":9}}"#],
    ] {
        let headers = [("content-type", "application/vnd.amazon.eventstream")];
        assert_eq!(read(&headers, &aws_events(&stream)), (7, 9, true));
    }
}

#[test]
fn a_stream_without_its_counts_is_estimated() {
    let headers = [("content-type", "text/event-stream")];
    assert_eq!(read(&headers, events(&[START, TEXT, TEXT]).as_bytes()), (7, 8, false));
    let chat = [r#"{"choices":[{"delta":{"role":"assistant","content":"Hello"}}]}"#, "[DONE]"];
    assert_eq!(read(&headers, events(&chat).as_bytes()), (10, 2, true));
}

#[test]
fn an_event_over_the_limit_is_skipped_and_the_next_is_read() {
    let padded = |bytes: usize| format!("data:{COUNT}{}\n\n", " ".repeat(bytes - COUNT.len()));
    let most = HELD_BYTES - "data:\n".len();
    for (bytes, output) in [(most, Some(9)), (most + 1, None)] {
        let mut reader = Reader::new(&HeaderMap::new());
        assert!(reader.read((padded(bytes) + &events(&[STOP])).as_bytes()));
        assert_eq!(reader.counts().output, output);
    }
}

#[test]
fn a_reply_that_is_cut_or_of_an_unknown_shape_is_estimated() {
    for (body, input, output) in [
        ("", 10, 1),
        ("twelve bytes", 10, 3),
        (r#"{"answer":"yes"}"#, 10, 4),
        (r#"{"usage":{"input_tokens":-5}}"#, 10, 8),
        (r#"{"content":"cut here"#, 10, 5),
        (
            r#"{"choices":[{"text":"Hello"}],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#,
            10,
            2,
        ),
        (&format!(r#"[{GEMINI_TEXT},{GEMINI_TEXT},{{"cand"#), 6, 8),
    ] {
        assert_eq!(read(&[], body.as_bytes()), (input, output, false), "{body}");
    }
}

/// Its server stops between the text and the counts until the test lets it go on.
fn model() -> (Fixture, Arc<Barrier>) {
    let step = Arc::new(Barrier::new(2));
    let waiting = Arc::clone(&step);
    let stream = move |head, wire: &mut Wire| {
        wire.send(EVENTS).send_chunk(&events(&[START, TEXT]));
        waiting.wait();
        wire.send_chunk(&events(&[COUNT, STOP]));
        Some(head)
    };
    let fixture = Fixture::start(stream, Limits::default(), |_| {});
    fixture.seen().awaits_usage = true;
    (fixture, step)
}

#[test]
fn the_text_streams_and_the_last_event_waits_for_the_record() {
    for is_recorded in [true, false] {
        let (fixture, step) = model();
        fixture.seen().refuses_outcomes = !is_recorded;
        let mut client = fixture.https();
        client.send_head("POST /public", &[HOST, "Accept-Encoding: gzip"]).head().unwrap();
        assert!(client.chunk().unwrap().contains(TEXT));
        step.wait();
        assert_eq!(client.chunk().is_some(), is_recorded);
        assert_eq!(fixture.received().header("accept-encoding"), Some("identity"));
        if is_recorded {
            let outcome = fixture.outcome();
            assert_eq!(
                (outcome.status, outcome.input_tokens, outcome.output_tokens),
                (Some(200), Some(7), Some(9))
            );
        }
    }
}

#[test]
fn a_client_that_hangs_up_early_still_spends() {
    let (fixture, _never) = model();
    let mut client = fixture.https();
    client.send_head("POST /public", &[HOST]).head().and_then(|_| client.chunk()).unwrap();
    drop(client);
    let outcome = fixture.outcome();
    assert_eq!((outcome.input_tokens, outcome.output_tokens), (Some(7), Some(4)));
}

#[test]
fn a_call_that_no_rule_counts_is_counted_for_the_log_and_never_refused() {
    for is_recorded in [true, false] {
        let (fixture, step) = model();
        fixture.seen().awaits_usage = false;
        let mut client = fixture.https();
        client.send_head("POST /api/v1/messages", &[HOST, "Accept-Encoding: gzip"]).head().unwrap();
        assert!(client.chunk().unwrap().contains(TEXT));
        assert_eq!(fixture.outcome().input_tokens, None);
        fixture.seen().refuses_outcomes = !is_recorded;
        step.wait();
        assert!(client.chunk().unwrap().contains(STOP));
        assert_eq!(fixture.received().header("accept-encoding"), Some("identity"));
        if is_recorded {
            let Outcome { only_usage, input_tokens, output_tokens, .. } = fixture.outcome();
            assert_eq!((only_usage, input_tokens, output_tokens), (true, Some(7), Some(9)));
        }
    }
}

#[test]
fn without_a_rule_a_compressed_reply_passes_and_other_requests_stay_as_they_are() {
    let fixture = Fixture::replying(OK.replacen("\r\n", "\r\ncontent-encoding: gzip\r\n", 1));
    let signed = "Authorization: AWS4-HMAC-SHA256 SignedHeaders=accept-encoding;host";
    for (line, header, coding) in [
        ("POST /api/v1/messages", "Other: 1", "identity"),
        ("POST /model/a/converse", signed, "gzip"),
        ("GET /api/v1/messages", "Other: 1", "gzip"),
        ("POST /upload", "Other: 1", "gzip"),
    ] {
        let reply = fixture.https().request(line, &[HOST, "Accept-Encoding: gzip", header]);
        assert_eq!((reply.status(), &*reply.body), (200, "ok"), "{line}");
        assert_eq!(fixture.received().header("accept-encoding"), Some(coding), "{line}");
    }
}
