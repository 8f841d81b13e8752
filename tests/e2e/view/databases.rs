//! A SQLite database keeps every commit, whoever else has it open.

use super::locks::Peer;
use crate::harness::{Running, TestBox};

const COUNT: &str = "sqlite3 db 'pragma integrity_check; select count(*) from t'";
const INSERT: &str = "db.execute('insert into t values(1)').close()";

/// A writer that first waits for its input to end, so that several can start together.
const WRITER: &str = r#"import sqlite3, sys
print("ready", flush=True); sys.stdin.read()
for _ in range(10):
    db = sqlite3.connect("db", timeout=50, isolation_level=None)
    db.execute("pragma synchronous=off")
    for _ in range(5): db.execute("insert into t values(randomblob(900))")
    db.close()
"#;

#[test]
fn the_host_and_two_boxes_write_at_once_and_every_commit_is_kept() {
    for mode in ["delete", "wal"] {
        let test_box = TestBox::new();
        test_box
            .outside(&format!("sqlite3 db 'pragma journal_mode={mode}; create table t(n)'"))
            .ok();
        test_box.write("project/write.py", WRITER);
        test_box
            .write("second.toml", &test_box.read("box.toml").replace("\"state\"", "\"second\""));
        let mut commands = ["box.toml", "second.toml"].map(|config| {
            let mut command = test_box.host(crate::harness::binary());
            command.args(["shell", "--config", config, "-c", "python3 write.py"]);
            command
        });
        let mut host = test_box.host("python3");
        host.arg("write.py").current_dir(test_box.at("project"));
        let mut writers: Vec<_> =
            commands.iter_mut().chain([&mut host]).map(Running::start).collect();
        writers.iter_mut().for_each(|writer| drop(writer.expect("ready")));
        std::thread::scope(|scope| {
            for writer in writers {
                scope.spawn(|| assert_eq!(writer.finish().ok(), "ready\n"));
            }
        });
        assert_eq!(test_box.outside(COUNT).ok(), "ok\n150\n", "{mode}");
    }
}

#[test]
fn in_wal_mode_the_second_side_is_told_that_the_database_is_locked() {
    let test_box = TestBox::native();
    let mut inside = Peer::in_the_box(&test_box);
    let mut beside = Peer::in_the_box(&test_box);
    let mut host = Peer::on_the_host(&test_box);
    inside.does("db = connect(); db.executescript('pragma journal_mode=wal; create table t(n)')");
    beside.does(&format!("db = connect(); {INSERT}"));
    assert_eq!(host.ask(&format!("db = connect(); {INSERT}")), "database is locked");
    inside.does(&format!("{INSERT}; db.close()"));
    assert_eq!(host.ask(INSERT), "database is locked");
    beside.does("db.close()");

    host.does(INSERT);
    assert_eq!(inside.ask(&format!("db = connect(); {INSERT}")), "database is locked");
    let reader =
        "sqlite3.connect('file:db?mode=ro', uri=True, timeout=0).execute('select * from t')";
    assert_eq!(beside.ask(reader), "database is locked");
    host.does("db.close()");
    inside.does(&format!("{INSERT}; db.close()"));
    assert_eq!(test_box.outside(COUNT).ok(), "ok\n4\n");
}

#[test]
fn the_embedded_python_refuses_a_commit_that_would_undo_another() {
    let test_box = TestBox::portable();
    let script = r#"import os, sqlite3
def connect(): return sqlite3.connect("db", isolation_level=None)
def insert(db, name):
    try: db.execute("insert into t values(?)", [name]); print(name, "kept", flush=True)
    except sqlite3.OperationalError: print(name, "refused", flush=True)
one = connect(); one.execute("create table t(n)")
one.execute("begin"); one.execute("insert into t values('undone')"); one.execute("rollback")
two = connect()
insert(one, "a"); insert(two, "b"); insert(one, "c")
input(); insert(one, "d")
insert(connect(), "e")
"#;
    test_box.write("project/use.py", script);
    let mut running = Running::start(&mut test_box.command("shell", &["-c", "python3 use.py"]));
    running.expect("c kept");
    test_box.outside("sqlite3 db \"insert into t values('host')\"").ok();
    running.send("\n");
    let output = running.finish();
    output.says("db was changed after this connection had opened it");
    assert_eq!(output.stdout, "a kept\nb refused\nc kept\nd refused\ne kept\n");
    let rows = test_box.outside("sqlite3 db 'pragma integrity_check; select * from t'; ls db*");
    assert_eq!(rows.ok(), "ok\na\nc\nhost\ne\ndb\n");
}

#[test]
fn the_embedded_python_waits_for_the_hosts_transaction_and_leaves_its_journal_alone() {
    let test_box = TestBox::portable();
    let mut host = Peer::on_the_host(&test_box);
    host.does("db = connect(); db.execute('create table t(n)')");
    let script = r#"import sqlite3
db = sqlite3.connect("db", isolation_level=None); print("open", flush=True); input()
db.execute("begin"); db.execute("insert into t values(2)"); print("begun", flush=True); db.execute("commit")"#;
    test_box.write("project/use.py", script);
    let mut running = Running::start(&mut test_box.command("shell", &["-c", "python3 use.py"]));
    running.expect("open");
    host.does(&format!("db.execute('begin'); {INSERT}"));
    running.send("\n");
    running.expect("begun");
    host.does("db.execute('pragma busy_timeout=50000'); db.execute('commit')");
    running.finish().exits(1).says("this commit was not made");
    assert_eq!(
        test_box.outside("sqlite3 db 'pragma integrity_check; select * from t'").ok(),
        "ok\n1\n"
    );
}
