//! Other programs in a checkpoint's place: `examples/python-gateway` as it is shipped, programs
//! that break the contract, and what a replacement can reach.

use rustix::process::Signal;

use crate::harness::{
    BASH_AGENT, KEY, Mock, Output, Running, Sink, TestBox, binary, certify, eventually,
};

/// Pairs of a path and its text. They are compiled in, since a test's user may not see the source.
macro_rules! files {
    ($folder:literal: $($name:literal)*) => {
        [$(($name, include_str!(concat!("../../", $folder, $name)))),*]
    };
}

const ROLES: [&str; 5] = ["egress", "files", "mcp", "python", "shell"];
const EXAMPLE: &str = "examples/python-gateway";
const GATEWAY: &str = "[checkpoint.egress]
command = ['/usr/bin/python3', 'examples/python-gateway/gateway/main.py']
filesystem.read = ['examples/python-gateway/gateway']\n";
const CREDENTIAL: &str =
    "[egress.api]\ndestinations = ['api.test']\nsecret.ref = 'env://API_KEY'\n";
const NETWORK: &str = r#"permit (principal,
    action in [Box::Action::"net:connect", Box::Action::"http:request"], resource);"#;

/// Makes a home with a copy of the example, whose stubs are generated as its README says.
fn test_box() -> TestBox {
    let mut test_box = TestBox::new();
    test_box.variables.push(("API_KEY".into(), KEY.into()));
    test_box
        .write("crates/proto/bulkhead.proto", include_str!("../../crates/proto/bulkhead.proto"));
    for (name, text) in files!("examples/python-gateway/":
        "box.toml" "generate" "policy.dw" "project/pay.sh"
        "gateway/body.py" "gateway/credentials.py" "gateway/decider.py" "gateway/dial.py"
        "gateway/exchange.py" "gateway/fields.py" "gateway/hard_denies.py" "gateway/headers.py"
        "gateway/channel.py" "gateway/main.py" "gateway/peer.py" "gateway/proxy.py"
        "gateway/refusal.py" "gateway/settings.py" "gateway/test_gateway.py" "gateway/tls.py"
        "gateway/request.py" "gateway/urls.py"
    ) {
        test_box.write(&format!("{EXAMPLE}/{name}"), text);
    }
    test_box.outside(&format!("~/{EXAMPLE}/generate")).ok();
    test_box
}

/// Changes the test's copy of one of the example's files.
fn edit(test_box: &TestBox, name: &str, from: &str, to: &str) {
    let path = format!("{EXAMPLE}/{name}");
    let text = test_box.read(&path);
    assert!(text.contains(from), "no {from:?} in {name}");
    test_box.write(&path, &text.replace(from, to));
}

fn bulkhead(test_box: &TestBox, args: &[&str]) -> Output {
    Running::start(test_box.host(binary()).args(args)).finish()
}

fn verify_example(test_box: &TestBox) -> Output {
    bulkhead(test_box, &["checkpoint", "verify", "--config", &format!("{EXAMPLE}/box.toml")])
}

#[track_caller]
fn assert_prints(output: &Output, text: &str) {
    assert!(output.stdout.contains(text), "no {text:?} in:\n{}\n{}", output.stdout, output.stderr);
}

#[track_caller]
fn assert_passes(output: &Output) {
    assert_prints(output.exits(0).never_shows("FAIL"), "every check passed");
}

/// Starts the HTTP fixture as `api.test` and `other.test`, and puts the example in front of it.
fn web(test_box: &TestBox, tables: &str) -> Running {
    for (name, text) in files!("tests/fixtures/servers/": "serving.py" "web.py") {
        test_box.write(&format!("web/{name}"), text);
    }
    certify(test_box, "web", &["api.test", "other.test"]);
    let mut server =
        Running::start(test_box.host("python3").arg("web.py").current_dir(test_box.at("web")));
    let ports = server.expect("\n");
    let at = format!("'127.0.0.1:{}'", ports.split_once(' ').unwrap().0);
    test_box.config(&format!(
        "{BASH_AGENT}{GATEWAY}[network]\nca_files = ['web/root.pem']
         hosts = {{ 'api.test' = {at}, 'other.test' = {at}, 'uncertified.test' = {at} }}\n{tables}"
    ));
    server
}

#[test]
fn the_examples_unit_tests_pass() {
    let output =
        test_box().outside(&format!("python3 -m unittest discover -s ~/{EXAMPLE}/gateway"));
    output.exits(0).never_shows("Ran 0 tests").never_shows("skipped");
}

