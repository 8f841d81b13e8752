//! Counts a run's commands, hosts and tokens, and puts them into words.

use std::collections::HashSet;

const HOSTS_SHOWN: usize = 3;
/// Further hosts are not counted.
const MAX_HOSTS: usize = 100_000;
const HOST_CHARACTERS: usize = 40;

#[derive(Default)]
pub(super) struct Totals {
    has_seen_a_command: bool,
    commands: u64,
    hosts: HashSet<String>,
    /// The hosts that were reached first, as they are shown.
    first_hosts: Vec<String>,
    input_tokens: u64,
    output_tokens: u64,
}

impl Totals {
    /// If the first command is the agent's, it is the start of the agent itself, and does not count.
    pub fn add_command(&mut self, caller: &str) {
        if self.has_seen_a_command || caller != "agent" {
            self.commands += 1;
        }
        self.has_seen_a_command = true;
    }

    pub fn add_host(&mut self, host: String) {
        if self.hosts.len() == MAX_HOSTS || self.hosts.contains(&host) {
            return;
        }
        if self.first_hosts.len() < HOSTS_SHOWN {
            self.first_hosts.push(shortened(&host));
        }
        self.hosts.insert(host);
    }

    pub fn add_tokens(&mut self, input: u64, output: u64) {
        self.input_tokens = self.input_tokens.saturating_add(input);
        self.output_tokens = self.output_tokens.saturating_add(output);
    }

    /// One phrase for each kind of thing that has happened.
    pub fn phrases(&self) -> Vec<String> {
        let mut phrases = Vec::new();
        match self.commands {
            0 => {}
            1 => phrases.push("ran 1 command".into()),
            count => phrases.push(format!("ran {} commands", grouped(count))),
        }
        let names = self.first_hosts.join(", ");
        match self.hosts.len() {
            0 => {}
            1 => phrases.push(format!("reached {names}")),
            count => {
                let more = if count > HOSTS_SHOWN { ", …" } else { "" };
                phrases.push(format!("reached {} hosts ({names}{more})", grouped(count as u64)));
            }
        }
        if self.input_tokens > 0 || self.output_tokens > 0 {
            let input = grouped(self.input_tokens);
            let output = grouped(self.output_tokens);
            phrases.push(format!("used {input} input and {output} output tokens"));
        }
        phrases
    }
}

/// Keeps the end of a long name, since that says whose it is.
fn shortened(host: &str) -> String {
    match host.char_indices().nth_back(HOST_CHARACTERS - 1) {
        Some((cut, _)) if cut > 0 => format!("…{}", host.split_at(cut).1),
        _ => host.into(),
    }
}

/// The number with a comma between each three digits.
fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phrase_is_short_and_is_left_out_if_there_is_nothing_to_say() {
        let mut totals = Totals::default();
        totals.add_command("agent");
        assert_eq!(totals.phrases(), [""; 0]);
        totals.add_command("agent");
        totals.add_host("b.test".into());
        totals.add_host("b.test".into());
        assert_eq!(totals.phrases(), ["ran 1 command", "reached b.test"]);

        totals.add_command("shell");
        for host in [&format!("{}.a.test", "é".repeat(200)), "c.test", "d.test"] {
            totals.add_host(host.into());
        }
        totals.add_tokens(1_000_000, 999);
        totals.add_tokens(2_030, 0);
        let hosts = format!("reached 4 hosts (b.test, …{}.a.test, c.test, …)", "é".repeat(33));
        let tokens = "used 1,002,030 input and 999 output tokens";
        assert_eq!(totals.phrases(), ["ran 2 commands", &hosts, tokens]);
    }
}
