//! Chooses the calls that stand for each outside edit, and has the events service make them.
//!
//! An edit is replayed by the state that its name has now, so a name that came and went raises no event.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use bulkhead_change_store::record::RawPath;

use super::View;
use super::pretending::Scene;
use crate::disk;
use crate::edits::{Arrival, Edit, Edits, Place};
use crate::events::{Call, EventsClient};
use crate::failure::Result;
use crate::lock;
use crate::nodes::{KeptName, Node, TOP};
use crate::own_changes::{OwnChanges, State};

/// A name in the view's top folder, which no sandbox sees. An event there reaches only those who watch the file itself.
const SPARE_NAME: &str = "spare";
/// The policy is asked about this many edits at a time.
const EDITS_IN_A_BATCH: usize = 64;

#[derive(Default)]
pub(super) struct Replay {
    /// No other lock is taken while one of these is held.
    own_changes: Mutex<OwnChanges>,
    waiting: Mutex<Waiting>,
    pub scene: Mutex<Option<Scene>>,
    has_work: Condvar,
}

#[derive(Default)]
struct Waiting {
    edits: Edits,
    /// The kept names that no longer lead to their files. There is at most one for each node.
    stale_names: HashSet<Arc<Path>>,
}

/// A name that the box may hear of.
struct Named {
    place: Place,
    path: PathBuf,
    /// Its path from the view's top folder.
    inside: RawPath,
}

struct Replayer {
    view: Arc<View>,
    client: EventsClient,
    /// The names that this batch has already moved a file away from.
    vacated: HashSet<Place>,
}

impl Replay {
    pub fn begin_round(&self) {
        lock(&self.own_changes).begin_round();
    }

    pub fn add(&self, edits: impl IntoIterator<Item = (Place, Edit)>) {
        let mut waiting = lock(&self.waiting);
        edits.into_iter().for_each(|(place, edit)| waiting.edits.add(place, edit));
        if !waiting.edits.is_empty() {
            self.has_work.notify_one();
        }
    }

    pub fn expire(&self, path: Arc<Path>) {
        lock(&self.waiting).stale_names.insert(path);
        self.has_work.notify_one();
    }

    fn wait(&self) -> Waiting {
        let is_idle = |it: &mut Waiting| it.edits.is_empty() && it.stale_names.is_empty();
        let waiting = self.has_work.wait_while(lock(&self.waiting), is_idle);
        std::mem::take(&mut waiting.unwrap_or_else(PoisonError::into_inner))
    }
}

impl View {
    pub fn keep_replaying(self: &Arc<Self>, client: EventsClient) -> std::io::Result<()> {
        self.replay.get_or_init(Replay::default);
        let mut replayer = Replayer { view: Arc::clone(self), client, vacated: HashSet::new() };
        let replay = move || {
            while let Some(mut waiting) = replayer.view.replay.get().map(Replay::wait) {
                let edits = waiting.edits.take();
                replayer.vacated.clear();
                edits.chunks(EDITS_IN_A_BATCH).for_each(|batch| replayer.replay_batch(batch));
                waiting.stale_names.iter().for_each(|path| replayer.expire(path));
            }
        };
        std::thread::Builder::new().name("replay".into()).spawn(replay).map(drop)
    }

    /// Runs an effect on the host's files at `paths`, so that its events are not replayed. `file` is what stays there.
    pub(super) fn as_own_change<T>(
        &self,
        paths: &[&Path],
        file: Option<&File>,
        effect: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(replay) = self.replay.get() else { return effect() };
        let watched: Vec<_> =
            paths.iter().filter_map(|path| Some((*path, self.watched_place(path)?))).collect();
        watched.iter().for_each(|(_, place)| lock(&replay.own_changes).begin(place.clone()));
        let result = effect();
        for (path, place) in &watched {
            let stat =
                || file.map_or_else(|| disk::stat(path).ok(), |it| rustix::fs::fstat(it).ok());
            let left = result.is_ok().then(|| stat().as_ref().map(State::of));
            lock(&replay.own_changes).end(place, left);
        }
        result
    }

