//! No link, rename, descriptor or working folder makes such a folder a way round a rule.

use rustix::process::Signal;

use super::super::MASK;
use super::{INDEX, append, ask_holder, assert_native, init, is_native, with_packages};
use crate::harness::{SECRET, eventually, processes};

const NO_INDEX: &str = r#"@id("no_index") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path like "*/index.js" };"#;
const RENAME: &str = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'";

#[test]
fn a_reload_puts_the_folder_back_in_the_view_first_or_is_refused() {
    let test_box = with_packages();
    let [_, policy] = init(&test_box, &[]);
    let mut agent = test_box.start_here();
    for holding in
        ["cd node_modules/tides", "exec 3<node_modules/tides", "exec 3<node_modules/tides/index.js"]
    {
        let holder = test_box.start_holder(&mut agent, holding);
        test_box.write(&policy, "");
        test_box.here(&["policy", "reload"]).ok();
        test_box.write(&policy, NO_INDEX);
        test_box
            .here(&["policy", "reload"])
            .exits(1)
            .says("~/project/node_modules was decided ahead");
        assert_native(&mut agent, "node_modules", true);
        agent.ask(&format!("kill {holder}; wait; rm /tmp/in /tmp/out"));
    }
    test_box.here(&["policy", "reload"]).ok();
    let refusal = agent.ask("cat node_modules/tides/index.js");
    assert!(refusal.contains("Permission denied") && !refusal.contains("high"), "{refusal}");
    assert_native(&mut agent, "node_modules", false);
    agent.finish();
    assert!(!test_box.log_lines("folder_back_in_view").is_empty());
}

#[test]
fn a_folder_that_a_process_may_hold_gets_no_other_name() {
    let test_box = with_packages();
    test_box.outside("mkdir app && mv node_modules app").ok();
    let mut agent = test_box.start_here();
    test_box.start_holder(&mut agent, "cd app/node_modules/tides");
    let attempts = |agent: &mut crate::harness::Running| {
        assert!(agent.ask(&format!("{RENAME} app web")).contains("Device or resource busy"));
        for names in ["app/node_modules old", "app/node_modules/tides tides"] {
            let refusal = agent.ask(&format!("{RENAME} {names}"));
            assert!(refusal.contains("Invalid cross-device link"), "{names}: {refusal}");
        }
        assert!(agent.ask("ln README.md app/node_modules/readme").contains("cross-device"));
        assert!(agent.ask("ln app/node_modules/tides/index.js index.js").contains("cross-device"));
    };
    assert!(agent.ask(&format!("{RENAME} app web")).contains("decided ahead; end that program"));
    attempts(&mut agent);

    // What follows is known only from the supervisor's list.
    for service in ["files", "decider"] {
        let pid = processes::service(agent.pid(), service);
        processes::signal(pid, Signal::KILL);
        eventually("the service has gone", || !processes::is_alive(pid));
        eventually("the box works again", || agent.ask("cat README.md") == "Tides\n[0]");
        attempts(&mut agent);
    }

    // The kernel detaches a mount whose lookup fails, and the holder goes on.
    agent.ask("chmod 0 app");
    if !rustix::process::geteuid().is_root() {
        eventually("the lookup fails", || agent.ask("test -e app/node_modules") == "[1]");
    }
    agent.ask("chmod 755 app");
    eventually("it is mounted again", || agent.ask(&is_native("app/node_modules")) == "[0]");
    attempts(&mut agent);

    // A copy is decided, and the holder is left with a folder that is gone.
    assert_eq!(agent.ask("mv app/node_modules web"), "[0]");
    assert!(ask_holder(&mut agent, "echo x >.envrc").contains(".envrc: "));
    assert_eq!(
        test_box.outside("find . -name .envrc -o -name index.js").ok(),
        "./web/tides/index.js\n"
    );
}

#[test]
fn a_process_that_stands_in_a_folder_which_the_host_moves_is_ended() {
    for moved in ["node_modules", "node_modules/tides"] {
        let test_box = with_packages();
        test_box.write("project/app/node_modules/other.js", "");
        let mut agent = test_box.start_here();
        let holder = test_box.start_holder(&mut agent, "cd node_modules/tides");
        assert_eq!(ask_holder(&mut agent, "cat index.js"), "high\n[0]");
        // This one has only a file of it open, and stands in another such folder.
        let reader =
            "exec 3<node_modules/tides/index.js; cd app/node_modules; sleep 600 >/dev/null 2>&1 &";
        let reader = agent.ask(&format!("({reader} printf %s $!)"));
        test_box.outside(&format!("mv {moved} src")).ok();
        assert!(agent.ask(&format!("wait {holder}")).ends_with("[137]"));
        assert_eq!(agent.ask(&format!("kill {}", reader.trim_end_matches("[0]"))), "[0]");
        agent.finish();
        assert!(!test_box.log_lines("were killed").is_empty());
    }
}

#[test]
fn a_hard_link_to_a_file_outside_such_folders_keeps_it_in_the_view() {
    let test_box = with_packages();
    test_box.outside("ln .env node_modules/tides/settings").ok();
    let script = format!("cat node_modules/tides/settings; {}", is_native("node_modules"));
    test_box.script(&script).exits(1).never_shows(SECRET);
    assert!(!test_box.log_lines("one of its files is also").is_empty());
    test_box.outside("rm node_modules/tides/settings").ok();
    let script = format!(
        "ln -s ../.env node_modules/link; cat node_modules/link; {}",
        is_native("node_modules")
    );
    assert_eq!(test_box.script(&script).ok(), format!("KEY={MASK}\n"));

    // The box cannot bring a link along by renaming the folder that has it.
    let test_box = with_packages();
    let script = "mkdir -p app/new && ln README.md app/new/readme && mv app/new app/node_modules && \
                  echo wrecked >app/node_modules/readme";
    test_box.script(script).ok();
    test_box.here(&["undo"]).ok();
    assert_eq!(test_box.read("project/README.md"), "Tides\n");

    // Package managers link to their store, and so from one such folder to another.
    let test_box = with_packages();
    test_box.outside("mkdir -p app/node_modules; ln node_modules/tides/index.js ~; ln ~/index.js app/node_modules").ok();
    let mut agent = test_box.start_here();
    test_box.start_holder(&mut agent, "cd node_modules");
    assert_native(&mut agent, "node_modules", true);
    assert!(agent.ask(&format!("{RENAME} app/node_modules src")).contains("cross-device"));
    assert!(test_box.has(INDEX) && !test_box.has("project/src"));
}

#[test]
fn a_socket_of_the_host_or_a_tool_with_less_access_keeps_it_in_the_view() {
    let test_box = with_packages();
    let listener =
        std::os::unix::net::UnixListener::bind(test_box.at("project/node_modules/s")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let connect =
        "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('node_modules/s')\"";
    test_box.script(connect).exits(1);
    assert!(listener.accept().is_err());

    test_box.outside("rm node_modules/s").ok();
    let [config, _] = init(&test_box, &[]);
    let tool = "[tool.lister]\ncommand = ['/usr/bin/tac']\nfilesystem.list = ['~/project']\n";
    append(&test_box, &config, tool);
    test_box
        .script("ls node_modules; tac node_modules/tides/index.js")
        .exits(1)
        .never_shows("high");
}
