//! A real terminal, with a screen that can be read.

use std::time::Duration;

use crate::harness::{Running, TestBox, WAIT_TIMEOUT};

pub const NOTICE: &str = "bulkhead: Ctrl-] to answer";
pub const QUESTION: &str = "Bulkhead: allow this?";
/// After this, a key is taken as meant.
pub const PAUSE: Duration = Duration::from_millis(900);

pub struct Tmux<'a>(pub &'a TestBox);

impl Tmux<'_> {
    pub fn run(&self, args: &[&str]) -> String {
        let mut command = self.0.host("tmux");
        command
            .current_dir(self.0.at("project"))
            .env("LANG", "C.UTF-8")
            .args(["-S", "../tmux.sock"]);
        Running::start(command.args(args)).finish().stdout
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl Fn(&str) -> bool) {
        let started = std::time::Instant::now();
        loop {
            let screen = self.run(&["capture-pane", "-pJ"]);
            if holds(&screen) {
                return;
            }
            assert!(started.elapsed() < WAIT_TIMEOUT, "no {what} in:\n{screen}");
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.wait_until(text, |screen| screen.contains(text));
    }

    /// Keys that arrive together are taken for a paste, so Enter follows once the text is shown.
    #[track_caller]
    pub fn enter(&self, text: &str) {
        self.run(&["send-keys", "-l", text]);
        self.wait_for(text);
        self.run(&["send-keys", "Enter"]);
    }

    /// With its colours, and then the cursor's place.
    pub fn screen(&self) -> String {
        self.run(&[
            "capture-pane",
            "-pe",
            ";",
            "display",
            "-p",
            "#{cursor_x} #{cursor_y} #{alternate_on}",
        ])
    }

    /// Opens the question that is waiting, and presses a key as a person would.
    #[track_caller]
    pub fn answer(&self, about: &str, key: &str) {
        self.open(about);
        self.run(&["send-keys", key]);
        self.wait_until("closing", |screen| !screen.contains(QUESTION));
    }

    #[track_caller]
    pub fn open(&self, about: &str) {
        self.wait_until(about, |screen| {
            screen.lines().any(|it| it.contains(NOTICE) && it.contains(about))
        });
        self.run(&["send-keys", "C-]"]);
        self.wait_for(QUESTION);
        std::thread::sleep(PAUSE);
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
        // The server takes a moment to end, and would take the next session with it.
        let _ = std::fs::remove_file(self.0.at("tmux.sock"));
    }
}
