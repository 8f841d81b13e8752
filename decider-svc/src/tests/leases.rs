//! A lease may change no verdict and lose no line of the log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_bus::Channel;
use bulkhead_bus::proto::{Ask, Decide, Ending, FileOperation, Leases, Role, reply, request};
use fastrand::Rng;

use super::fixture::*;

fn foresee(fixture: &Fixture, role: Role, asks: Vec<Ask>) -> Leases {
    match fixture.send(role, request::Body::Foresee(Decide { asks })).recv().unwrap() {
        reply::Body::Leases(leases) => leases,
        other => panic!("{other:?}"),
    }
}

fn is_leased(fixture: &Fixture, ask: &Ask) -> bool {
    foresee(fixture, Role::Files, vec![ask.clone()]).granted == [true]
}

/// With its term.
fn use_stream(fixture: &Fixture) -> (Channel, u64) {
    let (near, far) = Channel::pair().unwrap();
    let decider = Arc::clone(&fixture.decider);
    std::thread::spawn(move || decider.serve_use_stream(far));
    let Leases { term, .. } = near.receive().unwrap();
    (near, term)
}

fn lines(fixture: &Fixture) -> Vec<String> {
    fixture.decider.stop().unwrap();
    let line = |it: bulkhead_audit_log::Decision| {
        format!("{} {} {} {:?} {}", it.verdict, it.action, it.resource, it.operation, it.rule)
    };
    fixture.logged().into_iter().map(line).collect()
}

#[test]
fn a_box_that_uses_its_leases_gets_the_verdicts_and_the_log_of_one_that_asks() {
    let past = [
        r#"formerly within 5s Box::Action::"fs:read"::request{ input.path: "/a" }"#,
        r#"formerly within 5s Box::Action::"fs:read"::allowed{ input.labels.sensitive: true }"#,
        r#"formerly within 3s Box::Action::"fs:read"::response{ input.path: "/b", input.operation: Box::FsReadOperation::"read_metadata" }"#,
        r#"formerly within 3s Box::Action::"fs:read"::error{ input.path: "/c" }"#,
        r#"formerly within 3s Box::Action::"fs:read"::denied{}"#,
        r#"formerly within 2s Box::Action::"fs:write"::request{ input.path: context.input.path }"#,
        r#"previous within 9s Box::Action::"fs:write"::response{}"#,
        r#"bind(n, count_within(4s, Box::Action::"fs:read"::allowed{}), n >= 2)"#,
    ];
    let mut leased = 0;
    let mut asked = 0;
    let mut denied = 0;
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let rules = [0, 1].map(|number| {
            let action = ["fs:read", "fs:write"][random.usize(..2)];
            let guard = ["", r#"when { context.input.path == "/b" }"#][random.usize(..2)];
            let tail = format!("{guard} when temporal {{ {} }}", past[random.usize(..past.len())]);
            rule("forbid", &format!("r{number}"), action, &tail)
        });
        let [asking, leasing] = [(); 2].map(|()| Fixture::new(&permit_all_but(&rules)));
        let (uses, _) = use_stream(&leasing);
        let operations =
            [FileOperation::ReadContent, FileOperation::ReadMetadata, FileOperation::WriteContent];
        let mut asks: Vec<_> = (["/a", "/b", "/c", "/d", "~/customers/e"].iter())
            .flat_map(|path| operations.map(|operation| file(operation, path)))
            .collect();
        for path in ["/a", "/b", "/e"] {
            let mut look_up = file(FileOperation::ReadMetadata, path);
            if let Some(bulkhead_bus::proto::ask::Input::File(file)) = &mut look_up.input {
                file.folder = true;
            }
            asks.extend([look_up, file(FileOperation::Enumerate, path)]);
        }
        // Once, at the start: nothing that happens later may matter to a lease.
        let granted = foresee(&leasing, Role::Files, asks.clone()).granted;
        for step in 0..60 {
            let pause = random.i64(0..2);
            let which = random.usize(..asks.len());
            [&asking, &leasing].iter().for_each(|fixture| fixture.clock.pass(pause));
            let ask = Ask { id: format!("ask-{step}"), ..asks[which].clone() };
            let outcome = ended([Ending::Completed, Ending::Failed][random.usize(..2)]);
            let expected = asking.perform(ask.clone(), outcome.clone());
            if granted[which] {
                assert!(expected.permits(), "seed {seed}, step {step}");
                uses.send(&ask).unwrap();
                leased += 1;
            } else {
                assert_eq!(leasing.perform(ask, outcome), expected, "seed {seed}, step {step}");
                *if expected.permits() { &mut asked } else { &mut denied } += 1;
            }
        }
        assert_eq!(lines(&leasing), lines(&asking), "seed {seed}");
    }
    assert!(leased > 200 && asked > 200 && denied > 100, "{leased} {asked} {denied}");
}

#[test]
fn a_reload_ends_every_lease_and_logs_the_uses_that_came_before() {
    let fixture = Fixture::new(ALLOW_ALL);
    let (uses, term) = use_stream(&fixture);
    let ask = read("/a");
    assert_eq!(
        foresee(&fixture, Role::Files, vec![ask.clone()]),
        Leases { term, granted: vec![true] }
    );
    uses.send(&ask).unwrap();
    fixture.reload(&permit_all_but(&[rule("forbid", "no", "fs:read", "")]));
    assert!(uses.send(&ask).is_err() && !is_leased(&fixture, &ask));
    assert!(use_stream(&fixture).1 > term);
    assert_eq!(lines(&fixture), [r#"permit fs:read /a Some("read_content") all"#]);
}

#[test]
fn only_the_files_checkpoint_gets_one_and_only_for_a_plain_permit() {
    let fixture = Fixture::new(&permit_all_but(&[rule("forbid", "no", "fs:write", "")]));
    let asks = vec![
        read("/a"),
        write("/a"),
        spawn(&["make"]),
        Ask { floor: floor(false), ..read("/a") },
        read("/a/../b"),
    ];
    assert_eq!(
        foresee(&fixture, Role::Files, asks.clone()).granted,
        [true, false, false, false, false]
    );
    assert_eq!(foresee(&fixture, Role::Shell, asks).granted, [false; 5]);
    assert!(lines(&fixture).is_empty());
}

#[test]
fn a_use_that_no_lease_covers_shuts_the_stream_and_is_never_logged_as_a_permit() {
    let fixture = Fixture::new(&permit_all_but(&[rule("forbid", "no", "fs:write", "")]));
    let (uses, _) = use_stream(&fixture);
    uses.send(&write("/a")).unwrap();
    assert!(uses.receive::<Leases>().is_err() && uses.send(&read("/a")).is_err());
    assert_eq!(fixture.log.violation_count(Role::Files), 1);
    assert!(lines(&fixture).is_empty());
}

#[test]
fn a_log_that_cannot_be_written_ends_the_leases() {
    let fixture = Fixture::new(ALLOW_ALL);
    let (uses, _) = use_stream(&fixture);
    let ask = read("/a");
    fixture.log_full.store(true, SeqCst);
    while uses.send(&ask).is_ok() {}
    assert!(fixture.log.health().is_err() && !is_leased(&fixture, &ask));
}