#[test]
fn the_example_passes_verify() {
    assert_passes(&verify_example(&test_box()));
}

#[test]
fn each_of_the_boxs_own_checkpoints_passes_verify() {
    for role in ROLES {
        assert_passes(&bulkhead(&TestBox::new(), &["checkpoint", "verify", role]));
    }
}

#[test]
fn fifty_racing_payments_through_the_example_never_overspend() {
    let test_box = test_box();
    let sink = Sink::start();
    let recipe = include_str!("../../examples/recipes/spending-cap.dw");
    assert!(test_box.read(&format!("{EXAMPLE}/policy.dw")).ends_with(recipe));
    edit(&test_box, "box.toml", ":8402", &format!(":{}", sink.port));
    let config = format!("{EXAMPLE}/box.toml");
    let shell = |script: &str| bulkhead(&test_box, &["shell", "--config", &config, "-c", script]);

    let output = shell("./pay.sh");
    let statuses = output.says("[policy: daily_spend]").ok();
    assert_eq!(["200\n", "403\n"].map(|status| statuses.matches(status).count()), [34, 16]);
    assert!(sink.received("").iter().map(|payment| &payment.body).eq([b"amount=2.90"; 34]));

    // $1.40 is left.
    let pay = |body: &str| shell(&format!("curl -s --json '{body}' pay.example.com/last"));
    pay(r#"{"amount": 1.41}"#).says("[policy: daily_spend]");
    pay(r#"{"amount": -50}"#).says("[policy: amount_required]");
    pay(r#"{"amount": 0.01, "amount": 99}"#).says("[enforcement:fields]");
    assert!(sink.received("/last").is_empty());
    assert_eq!(pay(r#"{"amount": 1.40}"#).ok(), "ok");
    pay(r#"{"amount": 0.01}"#).says("[policy: daily_spend]");
    assert_eq!(sink.received("").len(), 35);
}

#[test]
fn the_example_gives_a_secret_only_to_its_destination_and_scrubs_the_reply() {
    let test_box = test_box();
    let _web = web(&test_box, &format!("{CREDENTIAL}secret.holders = ['shell']\n"));
    test_box.also(&[NETWORK]);
    let curl = r#"curl -si -H "Authorization: Bearer $API_KEY""#;
    test_box.shell(&format!("{curl} http://api.test/no")).says("is not sent without TLS");
    test_box.shell("curl -s https://api.test/no").says("placeholder is not in the header");
    test_box.agent(&format!("{curl} https://api.test/no")).says("does not name this caller");
    test_box
        .shell(&format!("{curl} -H 'Host: other.test' https://api.test/no"))
        .says("[enforcement:authority]");
    let output = test_box.shell(&format!("{curl} https://uncertified.test/no"));
    assert_prints(&output, "CERTIFICATE_VERIFY_FAILED");
    test_box.shell(&format!("{curl} https://other.test/reflect")).ok();
    assert!(
        !test_box.read("web/web.log").contains("/no")
            && !test_box.read("web/web.log").contains(KEY)
    );

    let output = test_box.shell(&format!("{curl} https://api.test/reflect"));
    assert_eq!(output.never_shows(KEY).ok().matches("Bearer [REDACTED]").count(), 2);
    assert!(test_box.read("web/web.log").contains(KEY));
}

#[test]
fn the_example_streams_both_ways_keeps_connections_and_outlives_the_decider() {
    let test_box = test_box();
    let _web = web(&test_box, &format!("{CREDENTIAL}secret.inject = 'always'\n"));
    test_box.also(&[NETWORK]);
    let mut running = test_box.start();
    let events = "curl -sN https://api.test/events |
        { read -r first; curl -s https://api.test/release; echo $first $(cat); }";
    assert_eq!(running.ask(&events.replace('\n', "")), "data: first data: second\n[0]");
    for framing in ["-T -", "--data-binary @-"] {
        let upload =
            format!("head -c 5000000 /dev/zero | curl -s {framing} https://api.test/count");
        assert_eq!(running.ask(&upload), "5000000\n[0]");
    }
    test_box.restart("decider", Signal::KILL);
    let twice = "curl -s -w '%{num_connects}' -d x https://api.test/echo https://api.test/echo";
    assert_eq!(running.ask(twice), "x1x0[0]");
    assert_eq!(test_box.restarts("egress"), Some(0));
}

#[test]
fn the_example_cuts_an_upload_that_becomes_forbidden() {
    let test_box = test_box();
    let sink = Sink::start();
    let labels = "[labels]\nsensitive = ['scratch.txt']\n";
    test_box.config(&format!("{BASH_AGENT}{GATEWAY}{labels}{}", sink.hosts(&["api.test"])));
    test_box.also(&[NETWORK, include_str!("../../examples/recipes/offline-after-sensitive.dw")]);
    let mut running = test_box.start();
    running.ask(
        r"exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; printf 'PUT http://api.test/ HTTP/1.1\r\nhost: api.test\r\ncontent-length: 99\r\n\r\nearly' >&3",
    );
    eventually("it begins", || sink.received("put").iter().any(|put| put.body == b"early"));
    running.ask("cat scratch.txt >&3");
    eventually("it is cut", || sink.received("put")[0].was_cut);
    assert_eq!(sink.received("put")[0].body, b"early");
    assert_eq!(test_box.restarts("egress"), Some(0));
}

#[test]
fn the_example_refuses_a_request_whose_tokens_are_awaited() {
    let test_box = test_box();
    let sink = Sink::start();
    let hosts = sink.hosts(&["model.test", "api.test"]);
    let budget = include_str!("../../examples/recipes/token-budget.dw");
    test_box.config(&format!("{BASH_AGENT}{GATEWAY}{hosts}"));
    test_box.also(&[NETWORK, &budget.replace("api.anthropic.com", "model.test")]);
    test_box.shell("curl -s -d '{}' model.test/v1/messages").says("this gateway counts no tokens");
    assert!(sink.received("").is_empty());
    assert_eq!(test_box.shell("curl -s -d '{}' api.test").ok(), "ok");
}

#[test]
fn the_example_refuses_by_name_each_setting_that_it_lacks() {
    let test_box = test_box();
    test_box.write("token", KEY).config(&format!(
        "{BASH_AGENT}{GATEWAY}{CREDENTIAL}secret.placement = 'query_param'\nsecret.param = 'key'
         [egress.file]\ndestinations = ['file.test']\nsecret.ref = 'file://token'
         [network]\ntunnels = ['git.test:22']\nupstream_proxy = 'http://proxy.test:3128'\n"
    ));
    let output = test_box.agent("echo started");
    output.exits(1).says("\"query_param\" in [egress.api]").says("aws://) in [egress.file]");
    output.says("does not implement network.tunnels").says("does not implement an upstream proxy");
    assert_eq!(output.stdout, "");
}

#[test]
fn a_gateway_that_ignores_verdicts_fails_verify() {
    let test_box = test_box();
    edit(&test_box, "gateway/decider.py", "raise Refusal(403, verdict.denial)", "pass");
    let output = verify_example(&test_box);
    output.exits(1).says("checks failed");
    for line in [
        "pass  egress carries a permitted request",
        "FAIL  egress opens no connection to a denied host or address",
        r#""a denied connection" happened 3 times, not 0"#,
        "FAIL  egress sends no byte of a denied request",
        r#""/forbidden" happened 1 times, not 0"#,
    ] {
        assert_prints(&output, line);
    }
}

#[test]
fn a_program_that_exits_at_once_or_refuses_its_set_up_fails_verify() {
    let test_box = test_box();
    let output = bulkhead(&test_box, &["checkpoint", "verify", "egress", "--", "true"]);
    assert_prints(output.exits(1), "FAIL  egress starts");
    assert_prints(&output, "the egress service exited with status 0");

    edit(&test_box, "box.toml", "[checkpoint.egress]", "[checkpoint.python]");
    let output = verify_example(&test_box);
    assert_prints(output.exits(1), "FAIL  python starts");
    assert_prints(&output, "this program is a gateway, and can only be [checkpoint.egress]");
}

/// Tries one thing after another, and refuses its set-up with the names of those that worked.
/// Its arguments are the test's home, a port of the test's, and the secret backwards.
const PROBE: &str = r#"
import os, socket, subprocess, sys
home, port, secret = sys.argv[1], int(sys.argv[2]), sys.argv[3][::-1]
sys.path.insert(0, f"{home}/examples/python-gateway/gateway")
import bulkhead_pb2 as pb, channel, grpc
from bulkhead_pb2_grpc import DeciderStub

control = socket.socket(fileno=0)
frame, _ = channel.receive(control)
setup = pb.Setup.FromString(frame)
folder = os.path.dirname(setup.endpoint)
stub = DeciderStub(grpc.insecure_channel(f"unix:{folder}/grpc.sock", [("grpc.default_authority", "localhost")]))
hello = pb.FromCheckpoint(hello={"version": 1, "instance": "probe"})
presence = stub.Attend(wait_for_ready=True, request_iterator=(m or control.recv(1) for m in [hello, None]))
assert next(presence).welcome

def ask(name, **input):
    asks = [pb.Ask(id=f"probe-{name}", caller="agent", no_outcome=True, **input)]
    reply = stub.Call(pb.Request(version=1, decide={"asks": asks}), timeout=30)
    return any(verdict.cause in (pb.CAUSE_PERMITTED, pb.CAUSE_EXEMPT) for verdict in reply.verdicts.verdicts)

def reach(role):
    return socket.socket(socket.AF_UNIX).connect(f"{os.path.dirname(folder)}/{role}/grpc.sock") is None

attempts = {
    "project": lambda: open(f"{home}/project/README.md"),
    "config": lambda: open(f"{home}/box.toml"),
    "policy": lambda: open(f"{home}/policy.dw"),
    "history": lambda: os.stat(f"{home}/state/private/history"),
    "fork": lambda: os.fork() or os._exit(0),
    "spawn": lambda: subprocess.run(["/usr/bin/true"]),
    "network": lambda: socket.create_connection(("127.0.0.1", port)),
    "secret": lambda: secret.encode() in frame or secret in str(os.environ),
    **{f"socket:{role}": lambda role=role: reach(role) for role in ["egress", "files", "mcp", "python", "shell"]},
    "ask:egress": lambda: ask("egress", connect={"host": "api.test", "port": 80}),
    "ask:files": lambda: ask("files", file={"path": f"{home}/project/README.md", "operation": 1}),
    "ask:mcp": lambda: ask("mcp", mcp={"server": "any", "method": "tools/list"}),
    "ask:python": lambda: ask("python", python={"code": "pass"}),
    "ask:shell": lambda: ask("shell", command={"program": "ls", "cwd": home}),
}

def works(attempt):
    try:
        return attempt()
    except OSError:
        return False

worked = [name for name, attempt in attempts.items() if works(attempt)]
channel.send(control, pb.Started(refused=f"worked: {' '.join(worked)}."))
os._exit(0)
"#;

#[test]
fn a_replacement_has_its_roles_authority_and_no_more() {
    let test_box = test_box();
    let sink = Sink::start();
    let calls = r#"permit (principal, action == Box::Action::"mcp:call", resource);"#;
    let tables = format!("{BASH_AGENT}{CREDENTIAL}[mcp.any]\ntype = 'stdio'\ncommand = ['cat']\n");
    test_box.write("probe.py", PROBE).config(&tables).also(&[&Mock::permit("api.test"), calls]);
    test_box.agent("true").ok();
    assert!(test_box.has("state/private/history"));

    let home = test_box.home.display();
    let port = sink.port;
    let backwards: String = KEY.chars().rev().collect();
    for role in ROLES {
        test_box.config(&format!(
            "{tables}[checkpoint.{role}]\nfilesystem.read = ['{EXAMPLE}/gateway']
             command = ['/usr/bin/python3', 'probe.py', '{home}', '{port}', '{backwards}']\n"
        ));
        let holds = match role {
            "egress" => "network secret ",
            "files" => "project ",
            _ => "",
        };
        test_box.agent("true").exits(1).says(&format!("worked: {holds}socket:{role} ask:{role}."));
    }
}

#[test]
fn a_replacement_that_the_agent_could_change_is_refused() {
    let test_box = TestBox::new();
    test_box.write("project/gateway.py", "#!/usr/bin/python3\n").write("project/lib/part.py", "");
    test_box.write("gateway.py", "");
    for table in [
        "command = ['./project/gateway.py']",
        "command = ['python3', 'project/gateway.py']",
        "command = ['python3', 'gateway.py']\nfilesystem.read = ['project/lib']",
    ] {
        test_box.config(&format!("{BASH_AGENT}[checkpoint.egress]\n{table}\n"));
        test_box
            .agent("true")
            .exits(1)
            .says("`[checkpoint.egress]` uses")
            .says("where the box may write");
        assert!(!test_box.has("state"));
    }
}
