use std::collections::BTreeMap;
use std::path::Path;

use bulkhead_bus::proto::Ask;
use bulkhead_policy::event;
use bulkhead_policy::history::{Batch, Change, FILE_NAME, Past, SPARE_EVENTS, Store};
use bulkhead_policy::home::Home;
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::{Request, describe};
use dogwood_language::Event;

use super::fixture::*;

fn response(ask: &Ask) -> Event {
    let home = Home::new(HOME);
    let request =
        Request::check(ask, describe(ask, &home, |_| false).unwrap().action, &vocabulary())
            .unwrap();
    event::at(event::indeterminate(&request), 7)
}

fn batch(changes: Vec<Change>, time: i64, window: i64) -> Batch {
    let mut batch = Batch { changes, next: 0, clock: Default::default(), windows: None };
    batch.clock.time = time;
    batch.windows = Some(reads(window).into());
    batch
}

fn reads(window: i64) -> BTreeMap<String, i64> {
    [("Box::Action response fs:read".into(), window)].into()
}

/// Each event's time is its number.
fn filled(folder: &Path, count: u64) -> Store {
    let store = Store::open(folder, false).unwrap();
    let event = response(&read("/a"));
    let append = |number| Change::Append(number, event::at(event.clone(), number as i64));
    store.commit(&batch((0..count).map(append).collect(), 0, 0)).unwrap();
    store
}

fn contents(store: &Store) -> Vec<(u64, Event)> {
    let mut events = Vec::new();
    store.replay(&reads(i64::MAX), 0, &mut |number, event| events.push((number, event))).unwrap();
    events
}

/// A change to either breaks the histories that exist: it needs a new store version.
#[test]
fn stored_events_and_clause_keys_keep_their_form() {
    let event = response(&Ask { id: "7".into(), ..read("~/a") });
    let stored = concat!(
        r#"{"time":7,"action_type":"Box::Action","action":"fs:read","kind":"response","id":"7","#,
        r#""input":{"caller":"shell","operation":{"__entity":{"type":"Box::FsReadOperation","#,
        r#""id":"read_content"}},"path":"~/a","labels":{"sensitive":false}},"output":{"result":{"__entity":"#,
        r#"{"type":"Box::FsResponseResult","id":"indeterminate"}}}}"#
    );
    assert_eq!(event::decode(stored.as_bytes()).unwrap(), event);
    assert_eq!(event::decode(&event::encode(&event).unwrap()).unwrap(), event);

    let tail = r#"when temporal { count_within(1m, Box::Action::"fs:read"::error{}) > 1 }"#;
    let (policy, _) =
        Policy::load("", &rule("forbid", "a", "fs:read", tail), &vocabulary()).unwrap();
    let key = "(cmp gt (count (ns:2:$0 tp) (formerly w:60 (and (pred [s:3:Box s:6:Action ]\
               s:7:fs:reads:5:error) (tp ns:2:$0)))) (int 1))";
    assert_eq!(policy.clauses()[0].key().as_ref(), key);
}

#[test]
fn an_event_is_pruned_only_outside_its_window_and_beyond_the_spare_ones() {
    const MONTH: i64 = 30 * 24 * 3600 * 1_000_000_000;
    let folder = tempfile::tempdir().unwrap();
    let store = filled(folder.path(), SPARE_EVENTS + 5);
    let oldest_after = |time, window| {
        store.commit(&batch(vec![Change::Prune], time, window)).unwrap();
        let events = contents(&store);
        assert!(events.is_sorted_by_key(|(number, _)| *number));
        events[0].0
    };
    assert_eq!(oldest_after(20_000, 20_000 - 2), 2);
    assert_eq!(oldest_after(20_000, 0), 5);
    assert_eq!(oldest_after(MONTH + 9_990, 0), 9_990);
}

#[test]
fn a_snapshot_has_the_last_commit_of_a_store_that_is_open_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Store::snapshot(folder.path()).unwrap().is_none());
    let store = filled(folder.path(), 10);
    let before = std::fs::read(folder.path().join(FILE_NAME)).unwrap();
    assert_eq!(contents(&Store::snapshot(folder.path()).unwrap().unwrap()), contents(&store));
    assert!(std::fs::read(folder.path().join(FILE_NAME)).unwrap() == before);
}

#[test]
fn a_missing_history_is_refused_and_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let error = Store::open(folder.path(), true).err().unwrap().to_string();
    assert!(
        error.starts_with("policy staging failed: ") && error.contains("is missing"),
        "{error}"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn another_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    drop(filled(folder.path(), 0));
    let database = redb::Database::open(folder.path().join(FILE_NAME)).unwrap();
    let transaction = database.begin_write().unwrap();
    let meta = redb::TableDefinition::<&str, u64>::new("meta");
    transaction.open_table(meta).unwrap().insert("version", 3).unwrap();
    transaction.commit().unwrap();
    drop(database);
    assert!(Store::open(folder.path(), true).err().unwrap().to_string().contains("has format 3"));
}

#[test]
fn damage_is_refused_and_left_in_place_unless_every_event_is_intact() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(FILE_NAME);
    let events = contents(&filled(folder.path(), 40));
    let whole = std::fs::read(&path).unwrap();
    let used: Vec<_> = (0..whole.len()).filter(|&at| whole[at] != 0).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for round in 0..160 {
        let mut damaged = whole.clone();
        match round {
            0 => damaged.clear(),
            1..10 => damaged.truncate(used[random.usize(..used.len())]),
            10..50 => damaged[used[random.usize(..100)]] ^= 1 << random.u8(..8),
            _ => damaged[used[random.usize(..used.len())]] ^= 1 << random.u8(..8),
        }
        std::fs::write(&path, &damaged).unwrap();
        match Store::open(folder.path(), true) {
            Ok(store) => assert!(contents(&store) == events, "round {round} lost events"),
            Err(error) => {
                assert!(error.to_string().contains("is damaged"), "{error}");
                assert!(std::fs::read(&path).unwrap() == damaged, "round {round} changed the file");
                refused += 1;
            }
        }
    }
    assert!(refused > 40, "{refused}");
}
