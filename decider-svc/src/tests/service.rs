//! The service from its set-up to its stop, over a real link and a real endpoint.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

use bulkhead_bus::Channel;
use bulkhead_bus::proto::{DeciderSetup, Role, Setup, Started, Stop, decider_setup, setup};
use bulkhead_bus::service::Launch;
use bulkhead_checkpoint::Client;

use super::fixture::*;

/// Runs the service in `folder`. `launcher` gets the control link and a client.
fn run(folder: &Path, policy: &str, launcher: impl FnOnce(Channel, Client)) -> Result<(), String> {
    let sockets = tempfile::tempdir().unwrap();
    let path = format!("{}/files", sockets.path().display());
    let client = Client::new(&path).unwrap();
    let setup = DeciderSetup {
        endpoints: vec![decider_setup::Endpoint { role: Role::Files.into(), path }],
        policy: Some(decider_setup::Policy {
            path: "/a/p.dw".into(),
            text: policy.into(),
            ..Default::default()
        }),
        home: HOME.into(),
        box_id: "box-1".into(),
        history_folder: folder.display().to_string(),
        log_folder: folder.display().to_string(),
        ..DeciderSetup::default()
    };
    let setup = Setup { service: Some(setup::Service::Decider(setup)), ..Setup::default() };
    let (near, far) = Channel::pair().unwrap();
    let reloads = UnixListener::bind(sockets.path().join("reload")).unwrap();
    let descriptors = vec![
        UnixStream::pair().unwrap().0.into(),
        reloads.into(),
        tempfile::tempfile().unwrap().into(),
    ];
    let launch = Launch { setup, descriptors, control: Arc::new(far) };
    let service = std::thread::spawn(move || crate::service::run(launch));
    launcher(near, client);
    service.join().unwrap().map_err(|error| error.to_string())
}

/// Each control record as its operation, outcome and subject.
fn controls(folder: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(folder.join(bulkhead_audit_log::FILE_NAME)).unwrap();
    let mut controls = Vec::new();
    for line in text.lines().filter(|line| line.contains("strands-box.control")) {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let records = line["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array();
        for record in records.into_iter().flatten() {
            let value = |index: usize| record["attributes"][index]["value"]["stringValue"].as_str();
            controls.push([0, 1, 2].map(|index| value(index).unwrap()).join(" "));
        }
    }
    controls
}

#[test]
fn a_run_serves_until_it_is_stopped_and_logs_all_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let policy = rule("permit", "a", "fs:read", r#"when { context.input.path like "~/a/*" }"#);
    let mut late_client = None;
    run(folder.path(), &policy, |control, client| {
        let started: Started = control.receive().unwrap();
        assert_eq!((started.refused, started.named_paths.len()), (None, 1));
        assert!(client.decide(vec![read("~/a/b")]).is_ok());
        assert!(client.decide(vec![read("~/b")]).is_err());
        control.send(&Stop::default()).unwrap();
        late_client = Some(client);
    })
    .unwrap();
    let late = late_client.unwrap().decide(vec![read("~/a/b")]).unwrap_err();
    assert!(late.text.contains("the box has stopped"), "{late:?}");
    assert_eq!(bulkhead_log_reader::decisions(folder.path()).unwrap().count(), 2);
    let operations = [
        "box_started ok box-1",
        "policy_installed ok p.dw",
        "discovery_complete ok box-1",
        "box_stopped ok box-1",
    ];
    assert_eq!(controls(folder.path()), operations);
}

#[test]
fn a_closed_link_stops_the_box_as_failed() {
    let folder = tempfile::tempdir().unwrap();
    run(folder.path(), "", |control, _| drop(control.receive::<Started>().unwrap())).unwrap();
    assert_eq!(controls(folder.path()).last().unwrap(), "box_stopped refused box-1");
}

#[test]
fn a_refused_policy_is_logged_and_costs_no_history() {
    let folder = tempfile::tempdir().unwrap();
    let once = r#"when temporal { count_within(1h, Box::Action::"fs:read"::request{}) > 1 }"#;
    let policy = rule("forbid", "once", "fs:read", once) + ALLOW_ALL;
    let expect_permit = |expected: bool| {
        move |control: Channel, client: Client| {
            control.receive::<Started>().unwrap();
            assert_eq!(client.decide(vec![read("/a")]).is_ok(), expected);
        }
    };
    run(folder.path(), &policy, expect_permit(true)).unwrap();
    let refusal = run(folder.path(), "permit", |_, _| {}).unwrap_err();
    assert!(refusal.starts_with("policy file /a/p.dw will not load: "));
    assert_eq!(
        controls(folder.path())[5..],
        ["policy_refused refused p.dw", "box_stopped refused box-1"]
    );
    run(folder.path(), &policy, expect_permit(false)).unwrap();
}
