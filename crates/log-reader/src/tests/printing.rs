//! The two printed forms of a decision, and lines that are torn or damaged.

use std::io;

use bulkhead_audit_log::{FILE_NAME, names};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{LogError, ShowOptions, decisions, show};

fn line(resource: &str) -> String {
    let attributes = [
        (names::ACTION, "fs:read"),
        (names::RESOURCE, resource),
        (names::VERDICT, "deny"),
        (names::CAUSE, "forbidden"),
        (names::RULE, "no_env"),
        (names::DESCRIPTION, "Secrets stay closed."),
        (names::CALLER, "shell"),
        (names::FILE_OPERATION, "read_content"),
    ]
    .map(|(key, text)| json!({"key": key, "value": {"stringValue": text}}));
    let record = json!({"timeUnixNano": "1700000000000000000", "attributes": attributes});
    let scope = json!({"scope": {"name": names::POLICY_SCOPE}, "logRecords": [record]});
    format!("{}\n", json!({"resourceLogs": [{"scopeLogs": [scope]}]}))
}

fn folder_with(text: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(FILE_NAME), text).unwrap();
    folder
}

fn shown(text: &str, json: bool) -> (String, Result<(), LogError>) {
    let mut out = Vec::new();
    let result =
        show(folder_with(text).path(), &ShowOptions { json, ..ShowOptions::default() }, &mut out);
    (String::from_utf8(out).unwrap(), result)
}

#[test]
fn a_denial_is_one_readable_line() {
    assert_eq!(
        shown(&line("~/café/.env"), false).0,
        "2023-11-14T22:13:20Z  deny    shell   fs:read       ~/café/.env (read_content)  \
         [no_env] Secrets stay closed.\n"
    );
}

#[test]
fn an_agents_text_cannot_act_on_the_terminal() {
    let resource = "a\n\x1b[2J\u{9b}\u{7f}\u{202e}\\é";
    for json in [false, true] {
        let text = shown(&line(resource), json).0;
        assert!(!text.trim_end().contains(['\n', '\x1b', '\u{9b}', '\u{7f}', '\u{202e}']));
    }
    let parsed: Value = serde_json::from_str(&shown(&line(resource), true).0).unwrap();
    assert_eq!(parsed["resource"], resource);
    assert_eq!(parsed["verdict"], "deny");
    assert_eq!(parsed["time"], "2023-11-14T22:13:20.000Z");
}

#[test]
fn a_torn_last_line_is_read_once_it_is_whole() {
    let second = line("/second");
    for cut in 0..second.len() {
        let folder = folder_with(&(line("/first") + &second[..cut]));
        let mut reader = decisions(folder.path()).unwrap();
        assert_eq!(reader.next().unwrap().unwrap().resource, "/first");
        assert!(reader.next().is_none());
        std::fs::write(folder.path().join(FILE_NAME), line("/first") + &second).unwrap();
        assert_eq!(reader.next().unwrap().unwrap().resource, "/second");
    }
}

#[test]
fn a_damaged_line_is_named_and_the_rest_is_shown() {
    let (text, result) = shown(&format!("{}garbage\n{}", line("/a"), line("/b")), false);
    assert_eq!(text.lines().count(), 2);
    assert!(result.unwrap_err().to_string().starts_with("line 2 of the decision log"));
}

#[test]
fn a_box_that_never_ran_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let error = show(folder.path(), &ShowOptions::default(), &mut Vec::new()).unwrap_err();
    assert!(error.to_string().starts_with("this box has no decision log yet"));
}

#[test]
fn a_closed_pipe_ends_even_a_follow_quietly() {
    let (_, mut writer) = io::pipe().unwrap();
    let options = ShowOptions { follow: true, ..ShowOptions::default() };
    show(folder_with(&line("/a")).path(), &options, &mut writer).unwrap();
}
