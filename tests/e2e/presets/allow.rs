//! `bulkhead allow` and `revoke`, on a box that is running.

use std::io::Write;
use std::net::TcpListener;

use super::init::{append, init};
use super::{MASK, Web, test_box};
use crate::clients::servers::reserve_port;
use crate::harness::{Running, SECRET, Sink, TestBox, binary, eventually, is_portable};

/// Pastes into a shell the command that a refusal names, and returns it.
#[track_caller]
pub(super) fn follow(test_box: &TestBox, refusal: &str) -> String {
    let (_, rest) = refusal.split_once("bulkhead allow ").unwrap_or_else(|| panic!("{refusal}"));
    let words = rest.split(['`', '\n']).next().unwrap();
    test_box.outside(&format!("{:?} allow {words}", binary())).ok();
    words.into()
}

#[test]
fn the_command_in_a_refusal_allows_that_and_no_more_until_it_is_revoked() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    let mut agent = test_box.start_in("project", &web.flags);
    let audit = "curl -s -d audit https://registry.npmjs.org/echo";
    assert_eq!(follow(&test_box, &agent.ask(audit)), "--method POST registry.npmjs.org/echo");
    assert_eq!(agent.ask(audit), "audit[0]");
    for wider in
        ["-X PUT -d x https://registry.npmjs.org/echo", "-d x https://registry.npmjs.org/other"]
    {
        assert!(agent.ask(&format!("curl -s {wider}")).contains("[default-deny]"));
    }
    let other = "curl -s -d hello https://other.test/echo";
    agent.ask(other);
    assert_eq!(web.server.paths(), ["/echo"]);
    let refusal = web.script(&test_box, other).stderr;
    assert_eq!(follow(&test_box, &refusal), "other.test");
    assert_eq!(agent.ask(other), "hello[0]");
    assert_eq!(web.script(&test_box, other).ok(), "hello");
    assert_eq!(
        test_box.here(&["allow", "--list"]).ok(),
        "--method POST registry.npmjs.org/echo\nother.test\n"
    );
    assert!(
        test_box
            .outside("cat ~/.*/*/projects/*/grants.dw ~/.*/*/*/projects/*/grants.dw")
            .stdout
            .contains("permit (")
    );

    test_box.here(&["revoke", "other.test"]).ok();
    assert!(!agent.ask(other).contains("hello"));
    test_box.here(&["revoke", "other.test"]).exits(1).says("is not granted");
    test_box.here(&["revoke", "--all"]).ok();
    assert!(agent.ask(audit).contains("[default-deny]"));
    assert_eq!(web.server.paths().len(), 3);
}

#[test]
fn a_grant_ends_with_its_time_and_never_beats_a_forbid() {
    let (test_box, sink) = (test_box(), Sink::start());
    let [_, policy] = init(&test_box, &[]);
    let rule = r#"@id("not_b") forbid (principal, action == Box::Action::"net:connect", resource) when { context.input.host == "b.test" };"#;
    append(&test_box, &policy, rule);
    let mapped = ["a", "b"].map(|name| format!("--map-host={name}.test=127.0.0.1:{}", sink.port));
    let mut agent = test_box.start_in("project", &mapped);
    test_box.here(&["allow", "a.test", "b.test", "--for", "4s"]).ok();
    assert_eq!(agent.ask("curl -s a.test/a"), "ok[0]");
    assert!(
        agent.ask("curl -s b.test/b").contains("[policy: not_b]") && sink.received("/b").is_empty()
    );
    eventually("the grant ends", || agent.ask("curl -s a.test/a").contains("[default-deny]"));
    assert_eq!(test_box.here(&["allow", "--list"]).ok(), "");
}

#[test]
fn a_project_with_no_label_takes_a_grant_while_it_runs() {
    let (test_box, sink) = (test_box(), Sink::start());
    let [config, policy] = init(&test_box, &[]);
    let plain =
        test_box.read(&config).replace("\ndefaults = true", "").replace("\npreset = \"auto\"", "");
    test_box
        .write(&config, &plain)
        .write(&policy, "permit (principal, action, resource) unless { context.input has host };");
    let mut agent =
        test_box.start_in("project", &[format!("--map-host=a.test=127.0.0.1:{}", sink.port)]);
    agent.ask("bash -c 'curl -s a.test'");
    assert!(sink.received("").is_empty());
    test_box.here(&["allow", "a.test"]).ok();
    assert_eq!(agent.ask("bash -c 'curl -s a.test'"), "ok[0]");
}

