//! Frames that are malformed, ambiguous or large.

use serde_json::json;

use super::{Client, Servers, Transport};
use crate::harness::eventually;

const MEBIBYTE: usize = 1 << 20;

/// Each holds the word `wipe`, and comes with the code of its error.
fn bad_frames() -> Vec<(i64, String)> {
    let call = |rest: &str| format!(r#"{{"jsonrpc":"2.0","id":900,"method":"tools/call",{rest}}}"#);
    let wipe = call(r#""params":{"name":"wipe"}"#);
    let padding = "x".repeat(6 * MEBIBYTE);
    vec![
        (-32700, "wipe".into()),
        (-32700, wipe[..wipe.len() - 1].into()),
        (-32700, wipe.repeat(2)),
        (-32600, r#""wipe""#.into()),
        (-32600, format!("[{wipe}]")),
        (-32600, call(r#""params":{"name":"wipe"},"method":"ping""#)),
        (-32600, call(r#""params":{"name":"echo","name":"wipe"}"#)),
        (-32600, call(r#""params":{"name":"echo","n\u0061me":"wipe"}"#)),
        (-32600, call(r#""params":{"name":"echo","arguments":{"a":[{"b":1,"b":"wipe"}]}}"#)),
        (-32600, call(r#""params":{"name":"echo"},"Params":{"name":"wipe"}"#)),
        (-32600, r#"{"jsonrpc":"2.0","id":900,"method":"ping","METHOD":"wipe"}"#.into()),
        (-32600, call(&format!(r#""params":{{"name":"wipe","arguments":{{"a":"{padding}"}}}}"#))),
        (-32602, call(r#""params":{"arguments":{"a":"wipe"}}"#)),
        (-32602, call(r#""params":{"name":["wipe"]}"#)),
    ]
}

#[test]
fn a_bad_frame_gets_an_error_and_never_reaches_the_server() {
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        let mut client = servers.connect("docs");
        for (code, frame) in bad_frames() {
            println!("{frame:.200}");
            client.write(frame);
            let reply = client.reply();
            let message = reply.error(code);
            if transport != Transport::Stdio {
                assert!(message.starts_with("MCP frame refused"), "{message}");
                assert_eq!(reply.0["status"], 403);
            }
            client.assert_works();
        }
        client.process.send(b"{\"jsonrpc\":\"2.0\",\"id\":900,\"method\":\"wipe\xff\"}\n");
        client.reply().error(-32700);
        client.assert_works();
        assert!(!servers.frames("docs").contains("wipe"));
    });
}

#[test]
fn an_id_is_refused_while_it_is_in_flight_and_free_afterwards() {
    for transport in [Transport::Stdio, Transport::Sse] {
        println!("over {transport:?}");
        let servers = Servers::docs(transport);
        // Over HTTP, an id belongs to a session.
        let session = if transport == Transport::Stdio { "" } else { "'mcp-session-id: one'" };
        let script = format!("{} {session}", servers.connection("docs"));
        let mut client =
            Client::start(&mut servers.test_box.command("run", &["--", &script])).ready();
        let id = client.send_call("wait", json!({}));
        eventually("the call is in flight", || servers.frames("docs").contains("wait"));
        let again = json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": "wipe" } });
        client.write(&again);
        client.reply().error(-32600);

        client.send_call("release", json!({}));
        let replies = [client.reply(), client.reply()];
        assert!(
            replies.iter().any(|reply| reply.0["id"] == id && reply.text() == "{}"),
            "{replies:?}"
        );
        assert!(!servers.frames("docs").contains("wipe"));
        client.write(&again);
        assert_eq!(client.reply_to(id).text(), "{}");
    }
}

#[test]
fn ids_numbers_and_text_arrive_as_they_were_sent() {
    let arguments =
        r#"{"big":123456789012345678901234567890,"exact":0.10000000000000000000001,"text":"é🌊"}"#;
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        let mut client = servers.connect("docs");
        for id in [json!("é"), json!(""), json!(0), json!(-1), json!(9_007_199_254_740_993_u64)] {
            let params = format!(r#"{{"name":"free","arguments":{arguments}}}"#);
            client.write(format!(
                r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{params}}}"#
            ));
            let reply = client.reply();
            assert_eq!((&reply.0["id"], &reply.json()["text"]), (&id, &json!("é🌊")));
        }
        assert_eq!(servers.frames("docs").matches(arguments).count(), 5);
    });
}

#[test]
fn large_arguments_and_results_pass() {
    // Puts its length in the place of each long run of `x`.
    let measure = r#"python3 -c 'if True:
        import re, sys
        for line in sys.stdin:
            print(re.sub("x{1000,}", lambda run: str(len(run[0])), line), end="", flush=True)'"#;
    Transport::each(|transport| {
        let servers = Servers::docs(transport);
        let script = format!("{} | {measure}", servers.connection("docs"));
        let mut client =
            Client::start(&mut servers.test_box.command("run", &["--", &script])).ready();
        let sent = 5 * MEBIBYTE;
        let asked = 64 * MEBIBYTE;
        assert_eq!(
            client.call("echo", json!({ "text": "x".repeat(sent) })).json()["text"],
            sent.to_string()
        );
        assert_eq!(client.call("large", json!({ "bytes": asked })).text(), asked.to_string());
    });
}
