//! Signals and terminals behave as they do with no box. An interactive bash plays the operator's.

use std::fs::File;
use std::io::Write;
use std::process::Child;

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{Collector, Running, TestBox, binary, eventually, processes};

const PROMPT: &str = "outer> ";

struct Terminal {
    master: File,
    screen: Collector,
    shell: Child,
}

impl Terminal {
    fn open(test_box: &TestBox) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = test_box.host("setsid");
        command
            .args(["--ctty", "bash", "--norc", "--noediting", "-i"])
            .env("PS1", PROMPT)
            .env("TERM", "vt100");
        let shell = command
            .env("B", binary())
            .stdin(slave())
            .stdout(slave())
            .stderr(slave())
            .spawn()
            .unwrap();
        let mut terminal =
            Self { screen: Collector::new(master.try_clone().unwrap()), master, shell };
        terminal.resize(24, 80);
        terminal.expect(PROMPT);
        terminal
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        assert!(self.screen.until(text).is_some(), "no {text:?} on:\n{}", self.screen.text());
        self
    }

    fn wait_for(&self, words: &[&str]) -> i32 {
        let find = || processes::find(self.shell.id() as i32, words);
        eventually("the program runs", || find().is_some());
        find().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // A job that a failed test left behind gets the hang-up.
        let _ = self.shell.kill().and_then(|()| self.shell.wait());
    }
}

/// Starts `~/project/script` as the agent itself, and through the agent's bash.
const STARTS: [&str; 2] = [
    "$B run --config box.toml '. ./script'\n",
    "$B run --config box.toml 'bash script; exit $?'\n",
];

#[test]
fn what_a_helper_writes_after_the_jobs_end_is_shown() {
    let test_box = TestBox::native();
    let script = "exec > >(cat >/tmp/all; echo last $(tail -n 1 /tmp/all)); seq 5000";
    let mut terminal = Terminal::open(test_box.write("project/script", script));
    terminal.press(STARTS[0]).expect("last 5000\r\n").expect(PROMPT);
}

#[test]
fn a_job_has_a_terminal_with_its_size_and_hears_of_a_new_one() {
    for start in STARTS {
        let test_box = TestBox::new();
        let script = "trap 'echo now $(stty size); exit' WINCH; read -rp 'name? ' name </dev/tty
            echo $name $TERM $(stty size); while :; do sleep 0.02; done";
        let mut terminal = Terminal::open(test_box.write("project/script", script));
        terminal.press(start).expect("name? ").press("ebx\x7fb\n").expect("ebb vt100 24 80\r\n");
        terminal.resize(40, 120);
        terminal.expect("now 40 120\r\n").expect(PROMPT);
    }
}

#[test]
fn pythons_repl_takes_lines_and_ctrl_c() {
    for start in STARTS {
        let test_box = TestBox::new();
        let mut terminal =
            Terminal::open(test_box.write("project/script", "python3 -q; echo left $?"));
        terminal
            .press(start)
            .expect(">>> ")
            .press("open('.env')\n")
            .expect("PermissionError: [Errno 13] policy denied");
        terminal
            .expect(">>> ")
            .press("print(6 * 7); sum(1 for _ in iter(int, 1))\n")
            .expect("42\r\n");
        terminal
            .press("\x03")
            .expect("KeyboardInterrupt")
            .expect(">>> ")
            .press("exit(3)\n")
            .expect("left 3");
    }
}

#[test]
fn ctrl_c_interrupts_the_job_and_the_terminal_is_restored() {
    for start in STARTS {
        let test_box = TestBox::new();
        let mut terminal =
            Terminal::open(test_box.write("project/script", "stty -echo; echo ready; sleep 600"));
        terminal
            .press("before=$(stty -g)\n")
            .expect(PROMPT)
            .press(start)
            .expect("ready")
            .wait_for(&["sleep"]);
        terminal
            .press("\x03")
            .expect(PROMPT)
            .press("echo status $?; test $before = $(stty -g); echo same $?\n");
        terminal.expect("status 130\r\nsame 0");
    }
}

#[test]
fn ctrl_z_stops_the_job_and_fg_continues_it() {
    for start in STARTS {
        let test_box = TestBox::new();
        let mut terminal =
            Terminal::open(test_box.write("project/script", "echo ready; head -1 | tr a-z A-Z"));
        let reader = terminal.press(start).expect("ready").wait_for(&["head"]);
        terminal.wait_for(&["tr"]);
        terminal.press("\x1a").expect("Stopped").expect(PROMPT);
        // A stand-in stops a moment after its command, and `fg` must not overtake that.
        let mut stopping = processes::descendants(terminal.shell.id() as i32);
        stopping.retain(|pid| {
            std::fs::read(processes::file(*pid, "cmdline"))
                .is_ok_and(|line| line.starts_with(b"bulkhead-alias"))
        });
        stopping.push(reader);
        eventually("the job is stopped", || {
            let state = |pid: &i32| processes::status(*pid, "State").unwrap();
            stopping.iter().all(|pid| state(pid).starts_with(['t', 'T']))
        });
        terminal.press("fg\n");
        eventually("the job goes on", || {
            processes::status(reader, "State").unwrap().starts_with('S')
        });
        terminal
            .press("typed\n")
            .expect("TYPED")
            .expect(PROMPT)
            .press("echo status $?\n")
            .expect("status 0");
    }
}

