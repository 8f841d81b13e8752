//! Turns stored states, and the files as they are now, into nodes.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use bulkhead_change_store::disk::{self, Found};
use bulkhead_change_store::record::{Stamp, State};
use bulkhead_proto::text::as_text;

use crate::{Content, File, Node, Source};

pub(super) struct Present {
    /// By the stamp of each copy that an undo has made, the stamp of its original.
    originals: HashMap<Stamp, Stamp>,
    /// The changed paths that differ from another only in case. Some volumes find one file under both.
    case_variants: HashSet<PathBuf>,
    /// The folders of those paths, as they were when they were first listed.
    listings: RefCell<HashMap<PathBuf, Option<Vec<PathBuf>>>>,
}

impl Present {
    pub fn new<'a>(
        originals: HashMap<Stamp, Stamp>,
        paths: impl Iterator<Item = &'a Path>,
    ) -> Self {
        let mut by_lower_case = HashMap::new();
        let mut case_variants = HashSet::new();
        for path in paths {
            let first = *by_lower_case.entry(as_text(path).to_lowercase()).or_insert(path);
            if first.as_os_str() != path.as_os_str() {
                case_variants.extend([first.into(), path.into()]);
            }
        }
        Self { originals, case_variants, listings: RefCell::default() }
    }

    pub fn node(&self, path: &Path) -> Node {
        let Ok(Found { state, .. }) = Found::at(path) else { return Node::Unknown };
        if state == State::Absent || self.has_another_case(path) {
            return Node::Absent;
        }
        let source = state.stamp().map(|stamp| Source::Live(path.into(), stamp));
        let mut node = self.stored(state, path);
        if let (Node::File(file), Some(source)) = (&mut node, source) {
            file.content.source = source;
        }
        node
    }

    /// A file whose content was not stored is lost, as far as this state knows.
    pub fn stored(&self, state: State, path: &Path) -> Node {
        match state {
            State::Absent => Node::Absent,
            State::File { mode, stamp, content } => {
                let stamp = self.originals.get(&stamp).copied().unwrap_or(stamp);
                let source = content.map_or(Source::Lost(stamp), Source::Saved);
                let content = Content { source, size: stamp.size, layer: None };
                Node::File(File { mode, stamp, content, other_names: Vec::new() })
            }
            State::Folder { mode } => Node::Folder { mode },
            State::Link { target } => Node::Link { target: target.0 },
            State::Special { mode } => Node::Special { mode },
            State::LeftOut => Node::LeftOut { at: path.into() },
        }
    }

    fn has_another_case(&self, path: &Path) -> bool {
        let mut doubtful = path.ancestors().filter(|it| self.case_variants.contains(*it));
        doubtful.any(|path| {
            let folder = path.parent().unwrap_or(path);
            let mut listings = self.listings.borrow_mut();
            let listed =
                listings.entry(folder.into()).or_insert_with(|| disk::children(folder).ok());
            listed
                .as_ref()
                .is_some_and(|it| it.binary_search_by(|entry| (**entry).cmp(path)).is_err())
        })
    }
}