    /// Passes on those of the watcher's edits that were made outside.
    pub(super) fn replay_later(&self, mut edits: Vec<(Place, Edit)>) {
        let Some(replay) = self.replay.get() else { return };
        edits.retain(|(place, _)| {
            let _paths = self.hold_paths();
            let Some(path) = self.path_of(place) else { return false };
            // An edit of a folder itself is reported in its parent too.
            let is_a_repeat = place.1.is_empty() && !self.roots.contains(&path);
            let state = || disk::stat(&path).ok().as_ref().map(State::of);
            !is_a_repeat && !lock(&replay.own_changes).explains(place, state)
        });
        replay.add(edits);
    }

    /// Where the watcher reports a change of the path, if anywhere.
    fn watched_place(&self, path: &Path) -> Option<Place> {
        let mut nodes = lock(&self.nodes);
        let place = match nodes.at(path.parent()?) {
            Some((folder, _)) => (folder, path.file_name()?.into()),
            None => (nodes.at(path)?.0, Default::default()),
        };
        self.watcher.is_watching(place.0).then_some(place)
    }

    pub(super) fn path_of(&self, (watched, name): &Place) -> Option<PathBuf> {
        let mut nodes = lock(&self.nodes);
        let path = &nodes.get(*watched).filter(|node| node.named)?.path;
        Some(if name.is_empty() { path.to_path_buf() } else { path.join(name) })
    }

    fn named(&self, place: &Place) -> Option<Named> {
        let path = self.path_of(place)?;
        Some(Named { place: place.clone(), inside: self.inside(&path)?, path })
    }

    /// A path from the view's top folder.
    fn inside(&self, path: &Path) -> Option<RawPath> {
        let (index, rest) = (self.roots.iter().enumerate())
            .find_map(|(index, root)| Some((index, path.strip_prefix(root).ok()?)))?;
        let inside = Path::new(&index.to_string()).components().chain(rest.components()).collect();
        Some(RawPath(inside))
    }
}

impl Replayer {
    fn replay_batch(&mut self, edits: &[(Place, Edit)]) {
        let view = Arc::clone(&self.view);
        let places =
            edits.iter().flat_map(|(place, edit)| [place].into_iter().chain(source_of(edit)));
        let paths: HashSet<_> = places.filter_map(|place| view.path_of(place)).collect();
        let mut visible =
            view.enforcer.visible_to_all(paths.iter().map(PathBuf::as_path), &view.roots);
        for (place, edit) in edits {
            let mut if_visible = |place: &Place| {
                let named = view.named(place)?;
                // The move of a folder has given it another path since.
                if !paths.contains(&named.path) {
                    visible.extend(view.enforcer.visible_to_all([&*named.path], &view.roots));
                }
                visible.contains(&named.path).then_some(named)
            };
            if let Some(named) = if_visible(place) {
                self.replay(&named, edit, source_of(edit).and_then(if_visible));
            }
        }
    }

    fn replay(&mut self, named: &Named, edit: &Edit, source: Option<Named>) {
        let view = Arc::clone(&self.view);
        let Ok(now) = view.look_at(&named.path) else { return };
        let own_version = now.found.as_ref().and_then(|it| it.substitute.as_ref());
        if now.deleted.is_some() || own_version.is_some_and(|it| it.is_pending) {
            return;
        }
        if let Some(replaced) = edit.replaced {
            self.retire(replaced);
        }
        let known = lock(&view.nodes).at(&named.path).map(|(id, node)| (id, node.identity));
        let Some(found) = now.found else {
            let came_and_went = edit.was_absent || self.vacated.contains(&named.place);
            if let Some(was_a_folder) = edit.departure.filter(|_| known.is_some() || !came_and_went)
            {
                self.remove(
                    named,
                    known.map_or(was_a_folder, |(_, it)| it.format == libc::S_IFDIR),
                );
            }
            return;
        };
        let metadata = &found.pinned.metadata;
        let is_folder = metadata.is_dir();
        let is_a_root = named.place.1.is_empty();
        let mut is_modified = edit.is_modified;
        let mut arrival = edit.arrival.as_ref();
        match known {
            Some((_, identity)) if identity != found.pinned.identity() && is_a_root => return,
            Some((_, identity)) if identity != found.pinned.identity() => {
                if identity.format == libc::S_IFDIR || is_folder {
                    self.remove(named, identity.format == libc::S_IFDIR);
                } else if let Some(id) = view.unname_if_stale(&named.path) {
                    self.retire(id);
                    // An edit in place gives a masked file a new substitute, and the kernel's name must lead there.
                    arrival = arrival.or(Some(&Arrival::Moved(None)));
                }
            }
            // What has arrived may have the inode number of what was there before, and so its node and its watchers.
            Some((id, _)) if is_folder && edit.departure.is_some() => self.watch_again(id, named),
            Some(_) => is_modified |= edit.arrival.is_some(),
            None => {}
        }
        let is_announced = arrival.map(|it| self.announce(named, it, source, is_folder));
        let path = named.inside.clone();
        if metadata.is_file() && (is_modified || is_announced == Some(false)) {
            let is_written = |id| {
                lock(&view.nodes)
                    .get(id)
                    .is_some_and(|it| it.handles.iter().any(|it| it.can_write()))
            };
            let may_be_run =
                metadata.mode() & 0o111 != 0 && !known.is_some_and(|it| is_written(it.0));
            let call =
                if may_be_run { Call::Touch(path.clone()) } else { Call::Write(path.clone()) };
            self.make(Scene::of(named.place.clone(), false), &call);
        }
        if edit.has_new_attributes || is_folder && is_announced == Some(false) {
            self.make(Scene::of(named.place.clone(), is_folder), &Call::ChangeAttributes(path));
        }
    }