#[test]
fn a_folder_comes_and_goes_while_the_box_runs() {
    let test_box = test_box();
    test_box
        .write("data sets/é/a", "first\n")
        .write("data sets/.env", &format!("KEY={SECRET}\n"))
        .write("out/kept", "")
        .write("other/a", "no\n");
    let mut agent = test_box.start_here();
    let data = test_box.at("data sets");
    agent.ask("exec 8<README.md");
    assert!(agent.ask("cat ~/'data sets'/é/a").ends_with("[1]"));
    test_box.here(&["allow", "--read", "~/data sets", "--write", "../out"]).ok();
    assert_eq!(
        agent.ask(&format!("cat ~/'data sets'/é/a {data:?}/é/a - <&8")),
        "first\nfirst\nTides\n[0]"
    );
    assert!(agent.ask(&format!("cat {data:?}/.env")).contains(MASK));
    assert!(
        agent.ask(&format!("touch {data:?}/new")).ends_with("[1]")
            && !test_box.has("data sets/new")
    );
    assert!(agent.ask(&format!("cat {:?}", test_box.at("other/a"))).ends_with("[1]"));
    assert_eq!(agent.ask("echo made >~/out/made; rm ~/out/kept"), "[0]");
    assert_eq!(test_box.outside("cat ../out/*").ok(), "made\n");

    test_box.here(&["revoke", "--read", "../data sets", "--write", "~/out"]).ok();
    assert!(
        !agent
            .ask(&format!("cat {data:?}/é/a; echo x >{:?}", test_box.at("out/late")))
            .contains("first")
    );
    assert!(!test_box.has("out/late"));
    agent.finish().ok();
    test_box.here(&["undo"]).ok();
    assert!(test_box.has("out/kept") && !test_box.has("out/made"));
}

#[test]
fn a_folder_is_granted_for_one_run_or_for_all() {
    let test_box = test_box();
    test_box.write("data/a", "first\n").write("second/README.md", "");
    let read = format!("cat {:?}", test_box.at("data/a"));
    assert_eq!(test_box.here(&["shell", "--read", "../data", "-c", &read]).ok(), "first\n");
    test_box.script(&read).exits(1);
    test_box.here(&["allow", "--read", "../data"]).ok();
    assert_eq!(test_box.script("cat ~/data/a").ok(), "first\n");
    test_box.script("echo >~/data/a").exits(1);
    test_box.script_in("second", &read).exits(1);
    test_box.here(&["allow", "--everywhere", "--read", "../data"]).ok();
    assert_eq!(test_box.script_in("second", &read).ok(), "first\n");
}

#[test]
fn reading_a_masked_file_is_allowed_by_its_name_alone() {
    let test_box = test_box();
    test_box.write("project/prod.env", &format!("KEY={SECRET}\n"));
    let mut agent = test_box.start_here();
    let refusal = test_box.script("cat .env").never_shows(SECRET).stderr.clone();
    test_box.here(&["allow", "--read", "."]).ok();
    assert!(!agent.ask("cat .env").contains(SECRET));
    assert_eq!(follow(&test_box, &refusal), "--read ~/project/.env");
    assert!(test_box.script("cat .env").ok().contains(SECRET));
    assert!(is_portable() || agent.ask("cat .env").contains(SECRET));
    assert!(!agent.ask("cat prod.env").contains(SECRET));
    test_box.here(&["revoke", "--read", ".env"]).ok();
    assert!(!agent.ask("cat .env").contains(SECRET));
}

#[test]
fn a_variable_reaches_later_commands_and_its_value_is_not_stored() {
    let mut test_box = test_box();
    let mut agent = test_box.start_here();
    test_box.set("TIDE", "high = six o'clock");
    let show = "bash -c 'echo \"<$TIDE>\"'";
    assert_eq!(agent.ask(show), "<>\n[0]");
    test_box.here(&["allow", "--env", "TIDE"]).ok();
    assert_eq!(agent.ask(show), "<high = six o'clock>\n[0]");
    assert_eq!(test_box.script("echo $TIDE").ok(), "high = six o'clock\n");
    test_box.here(&["revoke", "--env", "TIDE"]).ok();
    assert_eq!(agent.ask(show), "<>\n[0]");
    agent.finish();
    assert_eq!(test_box.outside("grep -rl 'six o' ~").stdout, "");
}

