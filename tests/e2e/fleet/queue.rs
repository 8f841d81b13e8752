//! The fleet's workers, which take their tasks from a real NATS server.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FIVE_STEPS, TEMPLATE, assert_five_steps, column, results, test_box};
use crate::harness::{Running, TestBox, WAIT_TIMEOUT, certify, eventually, processes};

struct Nats {
    servers: Vec<Running>,
    ports: Vec<u16>,
    url: String,
}

impl Nats {
    fn start(test_box: &TestBox, count: usize, more: &str) -> Self {
        let free: Vec<_> =
            (0..2 * count).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let mut ports: Vec<_> =
            free.into_iter().map(|listener| listener.local_addr().unwrap().port()).collect();
        let peers = ports.split_off(count);
        let routes: Vec<_> =
            peers.iter().map(|port| format!("'nats://127.0.0.1:{port}'")).collect();
        let start = |index: usize| {
            let cluster = format!(
                "cluster {{ name: test, listen: '127.0.0.1:{}', routes: [{}] }}",
                peers[index],
                routes.join(", ")
            );
            let cluster = if count > 1 { cluster.as_str() } else { "" };
            let config = format!(
                "server_name: n{index}\nlisten: '127.0.0.1:{}'\njetstream {{ store_dir: 'n{index}' }}\n{cluster}\n{more}\n",
                ports[index]
            );
            test_box.write(&format!("n{index}.conf"), &config);
            let mut server = Running::start(
                test_box.host("/usr/sbin/nats-server").args(["-c", &format!("n{index}.conf")]),
            );
            server.expect_error("Server is ready");
            server
        };
        let servers = (0..count).map(start).collect();
        let urls = ports.iter().map(|port| format!("nats://127.0.0.1:{port}"));
        Self { servers, url: urls.collect::<Vec<_>>().join(","), ports }
    }

    fn flags(&self) -> [&str; 2] {
        ["--nats", &self.url]
    }

    fn worker(&self, test_box: &TestBox, flags: &[&[&str]]) -> Running {
        let mut worker =
            Running::start(&mut test_box.fleet(&[&["worker"], &self.flags(), &flags.concat()]));
        worker.expect_error("at once from the queue");
        worker
    }

    /// Asks JetStream itself, on one of the servers.
    fn api(&self, server: usize, subject: &str) -> Value {
        let mut stream = TcpStream::connect(("127.0.0.1", self.ports[server])).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        write!(
            stream,
            "CONNECT {{\"verbose\":false}}\r\nSUB reply 1\r\nPUB $JS.API.{subject} reply 0\r\n\r\n"
        )
        .unwrap();
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        serde_json::from_str(&lines.find(|line| line.starts_with('{')).unwrap()).unwrap()
    }
}

