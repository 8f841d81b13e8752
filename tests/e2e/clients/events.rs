//! Server-sent events pass through the gateway as they come.

use super::{CREDENTIAL, NO_PROXY, web_box};

/// The server sends its second event only when it is told that the first has arrived. A gateway that
/// held the first back would hang.
fn first_event_arrives_before_the_second_is_sent(start: &str, request: &str) {
    let (test_box, web) = web_box(CREDENTIAL);
    let output = test_box.shell(&format!(
        r#"{start} curl -sSN {request} | {{
            read -r first && echo "$first" && curl -sS https://other.test/release && cat; }}"#
    ));
    assert_eq!(output.ok(), "data: first\n\ndata: second\n\n");
    assert_eq!(web.paths(), ["/events", "/release"]);
}

#[test]
fn over_http1() {
    first_event_arrives_before_the_second_is_sent("", "--http1.1 https://other.test/events");
}

#[test]
fn over_http2() {
    first_event_arrives_before_the_second_is_sent("", "--http2 https://other.test/events");
}

#[test]
fn over_plain_http_without_the_proxy_variables() {
    first_event_arrives_before_the_second_is_sent(NO_PROXY, "http://other.test/events");
}

#[test]
fn while_the_reply_is_searched_for_a_secret() {
    let request = r#"-H "x-api-key: $API_KEY" -d '{"stream":true}' https://api.test/events"#;
    first_event_arrives_before_the_second_is_sent("", request);
}
