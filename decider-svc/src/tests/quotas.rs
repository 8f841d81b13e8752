//! A role that has used up its quota is refused, and the other roles are still served.

use std::sync::{Arc, Mutex};

use bulkhead_bus::proto::{Decide, Role, reply, request};
use bulkhead_policy::decision::Decision;
use bulkhead_policy::record::Record;

use super::fixture::*;
use crate::audit::Log;
use crate::quota::MAX_WAITING_REQUESTS;

#[test]
fn a_role_with_too_many_replies_waiting_for_the_disk_is_refused_and_no_other_is() {
    let budget = |action: &str| {
        let count = format!("count_within(1h, Box::Action::{action:?}::request{{}})");
        rule("forbid", action, action, &format!("when temporal {{ {count} > 9999 }}"))
    };
    let fixture = Fixture::new(&permit_all_but(&[budget("fs:read"), budget("shell:spawn")]));
    let send = |role, ask| fixture.send(role, request::Body::Decide(Decide { asks: vec![ask] }));
    let stall = fixture.disk.stall.lock().unwrap();
    let mut waiting: Vec<_> =
        (0..MAX_WAITING_REQUESTS).map(|_| send(Role::Files, read("/a"))).collect();
    let refusal = send(Role::Files, read("/a")).try_recv().unwrap();
    assert!(matches!(refusal, reply::Body::Refused(reason) if reason.contains("too many")));
    waiting.push(send(Role::Shell, spawn(&["git"])));
    drop(stall);
    assert!(waiting.iter().all(|reply| verdicts(reply)[0].permits()));
    assert!(fixture.permits(read("/a")));
    assert_eq!([Role::Files, Role::Shell].map(|role| fixture.log.violation_count(role)), [1, 0]);
}

#[test]
fn a_role_that_has_filled_its_share_of_the_log_is_refused_and_no_other_is() {
    let stall = Arc::new(Mutex::new(()));
    let disk = Arc::clone(&stall);
    let (began, writes) = std::sync::mpsc::channel();
    let log = Log::start(
        "box-1",
        "run-1",
        bulkhead_policy::record::Record::control("box_started", "box-1", None),
        None,
        None,
        None,
        move |_| {
            began.send(()).unwrap();
            drop(disk.lock());
            Ok(())
        },
    )
    .unwrap();
    let subject =
        bulkhead_policy::request::describe(&read("/a"), &vocabulary().home, |_| false).unwrap();
    let record = |_| Record::Decision { subject: subject.clone(), decision: Decision::NoMatch };
    let stalled = stall.lock().unwrap();
    log.push_for(Role::Files, vec![record(0)]);
    assert_eq!(writes.iter().take(2).count(), 2);
    assert!(log.wait_for_room(Role::Files).is_ok());
    log.push_for(Role::Files, (0..8192).map(record).collect());
    assert!(log.wait_for_room(Role::Files).is_err());
    assert!(log.wait_for_room(Role::Shell).is_ok());
    drop(stalled);
    writes.recv().unwrap();
    assert!(log.wait_for_room(Role::Files).is_ok());
    log.close().unwrap();
}
