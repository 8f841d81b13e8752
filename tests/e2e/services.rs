//! Each service has the one thing that it needs, and lacks the rest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::harness::processes::{self, file, status};
use crate::harness::{BASH_AGENT, KEY, Mock, TestBox, eventually};

fn memory_holds(pid: i32, text: &str) -> bool {
    let memory = File::open(file(pid, "mem")).unwrap();
    let maps = fs::read_to_string(file(pid, "maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let mut bounds =
            line.split(['-', ' ']).map(|bound| u64::from_str_radix(bound, 16).unwrap());
        let start = bounds.next().unwrap();
        let end = bounds.next().unwrap();
        let mut bytes = vec![0; (end - start) as usize];
        // A mapping may be gone by now.
        memory.read_exact_at(&mut bytes, start).is_ok()
            && memchr::memmem::find(&bytes, text.as_bytes()).is_some()
    })
}

#[test]
fn each_service_holds_only_its_own() {
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
    test_box.config(&format!("{BASH_AGENT}{}", mock.tables())).also(&[&Mock::permit("model.test")]);
    let mut running = test_box.start();
    let request = r#"bash -c 'curl -so /dev/null -w "%{http_code}" -H "x-api-key: $MODEL_KEY" -d {} https://model.test/messages'"#;
    assert_eq!(running.ask(request), "200[0]");

    let host_network = fs::read_link("/proc/self/ns/net").unwrap();
    let holdings = |pid: i32| {
        let sees = |path: &std::path::Path| {
            file(pid, "root").join(path.strip_prefix("/").unwrap()).exists()
        };
        let mut held = Vec::new();
        held.extend(
            (fs::read_link(file(pid, "ns/net")).unwrap() == host_network)
                .then_some("network".into()),
        );
        held.extend(memory_holds(pid, KEY).then_some("secret".into()));
        for path in [
            "project",
            "state/private/history",
            "state/private/mcp",
            "box.toml",
            "policy.dw",
            "mock",
        ] {
            held.extend(sees(&test_box.at(path)).then_some(path.to_owned()));
        }
        for role in ["egress", "files", "git", "mcp", "python", "shell"] {
            held.extend(
                sees(format!("/.bulkhead/bus/{role}/bus.sock").as_ref())
                    .then_some(format!("bus/{role}")),
            );
        }
        held.join(" ")
    };
    for (name, expected) in [
        (
            "decider",
            "state/private/history bus/egress bus/files bus/git bus/mcp bus/python bus/shell",
        ),
        ("egress", "network secret bus/egress"),
        ("files", "project bus/files"),
        ("git", "bus/git"),
        ("mcp", "state/private/mcp bus/mcp"),
        ("python", "bus/python"),
        ("shell", "bus/shell"),
    ] {
        let pid = processes::service(running.pid(), name);
        assert_eq!(holdings(pid), expected, "{name}");
        assert_eq!(fs::read(file(pid, "environ")).unwrap(), b"", "{name}");
        let confinement =
            ["Seccomp", "NoNewPrivs", "CapEff", "CapBnd"].map(|key| status(pid, key).unwrap());
        assert_eq!(confinement, ["2", "1", "0000000000000000", "0000000000000000"], "{name}");
    }

    let inits = ["agent", "shell"]
        .map(|caller| processes::find(running.pid(), &["bulkhead-init", caller]).unwrap());
    for pid in
        inits.into_iter().flat_map(|init| [vec![init], processes::descendants(init)].concat())
    {
        assert!(!memory_holds(pid, KEY), "{:?}", status(pid, "Name"));
    }
    running.finish().ok();
    test_box.outside(&format!("grep -rlE '{KEY}|PRIVATE KEY' ../state")).exits(1);
}

/// The service is started before the policy is read, in a sandbox that has only the project.
#[cfg(target_os = "linux")]
#[test]
fn the_files_service_gets_a_folder_that_only_the_policy_names_and_no_other() {
    let test_box = TestBox::new();
    test_box.write("named/a", "named\n").write("unnamed/a", "unnamed\n");
    test_box.also(&[r#"permit (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "~/named/*" };"#]);
    let mut running = test_box.start();
    assert_eq!(running.ask("bash -c 'cat ../named/a'"), "named\n[0]");
    let is_files =
        |pid: &i32| fs::read(file(*pid, "cmdline")).is_ok_and(|line| line == b"bulkhead-files\0");
    let all = || processes::descendants(running.pid()).into_iter().filter(is_files);
    eventually("one files service is left", || all().count() == 1);
    let root = file(all().next().unwrap(), "root");
    let sees = |path| root.join(test_box.at(path).strip_prefix("/").unwrap()).exists();
    assert_eq!(["named/a", "unnamed/a"].map(sees), [true, false]);
    assert_eq!(test_box.restarts("files"), Some(0));
}

#[cfg(target_os = "linux")]
#[test]
fn a_service_whose_thread_fails_is_started_again() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let test_box = TestBox::new();
    let mut running = test_box.start();
    let status: serde_json::Value =
        serde_json::from_str(test_box.bulkhead("status", &["--json"]).ok()).unwrap();
    // The admin socket's thread starts with its first client, and fails if it can open no descriptor.
    let decider = Pid::from_raw(test_box.service("decider")["pid"].as_i64().unwrap() as i32);
    prlimit(decider, Resource::Nofile, Rlimit { current: Some(8), maximum: Some(8) }).unwrap();
    let _client =
        std::os::unix::net::UnixStream::connect(status["admin_socket"].as_str().unwrap()).unwrap();
    crate::harness::eventually("the decider is restarted", || {
        test_box.restarts("decider") == Some(1)
    });
    assert!(test_box.read("state/private/decider.log").contains("a thread has failed"));
    assert_eq!(running.ask("bash -c 'cat README.md'"), "Tides\n[0]");
    running.finish().ok();
}
