//! The codes of the checkpoint's own errors follow the version of the protocol that a request names.

use serde_json::{Value, json};

use super::{Servers, Transport, forbid_tool};

fn call(tool: &str, version: &str) -> Value {
    json!({ "name": tool, "_meta": { "io.modelcontextprotocol/protocolVersion": version } })
}

#[test]
fn a_request_of_the_newest_protocol_gets_no_retired_code() {
    for transport in [Transport::Stdio, Transport::Json] {
        let servers = Servers::docs(transport);
        servers.rules(&[&forbid_tool("no_wipe", "wipe", "")]);
        let mut client = servers.connect("docs");
        for (version, denied, unlisted) in
            [("2025-11-25", -32001, -32003), ("2026-07-28", -31001, -31003)]
        {
            let reply = client.request("tools/call", call("wipe", version));
            assert!(reply.error(denied).contains("[policy: no_wipe]"), "{reply:?}");
            client.request("tools/call", call("unlisted", version)).error(unlisted);
        }
    }
    let servers = Servers::docs(Transport::Stdio);
    servers.connect("docs").request("tools/call", call("die", "2026-07-28")).error(-31002);
}
