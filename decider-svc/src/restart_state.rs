//! Stores what this run has learned since its set-up: a reloaded policy, labelled git objects, and
//! the tools that servers have listed. The launcher keeps the file, so a restarted decider goes on
//! where the last one stopped.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use bulkhead_bus::proto::{Catalog, catalog, decider_setup};
use prost::Message;

use crate::lock;

/// A server whose definitions never settle must not fill the host's memory.
const MAX_BYTES: u64 = 128 << 20;

pub struct RestartState {
    file: File,
    /// Where the next entry goes, and whether catalogs are still kept.
    end: Mutex<(u64, bool)>,
}

#[derive(Default)]
pub struct Restored {
    pub policy: Option<decider_setup::Policy>,
    pub labels: Option<Vec<decider_setup::Label>>,
    pub catalogs: Vec<Catalog>,
}

#[derive(Message)]
struct Entry {
    #[prost(message, optional, tag = "1")]
    policy: Option<decider_setup::Policy>,
    #[prost(message, optional, tag = "2")]
    catalog: Option<Catalog>,
    /// The catalogs so far are out of date, and no later one is kept.
    #[prost(bool, tag = "3")]
    forgets_catalogs: bool,
    /// The labels that go with `policy`.
    #[prost(message, repeated, tag = "4")]
    labels: Vec<decider_setup::Label>,
}

impl RestartState {
    pub fn open(file: File) -> io::Result<(Self, Restored)> {
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let mut rest = bytes.as_slice();
        let mut end = (0, true);
        let mut policy = None;
        let mut servers = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut labels = None;
        // The last entry may have been cut short, and was then never acted on.
        while let Ok(entry) = Entry::decode_length_delimited(&mut rest) {
            end = ((bytes.len() - rest.len()) as u64, end.1 && !entry.forgets_catalogs);
            if entry.policy.is_some() {
                policy = entry.policy;
                labels = Some(entry.labels);
            }
            if let Some(Catalog { server, tools }) = entry.catalog {
                servers
                    .entry(server)
                    .or_default()
                    .extend(tools.into_iter().map(|tool| (tool.name, tool.definition)));
            }
        }
        file.set_len(end.0)?;
        let catalog = |(server, tools): (String, BTreeMap<_, _>)| Catalog {
            server,
            tools: tools
                .into_iter()
                .map(|(name, definition)| catalog::Tool { name, definition })
                .collect(),
        };
        let catalogs = if end.1 { servers.into_iter().map(catalog).collect() } else { Vec::new() };
        Ok((Self { file, end: end.into() }, Restored { policy, labels, catalogs }))
    }

    /// Stores a policy. This must happen before the policy comes into force.
    pub fn keep_policy(
        &self,
        policy: &decider_setup::Policy,
        labels: &[decider_setup::Label],
    ) -> io::Result<()> {
        self.append(Entry {
            policy: Some(policy.clone()),
            labels: labels.into(),
            ..Entry::default()
        })
    }

    pub fn keep_catalog(&self, catalog: Catalog) -> io::Result<()> {
        let end = *lock(&self.end);
        match end {
            (_, false) => Ok(()),
            (MAX_BYTES.., _) => self.append(Entry { forgets_catalogs: true, ..Entry::default() }),
            _ => self.append(Entry { catalog: Some(catalog), ..Entry::default() }),
        }
    }

    fn append(&self, entry: Entry) -> io::Result<()> {
        let bytes = entry.encode_length_delimited_to_vec();
        let mut end = lock(&self.end);
        self.file.write_all_at(&bytes, end.0).inspect_err(|_| drop(self.file.set_len(end.0)))?;
        *end = (end.0 + bytes.len() as u64, end.1 && !entry.forgets_catalogs);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_anywhere_gives_the_last_whole_entry_and_takes_more() {
        let policy = |text: &str| decider_setup::Policy { text: text.into(), ..Default::default() };
        for cut in 0..=16 {
            let file = tempfile::tempfile().unwrap();
            let open = || RestartState::open(file.try_clone().unwrap()).unwrap();
            let (restart_state, _) = open();
            ["ab", "cdef"]
                .iter()
                .for_each(|text| restart_state.keep_policy(&policy(text), &[]).unwrap());
            file.set_len(cut).unwrap();
            let (restart_state, restored) = open();
            assert_eq!(
                restored.policy,
                [(16, "cdef"), (7, "ab")].iter().find(|it| cut >= it.0).map(|it| policy(it.1))
            );
            restart_state.keep_policy(&policy("g"), &[]).unwrap();
            assert_eq!(open().1.policy, Some(policy("g")));
        }
    }
}
