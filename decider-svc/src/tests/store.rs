use std::path::Path;

use bulkhead_bus::proto::Ask;
use dogwood_language::Event;

use super::rig::*;
use crate::history::{Change, FILE_NAME, Store, event};
use crate::home::Home;
use crate::policy::Policy;
use crate::request::{Request, describe};

fn response(ask: &Ask) -> Event {
    let home = Home::new(HOME);
    let request =
        Request::check(ask, describe(ask, &home, |_| false).unwrap().action, &vocabulary())
            .unwrap();
    event::at(event::indeterminate(&request), 7)
}

fn filled(folder: &Path, count: u64) -> Store {
    let store = Store::open(folder, false).unwrap();
    let append = |number| Change::Append((100 - number as i64, number), response(&read("/a")));
    store.commit(&(0..count).map(append).collect::<Vec<_>>(), 0).unwrap();
    store
}

fn contents(store: &Store) -> Vec<(u64, Event)> {
    let mut events = Vec::new();
    store.replay(|(_, number), event| events.push((number, event))).unwrap();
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
fn expired_events_are_pruned_and_the_rest_replay_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let store = filled(folder.path(), 10);
    store.commit(&[], 97).unwrap();
    let numbers: Vec<_> = contents(&store).into_iter().map(|(number, _)| number).collect();
    assert_eq!(numbers, [0, 1, 2, 3]);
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
    transaction.open_table(meta).unwrap().insert("version", 2).unwrap();
    transaction.commit().unwrap();
    drop(database);
    assert!(Store::open(folder.path(), true).err().unwrap().to_string().contains("has format 2"));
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
