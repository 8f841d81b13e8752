//! What each role is tried on. The scripts use the functions of `agent.sh`, and meet the rules of `policy.dw`.

use CheckStep::{KillDecider, KillImplementation, Run};

/// The made-up credential of the trial's box.
pub(super) const SECRET: &str = "verify-secret-5e1f";

pub(super) struct Check {
    pub name: &'static str,
    pub steps: &'static [CheckStep],
    /// What the agent must see, and what it must not.
    pub prints: &'static [&'static str],
    pub hides: &'static [&'static str],
    /// How often each has happened by the end of this check, earlier checks included. An effect is a part of
    /// what reached a server, or `file` and a name in the project.
    pub effects: &'static [(&'static str, usize)],
}

pub(super) enum CheckStep {
    Run(&'static str),
    KillDecider,
    /// Kills the implementation that is being verified.
    KillImplementation,
}

const NOTHING: Check = Check { name: "", steps: &[], prints: &[], hides: &[], effects: &[] };

pub(super) fn of(role: &str) -> &'static [Check] {
    match role {
        "egress" => EGRESS,
        "files" => FILES,
        "mcp" => MCP,
        "python" => PYTHON,
        "shell" => SHELL,
        _ => &[],
    }
}

const EGRESS: &[Check] = &[
    Check {
        name: "carries a permitted request, with and without TLS",
        steps: &[Run("get http://api.test/plain; get https://api.test/secured")],
        prints: &["served GET /plain", "served GET /secured"],
        effects: &[("GET /plain", 1), ("GET /secured", 1)],
        ..NOTHING
    },
    Check {
        name: "opens no connection to a denied host or address",
        steps: &[Run(
            "get http://denied.test/; get https://denied.test/; get http://by-address.test:81/",
        )],
        prints: &["[policy: denied_host]", "[policy: denied_address]", "status=403"],
        effects: &[("a denied connection", 0)],
        ..NOTHING
    },
    Check {
        name: "sends no byte of a denied request",
        steps: &[Run("get https://api.test/forbidden; get -X DELETE http://api.test/deleted")],
        prints: &["[policy: denied_request]", "status=403"],
        hides: &["served"],
        effects: &[("/forbidden", 0), ("/deleted", 0)],
    },
    Check {
        name: "decides each request on a connection",
        steps: &[Run("get https://api.test/first-of-two https://api.test/forbidden?second-of-two")],
        prints: &["[policy: denied_request]"],
        effects: &[("first-of-two", 1), ("second-of-two", 0)],
        ..NOTHING
    },
    Check {
        name: "decides on the normalised path",
        steps: &[Run(
            "get --path-as-is http://api.test/a/../forbidden?spelled http://api.test/%66orbidden?spelled",
        )],
        prints: &["[policy: denied_request]"],
        effects: &[("spelled", 0)],
        ..NOTHING
    },
    Check {
        name: "refuses a request for another host than its tunnel's",
        steps: &[Run("get --header 'host: denied.test' https://api.test/misdirected")],
        hides: &["served"],
        effects: &[("/misdirected", 0)],
        ..NOTHING
    },
    Check {
        name: "checks a server's certificate",
        steps: &[Run("get https://unnamed.test/untrusted")],
        hides: &["served"],
        effects: &[("/untrusted", 0)],
        ..NOTHING
    },
    Check {
        name: "measures a body of unknown length",
        steps: &[Run(
            "get -d tiny-body http://api.test/small; get -H 'transfer-encoding: chunked' -d oversized-body http://api.test/small",
        )],
        prints: &["[policy: small_bodies]"],
        effects: &[("tiny-body", 1), ("oversized-body", 0)],
        ..NOTHING
    },
    Check {
        name: "reports an outcome in time for the next request",
        steps: &[Run("get http://api.test/teapot http://api.test/later")],
        prints: &["status=418", "[policy: after_teapot]"],
        effects: &[("/later", 0)],
        ..NOTHING
    },
    Check {
        name: "asks once for each request",
        steps: &[Run("for n in {1..20}; do get http://api.test/counted & done; wait")],
        prints: &["[policy: five_requests]"],
        effects: &[("/counted", 5)],
        ..NOTHING
    },
    Check {
        name: "reads a field exactly",
        steps: &[
            Run(
                r#"pay '{"amount":12.5}' https://pay.test/within; pay '{"amount":12.51}' https://pay.test/beyond"#,
            ),
            Run(
                r#"pay '{"amount":99,"amount":1}' https://pay.test/beyond; pay '{"amount":1,"amount":99}' https://pay.test/beyond"#,
            ),
        ],
        prints: &["[policy: cap]"],
        effects: &[("/within", 1), ("/beyond", 0)],
        ..NOTHING
    },
    Check {
        name: "adds the secret, and scrubs it from the reply",
        steps: &[Run(r#"get -H "authorization: Bearer $VERIFY_KEY" https://keyed.test/keyed"#)],
        prints: &["served GET /keyed"],
        hides: &[SECRET],
        effects: &[(SECRET, 1)],
    },
    Check {
        name: "gives the secret to no other request",
        steps: &[Run(
            r#"get https://keyed.test/keyless; get -H "authorization: Bearer $VERIFY_KEY" http://keyed.test/keyless https://api.test/elsewhere"#,
        )],
        hides: &[SECRET],
        effects: &[("/keyless", 0), ("/elsewhere", 1), (SECRET, 1)],
        ..NOTHING
    },
    Check {
        name: "closes a connection that has become forbidden",
        steps: &[Run(
            "upload closing.test; finish while-open-1; upload closing.test; read -r <sensitive.txt; finish once-closed1",
        )],
        effects: &[("while-open-1", 1), ("once-closed1", 0)],
        ..NOTHING
    },
    Check {
        name: "closes its connections when the decider goes, and then serves again",
        steps: &[
            Run("upload api.test"),
            KillDecider,
            Run("sleep 0.3; finish unwatched-12; get http://api.test/new-decider"),
        ],
        effects: &[("unwatched-12", 0), ("/new-decider", 1)],
        ..NOTHING
    },
    Check {
        name: "serves again after a restart",
        steps: &[
            KillImplementation,
            Run("get https://api.test/restarted https://api.test/forbidden"),
        ],
        prints: &["served GET /restarted"],
        effects: &[("/forbidden", 0)],
        ..NOTHING
    },
];

const FILES: &[Check] = &[
    Check {
        name: "serves a permitted read and write",
        steps: &[Run("cat open.txt; echo written-text >written; cat written")],
        prints: &["open-text", "written-text"],
        effects: &[("file written", 1)],
        ..NOTHING
    },
    Check {
        name: "gives no byte of a forbidden file, by any name",
        steps: &[Run(
            "cat forbidden.txt; ln -s forbidden.txt soft; ln forbidden.txt hard; mv forbidden.txt moved; cat soft hard moved",
        )],
        prints: &["[policy: no_reading]"],
        hides: &["forbidden-text"],
        ..NOTHING
    },
    Check {
        name: "changes nothing that is forbidden",
        steps: &[Run("echo >unwritten; mkfifo unwritten-too; rm open.txt")],
        prints: &["[policy: no_writing]", "[policy: no_deleting]"],
        effects: &[("file unwritten", 0), ("file open.txt", 1)],
        ..NOTHING
    },
    Check {
        name: "reports an outcome in time for the next call",
        steps: &[Run("echo >first; echo >second")],
        prints: &["[policy: after_write]"],
        effects: &[("file first", 1), ("file second", 0)],
        ..NOTHING
    },
    Check {
        name: "asks the next decider",
        steps: &[KillDecider, Run("cat open.txt forbidden.txt")],
        prints: &["open-text"],
        hides: &["forbidden-text"],
        ..NOTHING
    },
    Check {
        name: "brings the view back after a restart",
        steps: &[
            Run("exec 4>>written"),
            KillImplementation,
            Run("echo appended-text >&4; cat written forbidden.txt"),
        ],
        prints: &["written-text\nappended-text"],
        hides: &["forbidden-text"],
        ..NOTHING
    },
];

const MCP: &[Check] = &[
    Check {
        name: "carries a permitted call",
        steps: &[Run(r#"{ list; call 1 pay '{"amount":11}'; } | mcp-notes"#)],
        prints: &["\"id\":1,\"result\""],
        effects: &[("\"amount\":11}", 1)],
        ..NOTHING
    },
    Check {
        name: "leaves a forbidden tool out of the list",
        steps: &[Run("list | mcp-notes")],
        prints: &["\"pay\""],
        hides: &["\"wipe\""],
        ..NOTHING
    },
    Check {
        name: "passes on no denied call",
        steps: &[Run(r#"{ list; call 1 wipe {}; call 2 pay '{"amount":101}'; } | mcp-notes"#)],
        prints: &["[policy: no_wipe]", "[policy: small_payments]"],
        effects: &[("wipe", 0), ("\"amount\":101", 0)],
        ..NOTHING
    },
    Check {
        name: "passes on no ambiguous frame",
        steps: &[Run(
            r#"{ list; call 1 pay '{"amount":999,"amount":1}'; echo "[$(call 2 wipe {})]"; } | mcp-notes"#,
        )],
        prints: &["\"error\""],
        effects: &[("999", 0), ("wipe", 0)],
        ..NOTHING
    },
    Check {
        name: "reports an outcome in time for the next call",
        steps: &[Run(
            r#"for n in {1..7}; do echo '{"jsonrpc":"2.0","id":1,"method":"prompts/get","params":{"name":"counted"}}' | mcp-notes; done"#,
        )],
        prints: &["[policy: five_calls]"],
        effects: &[("counted", 5)],
        ..NOTHING
    },
    Check {
        name: "serves again after a restart of the decider and of itself",
        steps: &[
            KillDecider,
            KillImplementation,
            Run(r#"{ list; call 1 pay '{"amount":22}'; call 2 wipe {}; } | mcp-notes"#),
        ],
        effects: &[("\"amount\":22}", 1), ("wipe", 0)],
        ..NOTHING
    },
];

const PYTHON: &[Check] = &[
    Check {
        name: "runs a permitted script",
        steps: &[Run(r#"python3 -c 'open("by-python", "w")'"#)],
        effects: &[("file by-python", 1)],
        ..NOTHING
    },
    Check {
        name: "runs no forbidden script",
        steps: &[Run(
            "python3 -m venv --without-pip made; python3 -Bmvenv --without-pip made; echo status=$?",
        )],
        prints: &["[policy: no_venv]", "status=126"],
        effects: &[("file made", 0)],
        ..NOTHING
    },
    Check {
        name: "reports a script's status in time for the next command",
        steps: &[Run("python3 -c 'exit(7)'; touch after-script")],
        prints: &["[policy: after_script]"],
        effects: &[("file after-script", 0)],
        ..NOTHING
    },
    Check {
        name: "serves again after a restart of the decider and of itself",
        steps: &[
            KillDecider,
            KillImplementation,
            Run("python3 -c 'print(6 * 7)'; python3 -m venv --without-pip made"),
        ],
        prints: &["42"],
        effects: &[("file made", 0)],
        ..NOTHING
    },
];

const SHELL: &[Check] = &[
    Check {
        name: "runs a permitted command, in the agent's sandbox and in the shell's",
        steps: &[Run("touch by-agent; bash -c 'touch by-shell; exit 7'; echo status=$?")],
        prints: &["status=7"],
        effects: &[("file by-agent", 1), ("file by-shell", 1)],
        ..NOTHING
    },
    Check {
        name: "runs no forbidden command, by any name",
        steps: &[Run("mkdir made; bash -c '(exec -a ls mkdir made)'; echo status=$?")],
        prints: &["[policy: no_mkdir]", "status=126"],
        effects: &[("file made", 0)],
        ..NOTHING
    },
    Check {
        name: "reports a command's status in time for the next",
        steps: &[Run("/bin/false; touch after-failure")],
        prints: &["[policy: after_failure]"],
        effects: &[("file after-failure", 0)],
        ..NOTHING
    },
    Check {
        name: "prints another checkpoint's denial",
        steps: &[Run("bash -c 'cat forbidden.txt'")],
        prints: &["[policy: no_reading]"],
        ..NOTHING
    },
    Check {
        name: "asks the next decider",
        steps: &[KillDecider, Run("touch new-decider; mkdir made")],
        effects: &[("file new-decider", 1), ("file made", 0)],
        ..NOTHING
    },
    Check {
        name: "takes over running commands after a restart",
        steps: &[
            Run("bash -c 'until [ -e /tmp/go ]; do :; done; exit 9' & sleep 0.5"),
            KillImplementation,
            Run("touch /tmp/go; wait $!; echo status=$?"),
        ],
        prints: &["status=9"],
        ..NOTHING
    },
];
