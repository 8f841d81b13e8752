//! The headers that repeat parts of a frame reach an HTTP server only if they agree with it.

use serde_json::{Value, json};

use super::client::Reply;
use super::servers::tool;
use super::{Client, Servers, Transport};

/// Sends one request with this header, in the box that is running.
fn send(servers: &Servers, header: &str, method: &str, params: &Value) -> Reply {
    let script = format!("{} '{header}'", servers.connection("docs"));
    Client::start(&mut servers.test_box.command("shell", &["-c", &script]))
        .request(method, params.clone())
}

#[test]
fn a_header_that_differs_from_the_frame_is_refused() {
    let servers = Servers::docs(Transport::Json);
    let port = json!({ "port": { "type": "string", "x-mcp-header": "Port" } });
    servers.list("docs", &[tool("sail", port, &[])]);
    let _listed = servers.connect("docs");
    let call = json!({ "name": "sail", "arguments": { "port": "Brest", "note": "Cork" } });
    for (name, agreeing, differing) in [
        ("Mcp-Method", "tools/call", "resources/read"),
        ("Mcp-Name", "sail", "wipe"),
        ("Mcp-Param-Port", "Brest", "Cork"),
    ] {
        let refused = send(&servers, &format!("{name}: {differing}"), "tools/call", &call);
        assert!(refused.error(-32020).contains(&name.to_lowercase()), "{refused:?}");
        assert_eq!(refused.0["status"], 400);
        send(&servers, &format!("{name}: {agreeing}"), "tools/call", &call).result();
    }
    assert_eq!(servers.seen("docs", "tools/call").len(), 3);
}

#[test]
fn the_name_header_is_respelled_with_the_uri() {
    let servers = Servers::docs(Transport::Json);
    let _running = servers.connect("docs");
    // The encoded names are `FILE:///é` and `file:///é`.
    for (uri, header, sent) in [
        ("file://localhost/%7Ea", "file://localhost/%7Ea", "file:///~a"),
        ("FILE:///é", "=?base64?RklMRTovLy/DqQ==?=", "=?base64?ZmlsZTovLy/DqQ==?="),
    ] {
        let params = json!({ "uri": uri });
        send(&servers, &format!("Mcp-Name: {header}"), "resources/read", &params).result();
        let log = servers.test_box.read("servers/docs/mock_http.log");
        let request: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
        assert_eq!(request["headers"]["mcp-name"], sent);
    }
}
