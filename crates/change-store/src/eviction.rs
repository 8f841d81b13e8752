//! Drops the oldest runs, and the content that no other run needs.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::journal;
use crate::objects::{Pack, read_index, read_packed};
use crate::record::{Hash, Record};
use crate::store::{self, DROPPED, JOURNAL, PACK, SNAPSHOT, Store};

/// The caller holds the store's lock from the plan to the removal.
pub(crate) struct Eviction<'a> {
    store: &'a Store,
    /// The folders of the runs that go, oldest first.
    dropped: Vec<PathBuf>,
    /// The content that the kept runs need, and that their own packs do not hold.
    needed: HashSet<Hash>,
}

impl<'a> Eviction<'a> {
    /// Keeps `run` and every later one, and then as many earlier ones as fit in `bytes` and `most_runs`.
    pub fn plan(
        store: &'a Store,
        run: &str,
        also_needed: &[Hash],
        bytes: u64,
        most_runs: usize,
    ) -> io::Result<Self> {
        let mut runs = store.runs()?;
        let mut packed_sizes = HashMap::new();
        for name in &runs {
            let index = read_index(&store.run_folder(name))?.into_iter();
            packed_sizes.extend(index.map(|(hash, extent)| (hash, extent.length)));
        }
        let size_of = |hash: &Hash| match packed_sizes.get(hash) {
            Some(size) => *size,
            None => store.object(hash).metadata().map_or(0, |object| object.len()),
        };

        let mut needed: HashSet<Hash> = also_needed.iter().copied().collect();
        let mut kept_bytes: u64 = needed.iter().map(size_of).sum();
        let mut in_kept_packs = HashSet::new();
        let mut kept_runs = 0;
        while let Some(name) = runs.last() {
            let folder = store.run_folder(name);
            let must_stay = name.as_str() >= run;
            let own: HashSet<Hash> = read_index(&folder)?.iter().map(|(hash, _)| *hash).collect();
            let mut wanted = match hashes_in(&folder) {
                // A damaged run is of no use, and must not keep the store full.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => HashSet::new(),
                other => other?,
            };
            wanted
                .retain(|hash| [&own, &in_kept_packs, &needed].iter().all(|it| !it.contains(hash)));
            let added = store::size_of_files(&folder)? + wanted.iter().map(size_of).sum::<u64>();
            let counted_twice: u64 = own.intersection(&needed).map(size_of).sum();
            let total = (kept_bytes + added).saturating_sub(counted_twice);
            if !must_stay && (total > bytes || kept_runs >= most_runs) {
                break;
            }
            own.iter().for_each(|hash| _ = needed.remove(hash));
            needed.extend(wanted);
            in_kept_packs.extend(own);
            kept_bytes = total;
            kept_runs += 1;
            runs.pop();
        }
        let dropped = runs.iter().map(|name| store.run_folder(name)).collect();
        Ok(Self { store, dropped, needed })
    }

    /// Copies what the kept runs need from the packs that are about to go.
    pub fn move_needed_content(&self, into: &mut Pack) -> io::Result<()> {
        let mut left = self.needed.clone();
        for folder in &self.dropped {
            let mut index = read_index(folder)?;
            index.retain(|(hash, _)| left.remove(hash));
            if !index.is_empty() {
                let pack = File::open(folder.join(PACK))?;
                for (hash, extent) in index {
                    into.add(&hash, &read_packed(&pack, extent)?)?;
                }
            }
        }
        Ok(())
    }

    pub fn remove(self) -> io::Result<()> {
        // The journals go first, so that a crash leaves no run whose content is gone.
        for folder in &self.dropped {
            for name in [JOURNAL, SNAPSHOT].map(|name| folder.join(name)) {
                if name.exists() {
                    fs::remove_file(name)?;
                }
            }
        }
        self.dropped.iter().try_for_each(fs::remove_dir_all)?;
        if let Some(name) = self.dropped.last().and_then(|folder| folder.file_name()) {
            fs::write(self.store.folder().join(DROPPED), name.as_encoded_bytes())?;
        }
        let needed: HashSet<_> = self.needed.iter().map(|hash| self.store.object(hash)).collect();
        let objects = store::entries(&self.store.objects_folder())?;
        objects.iter().filter(|object| !needed.contains(*object)).try_for_each(fs::remove_file)
    }
}

fn hashes_in(run_folder: &Path) -> io::Result<HashSet<Hash>> {
    let mut hashes = HashSet::new();
    for name in [JOURNAL, SNAPSHOT] {
        let records = journal::read::<Record>(&run_folder.join(name))?;
        hashes.extend(records.iter().flat_map(|(_, record)| record.hashes()));
    }
    Ok(hashes)
}