#[test]
fn postgres_on_the_host_is_reached_by_its_usual_url_and_no_other_port_is() {
    let (mut test_box, sink) = (test_box(), Sink::start());
    let (reservation, port) = reserve_port();
    // Postgres refuses to run as root, and a user namespace gives it another name.
    let start = format!(
        "cd; PATH=$(echo /usr/lib/postgresql/*/bin | cut -d' ' -f1):$PATH
         as='unshare --map-user=nobody'; $as initdb -NU tides -A trust pg >&2 && exec $as postgres -D pg -k '' -h 127.0.0.1 -p {port}"
    );
    drop(reservation);
    let mut server = Running::start(test_box.host("bash").args(["-c", &start]));
    server.expect_error("ready to accept connections");
    let mut agent = test_box.start_here();
    test_box.set("DATABASE_URL", &format!("postgresql://tides@localhost:{port}/postgres"));
    let query = "bash -c 'psql $DATABASE_URL -Atc \"select 6 * 7\"'";
    test_box.here(&["allow", "--env", "DATABASE_URL"]).ok();
    assert!(agent.ask(query).contains("Connection refused"));
    test_box.here(&["allow", "--host-port", &port.to_string()]).ok();
    assert_eq!(agent.ask(query), "42\n[0]");
    assert_eq!(test_box.script(query).ok(), "42\n");
    for way in ["--noproxy '*'", "--noproxy ''"] {
        assert!(!agent.ask(&format!("curl -s {way} localhost:{}", sink.port)).starts_with("ok"));
    }
    assert!(sink.received("").is_empty());
    assert!(test_box.here(&["log"]).ok().contains(&format!("localhost:{port}")));

    // A connection that is open ends with its grant.
    agent.send("bash -c 'psql $DATABASE_URL -Atc \"select 1\" -c \"select pg_sleep(100)\"'\n");
    agent.expect("1\n");
    test_box.here(&["revoke", "--host-port", &port.to_string()]).ok();
    agent.expect("[2]\n");
    assert!(agent.ask(query).ends_with("[2]"));
    assert_eq!(
        test_box.here(&["shell", "--host-port", &port.to_string(), "-c", query]).ok(),
        "42\n"
    );
    crate::harness::processes::signal(server.pid(), rustix::process::Signal::QUIT);
    server.finish();
}

#[test]
fn a_host_port_comes_and_goes_while_the_box_runs() {
    let (test_box, sink) = (test_box(), Sink::start());
    let mut agent = test_box.start_here();
    let (port, get) = (sink.port.to_string(), format!("curl -s localhost:{}", sink.port));
    assert_ne!(agent.ask(&get), "ok[0]");
    test_box.here(&["allow", "--host-port", &port]).ok();
    assert_eq!(agent.ask(&get), "ok[0]");
    assert_eq!(test_box.script(&get).ok(), "ok");
    test_box.here(&["revoke", "--host-port", &port]).ok();
    assert_ne!(agent.ask(&get), "ok[0]");
    assert_eq!(sink.received("").len(), 2);
}

#[test]
fn a_tunnel_carries_what_is_not_http() {
    let test_box = test_box();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mapped = format!("--map-host=db.test={}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut it| drop(it.write_all(b"greeting\n")))
    });
    let mut agent = test_box.start_in("project", &[mapped]);
    let dial = "curl -sm 3 -px $https_proxy telnet://db.test:5432";
    assert!(!agent.ask(dial).contains("greeting"));
    test_box.here(&["allow", "--tunnel", "db.test:5432"]).ok();
    assert!(agent.ask(dial).contains("greeting"));
    test_box.here(&["revoke", "--tunnel", "db.test:5432"]).ok();
    assert!(!agent.ask(dial).contains("greeting"));
}

#[test]
fn what_would_give_everything_away_is_refused_and_the_box_grants_nothing() {
    let test_box = test_box();
    test_box.write(".ssh/id_ed25519", SECRET).write(".aws/credentials", SECRET).script("true").ok();
    test_box.outside("ln -s ~/.ssh keys; mkdir ~/papers; ln -s ~/papers out").ok();
    for words in [
        &["--read", "~"][..],
        &["--read", "/"],
        &["--read", "~/.ssh"],
        &["--read", "keys"],
        &["--write", "out"],
        &["--write", "~/papers/new"],
        &["README.md"],
        &["--read", "~/.aws/credentials"],
        &["--read", "~/missing"],
        &["--write", "~/.config"],
        &["--write", "~/.local/state/bulkhead"],
        &["--write", "/usr/bin"],
        &["--env", "HOME"],
        &["--env", "A=b"],
        &["--host-port", "0"],
        &["a.test", "*"],
        &["a.test\"); permit(principal, action, resource);//"],
    ] {
        let output = test_box.here(&[&["allow"], words].concat());
        assert!(output.exits(1).stderr.starts_with("bulkhead: "), "{words:?}");
    }
    test_box.outside(&format!("cp {:?} own", binary())).ok();
    test_box.script("./own allow a.test; ./own allow --everywhere a.test");
    assert_eq!(test_box.here(&["allow", "--list"]).ok(), "");
}