#[test]
fn an_interactive_shell_has_job_control_and_the_rules() {
    let test_box = TestBox::new();
    let mut terminal = Terminal::open(&test_box);
    terminal.press("$B shell --config box.toml\n").wait_for(&["bulkhead-init"]);
    terminal
        .press("PS1=in''ner:\n")
        .expect("inner:")
        .press("cat .env\n")
        .expect("[policy: no_env]")
        .expect("inner:");
    terminal.press("cat .env\n").expect("[policy: no_env]").expect("inner:");
    terminal.press("sleep 600\n").wait_for(&["sleep"]);
    terminal.press("\x1a").expect("Stopped").press("bg; exit 6\n").expect(PROMPT);
    terminal.press("echo status $?\n").expect("status 6");
}

#[test]
fn ctrl_c_ends_a_script_around_the_command_too() {
    for start in [
        "$B run --config box.toml 'for n in 1 2; do sh -c \"sleep 600\"; echo after$n; done'\n",
        "bash -c 'for n in 1 2; do $B shell --config box.toml -c \"sleep 600\"; echo after$n; done'\n",
    ] {
        let test_box = TestBox::new();
        let mut terminal = Terminal::open(&test_box);
        terminal.press(start).wait_for(&["sleep"]);
        terminal.press("\x03").expect(PROMPT).press("echo status $?\n").expect("status 130");
        assert!(!terminal.screen.text().contains("after1"));
    }
}

#[test]
fn the_agents_commands_share_its_terminal() {
    let test_box = TestBox::new();
    let script = r#"before=$(stty -g); mkfifo /tmp/go
        sh -c 'echo $((1+1))nd; read -r </tmp/go' </dev/tty & sh -c '(read -r </tmp/go; echo late) & echo first'
        sh -c 'until [ -e typed ]; do sleep 0.02; done'; read -r line; echo got $line
        exec 3>/tmp/go; echo >&3; echo >&3; wait; [ $before = $(stty -g) ] && echo unchanged; read -r"#;
    let mut terminal = Terminal::open(test_box.write("project/script", script));
    terminal.press(STARTS[0]).expect("first").press("ahead\n").expect("ahead");
    test_box.write("project/typed", "");
    terminal.expect("got ahead").expect("unchanged");
    eventually("a background job can still print", || terminal.screen.text().contains("late\r\n"));
    terminal.press("\n").expect(PROMPT);
}

#[test]
fn a_password_prompt_works_in_a_pipeline_and_shows_nothing() {
    let ask = "read -rsp 'password: ' word </dev/tty 2>/dev/tty; echo length ${#word}";
    for start in [
        "$B shell --config box.toml -c '. ./script' | cat\n",
        "echo | $B shell --config box.toml -c '. ./script'\n",
        "$B run --config box.toml 'echo $(bash script </dev/null)'\n",
    ] {
        let test_box = TestBox::new();
        let mut terminal = Terminal::open(test_box.write("project/script", ask));
        terminal.press(start).expect("password: ");
        eventually("echo is off", || {
            !tcgetattr(&terminal.master).unwrap().local_modes.contains(LocalModes::ECHO)
        });
        terminal
            .press("hunter2\n")
            .expect("length 7")
            .expect(PROMPT)
            .press("echo $((6*7))\n")
            .expect("$((6*7))\r\n42");
        assert!(!terminal.screen.text().contains("hunter2"));
    }
}

#[test]
fn a_denial_is_not_drawn_into_a_full_screen_program() {
    let test_box = TestBox::new();
    let mut terminal =
        Terminal::open(test_box.write("project/script", "stty raw; cat .env; stty sane"));
    terminal.press(STARTS[0]).expect("Permission denied").expect(PROMPT);
    assert!(!terminal.screen.text().contains("[policy: no_env]"));
    test_box.assert_logged(&["deny agent fs:read ~/project/.env no_env"]);
}

#[test]
fn signals_to_the_launcher_reach_the_agent_and_its_command() {
    let test_box = TestBox::new();
    let start = |script: &str| {
        let mut running = Running::start(&mut test_box.command("run", &["--", script]));
        running.expect("ready");
        running
    };
    for (signal, name) in
        [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP"), (Signal::USR1, "USR1")]
    {
        let script =
            format!("trap \"exit 42\" {name}; echo ready; while :; do read -rt 0.02; done");
        for script in [format!("exec bash -c '{script}'"), script] {
            let running = start(&script);
            processes::signal(running.pid(), signal);
            running.wait().exits(42);
        }
    }
    let stubborn = start("trap '' TERM; echo ready; sleep 600");
    processes::signal(stubborn.pid(), Signal::TERM);
    stubborn.wait().exits(137);
}

#[test]
fn killing_the_agents_bash_kills_the_command() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("bash -c 'sleep 600; true' & job=$!");
    eventually("the command runs", || processes::find(running.pid(), &["sleep"]).is_some());
    running.ask("kill -KILL $job");
    eventually("the command is gone", || processes::find(running.pid(), &["sleep"]).is_none());
}