    /// Returns false if the name is in use in the box, so that it could not be made again.
    fn announce(
        &mut self,
        named: &Named,
        arrival: &Arrival,
        source: Option<Named>,
        is_folder: bool,
    ) -> bool {
        let to = || named.inside.clone();
        let scene =
            |source| Scene { source, target: Some(named.place.clone()), is_folder, node: None };
        if let Some(source) = source.filter(|it| self.view.has_moved(&it.path, &named.path))
            && self.make(
                scene(Some(source.place.clone())),
                &Call::Move { from: source.inside, to: to() },
            )
        {
            self.vacated.insert(source.place);
            return true;
        }
        if is_folder || *arrival == Arrival::Created {
            self.make(scene(None), &Call::Create { path: to(), is_folder })
        } else {
            self.make(scene(Some(spare_place())), &Call::Move { from: SPARE_NAME.into(), to: to() })
        }
    }

    fn remove(&mut self, named: &Named, is_folder: bool) {
        let call = Call::Remove { path: named.inside.clone(), is_folder };
        self.make(Scene::of(named.place.clone(), is_folder), &call);
    }

    /// Most such names have gone with the replay of their edit.
    fn expire(&mut self, path: &Path) {
        let is_kept = |(_, node): (u64, &mut Node)| node.kept_name != KeptName::No;
        let is_kept = lock(&self.view.nodes).at(path).is_some_and(is_kept);
        if let Some(inside) = self.view.inside(path).filter(|_| is_kept) {
            self.make(Scene::PLAIN, &Call::Expire(inside));
        }
    }

    /// Tells those who watch a replaced file that it is gone.
    fn retire(&mut self, node: u64) {
        let scene = Scene { node: Some(node), ..Scene::of(spare_place(), false) };
        self.make(scene, &Call::Remove { path: SPARE_NAME.into(), is_folder: false });
    }

    /// The host's watch has ended with the deleted folder, so whatever is in the new one has arrived unseen.
    fn watch_again(&self, id: u64, named: &Named) {
        self.view.watcher.watch(id, &named.path);
        let entries = disk::children(&named.path).map(|(_, entries)| entries).unwrap_or_default();
        let edits = entries.into_iter().map(|(name, kind)| {
            let departure = Some(kind.is_dir());
            let arrival = Some(Arrival::Created);
            ((id, name), Edit { departure, arrival, is_modified: true, ..Edit::default() })
        });
        self.view.replay.get().inspect(|replay| replay.add(edits));
    }

    fn make(&mut self, scene: Scene, call: &Call) -> bool {
        let Some(replay) = self.view.replay.get() else { return false };
        *lock(&replay.scene) = Some(scene);
        let has_succeeded = self.client.make(call);
        *lock(&replay.scene) = None;
        has_succeeded
    }
}

fn spare_place() -> Place {
    (TOP, SPARE_NAME.into())
}

fn source_of(edit: &Edit) -> Option<&Place> {
    if let Some(Arrival::Moved(source)) = &edit.arrival { source.as_ref() } else { None }
}