/// `E2E_TASKS` sets the number of tasks.
#[test]
fn each_task_has_one_result_though_a_worker_and_the_streams_leader_are_killed() {
    let count =
        std::env::var("E2E_TASKS").ok().and_then(|count| count.parse().ok()).unwrap_or(36_usize);
    let test_box = test_box();
    let nats = Nats::start(&test_box, 3, "");
    let workers: Vec<_> =
        (0..3).map(|_| nats.worker(&test_box, &[&["--jobs", "2", "--lease", "3s"]])).collect();
    test_box.tasks((0..count).map(|id| json!({ "id": id, "steps": FIVE_STEPS })));
    let mut running = Running::start(
        test_box
            .host("sh")
            .args(["-c", r#""$0" fleet run tasks.jsonl "$@" >results"#])
            .arg(crate::harness::binary())
            .args(nats.flags()),
    );
    let wait_for = |wanted: usize| {
        for least in (0..=wanted).rev().step_by(50).collect::<Vec<_>>().into_iter().rev() {
            eventually("results come", || {
                test_box.fleet_status(&[])["jobs"][0]["done"]
                    .as_u64()
                    .is_some_and(|done| done >= least as u64)
            });
        }
    };
    wait_for(count / 4);
    processes::signal(workers[0].pid(), Signal::KILL);
    let info = nats.api(0, "STREAM.INFO.bulkhead_tasks");
    let leader: usize = info["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap();
    assert!(
        info["state"]["messages"].as_u64() > Some(6) && info["config"]["num_replicas"] == 3,
        "{info}"
    );
    processes::signal(nats.servers[leader].pid(), Signal::KILL);
    wait_for(count);
    running.expect_error(&format!("{count} of {count} done"));
    let mut output = running.finish();
    output.stdout = test_box.read("results");
    let all = results(output.exits(0));
    assert_eq!(column(&all, "task_id"), (0..count).map(|id| id.to_string()).collect::<Value>());
    all.iter().for_each(assert_five_steps);
    assert_eq!(
        nats.api((leader + 1) % 3, "STREAM.INFO.bulkhead_results")["state"]["messages"],
        count
    );
}

#[test]
fn a_worker_keeps_its_leases_takes_only_its_share_and_drains_on_sigterm() {
    let test_box = test_box();
    let nats = Nats::start(&test_box, 1, "");
    let mut first = nats.worker(&test_box, &[&TEMPLATE, &["--jobs", "2", "--lease", "2s"]]);
    let running = test_box
        .tasks(["a", "b", "c"].map(|id| test_box.gated_task(id)))
        .start_tasks(&nats.flags());
    eventually("two wait", || test_box.waiting_tasks() == 2);
    let status = test_box.fleet_status(&nats.flags());
    assert!(status["queued"] == 3 && status["workers"][0]["in_flight"] == 2, "{status}");
    processes::signal(first.pid(), Signal::TERM);
    first.expect_error("takes no more, since it was asked to stop");

    let mut second = nats.worker(&test_box, &[&TEMPLATE, &["--jobs", "3", "--max-lifetime", "4s"]]);
    second.expect_error("its lifetime is over; tasks in flight: 1");
    test_box.open_gate();
    first.wait().says("tasks done: 2").ok();
    second.wait().says("tasks done: 1").ok();
    assert_eq!(column(&results(&running.finish()), "exit_code"), json!([0, 0, 0]));
    nats.worker(&test_box, &[&["--idle-exit", "1s"]]).wait().says("it has been idle").ok();
}

#[test]
fn a_task_that_ends_its_workers_is_given_up_and_an_interrupted_run_resumes() {
    let test_box = test_box();
    let nats = Nats::start(&test_box, 1, "max_payload: 65536");
    let flags = [&TEMPLATE[..], &["--jobs", "1", "--lease", "1s", "--attempts", "1"]];
    let large = json!({ "steps": [], "files": { "a": "a".repeat(70_000) } });
    test_box.tasks([test_box.gated_task("poison"), json!({ "steps": ["run:seq 20000"] }), large]);
    let doomed = nats.worker(&test_box, &flags);
    let running = test_box.start_tasks(&nats.flags());
    eventually("it waits", || test_box.waiting_tasks() == 1);
    processes::signal(doomed.pid(), Signal::KILL);
    processes::signal(running.pid(), Signal::INT);
    running.wait().says("run the same command again").exits(130);

    let _worker = nats.worker(&test_box, &flags);
    let all = results(test_box.start_tasks(&nats.flags()).finish().says("resuming").exits(1));
    assert_eq!(column(&all, "exit_code"), json!([125, 0, 2]));
    assert!(
        all[0]["error"] == "no worker finished it; attempts: 1"
            && all[1]["steps"][0]["truncated"] == true
    );
    assert_eq!(nats.api(0, "STREAM.INFO.bulkhead_tasks")["state"]["last_seq"], 2);
}

#[test]
fn tasks_that_the_queue_has_lost_are_sent_again() {
    let test_box = test_box();
    let nats = Nats::start(&test_box, 1, "");
    let mut running = test_box.tasks([json!({ "steps": FIVE_STEPS })]).start_tasks(&nats.flags());
    eventually("it is queued", || {
        nats.api(0, "STREAM.INFO.bulkhead_tasks")["state"]["messages"] == 1
    });
    nats.api(0, "STREAM.PURGE.bulkhead_tasks");
    running.expect_error("no worker has answered yet");
    let _worker = nats.worker(&test_box, &[]);
    assert_five_steps(&results(running.finish().says("sent again"))[0]);
}

#[test]
fn a_worker_makes_a_deleted_queue_again_and_gives_its_task_back_when_no_box_starts() {
    let test_box = test_box();
    let nats = Nats::start(&test_box, 1, "");
    let unfit = nats.worker(&test_box, &[]);
    test_box.outside("rm -r ../tmp/bulkhead-fleet-*").ok();
    assert_eq!(nats.api(0, "STREAM.DELETE.bulkhead_tasks")["success"], true);
    let running = test_box.tasks([json!({ "steps": FIVE_STEPS })]).start_tasks(&nats.flags());
    unfit.wait().says("no box starts here").says("tasks done: 0").exits(1);
    let _worker = nats.worker(&test_box, &[]);
    assert_five_steps(&results(running.finish().exits(0))[0]);
}

#[test]
fn a_fresh_run_withdraws_the_tasks_of_the_one_that_it_replaces() {
    let test_box = test_box();
    let nats = Nats::start(&test_box, 1, "");
    let state = || nats.api(0, "STREAM.INFO.bulkhead_tasks")["state"].clone();
    let old = test_box.tasks([json!({ "steps": [] })]).start_tasks(&nats.flags());
    eventually("it is queued", || state()["messages"] == 1);
    processes::signal(old.pid(), Signal::INT);
    old.wait().exits(130);
    let _fresh = test_box.start_tasks(&["--fresh", "--nats", &nats.url]);
    eventually("it is queued again", || state()["last_seq"] == 2);
    assert_eq!(state()["messages"], 1);
}

#[test]
fn a_server_with_tls_and_a_password_takes_only_those_who_have_both() {
    let mut test_box = test_box();
    certify(&test_box, "tls", &["127.0.0.1"]);
    certify(&test_box, "other", &["127.0.0.1"]);
    let settings = "tls { cert_file: 'tls/cert.pem', key_file: 'tls/key.pem', ca_file: 'other/root.pem', verify: true }
        authorization { user: a, password: 'p@ss-4f1d' }";
    let nats = Nats::start(&test_box, 1, settings);
    let client = ["--nats-cert", "other/cert.pem", "--nats-key", "other/key.pem"];
    let run = |login: &str, root: &str, client: &[&str]| {
        test_box.start_tasks(
            &[
                &[
                    "--nats",
                    &format!("tls://{login}127.0.0.1:{}", nats.ports[0]),
                    "--nats-ca",
                    root,
                ],
                client,
            ]
            .concat(),
        )
    };
    test_box.tasks([json!({ "steps": FIVE_STEPS })]);
    for refused in [
        run("a:wrong-4f1d@", "tls/root.pem", &client),
        run("a:p%40ss-4f1d@", "other/root.pem", &client),
        run("a:p%40ss-4f1d@", "tls/root.pem", &[]),
    ] {
        refused.finish().says("cannot connect to tls://127.0.0.1:").never_shows("-4f1d").exits(1);
    }
    let running = run("a:p%40ss-4f1d@", "tls/root.pem", &client);
    test_box
        .variables
        .extend([("NATS_USER".into(), "a".into()), ("NATS_PASSWORD".into(), "p@ss-4f1d".into())]);
    let _worker = nats.worker(&test_box, &[&["--nats-ca", "tls/root.pem"], &client]);
    assert_five_steps(&results(running.finish().exits(0))[0]);
}

#[test]
fn each_credentials_file_opens_the_queue_of_its_own_account() {
    let test_box = test_box();
    test_box.write("accounts.py", include_str!("../../fixtures/servers/nats_accounts.py"));
    let settings = test_box.outside("cd .. && python3 accounts.py tenant neighbour");
    let nats = Nats::start(&test_box, 1, settings.ok());
    let flags = |file| ["--nats", &nats.url, "--nats-creds", file];
    test_box.tasks([json!({ "steps": FIVE_STEPS })]);
    for (file, cause) in [
        ("stranger.creds", "cannot connect to"),
        ("accounts.py", "accounts.py is no NATS credentials file"),
        ("missing.creds", "cannot read missing.creds"),
    ] {
        test_box.start_tasks(&flags(file)).finish().says(cause).exits(1);
    }

    let neighbour = nats.worker(&test_box, &[&["--nats-creds", "neighbour.creds"]]);
    let mut running = test_box.start_tasks(&flags("tenant.creds"));
    running.expect_error("no worker has answered yet");
    let queued = |file| test_box.fleet_status(&flags(file))["queued"].clone();
    assert_eq!([queued("tenant.creds"), queued("neighbour.creds")], [1, 0]);
    let _worker = nats.worker(&test_box, &[&["--nats-creds", "tenant.creds"]]);
    assert_five_steps(&results(running.finish().exits(0))[0]);
    processes::signal(neighbour.pid(), Signal::TERM);
    neighbour.wait().says("tasks done: 0").ok();
}
