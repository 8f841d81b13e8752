use std::path::PathBuf;

use super::*;
use crate::journal::test_memory::TestMemory;

fn empty() -> Nodes {
    Nodes::restore(Box::new(TestMemory::default())).unwrap().0
}

fn file(inode: u64) -> Identity {
    Identity { device: 7, inode, format: libc::S_IFREG }
}

#[test]
fn each_name_of_a_file_is_a_node_and_the_first_has_the_inode_number() {
    let mut nodes = empty();
    assert_eq!(nodes.enter(Path::new("/w/a"), file(50)), (50, true));
    assert_eq!(nodes.enter(Path::new("/w/a"), file(50)), (50, false));
    assert_eq!(nodes.enter(Path::new("/w/b"), file(50)), (FIRST_SPARE_ID, true));
    assert!(nodes.forget(50, 1).is_none() && nodes.forget(50, 1).is_some());
    assert!(nodes.at(Path::new("/w/a")).is_none() && nodes.at(Path::new("/w/b")).is_some());
}

#[test]
fn every_named_node_keeps_the_path_of_its_file() {
    let mut random = fastrand::Rng::with_seed(11);
    let path = |random: &mut fastrand::Rng| -> PathBuf {
        let names = (0..random.usize(1..4)).map(|_| ["a", "a.b", "ab"][random.usize(..3)]);
        ["/w"].into_iter().chain(names).collect()
    };
    for _ in 0..200 {
        let mut nodes = empty();
        let mut model = HashMap::<u64, PathBuf>::new();
        for inode in 2..40 {
            let one = path(&mut random);
            let other = path(&mut random);
            if random.bool() || one.starts_with(&other) || other.starts_with(&one) {
                model.retain(|_, at| !at.starts_with(&one));
                model.insert(nodes.enter(&one, file(inode)).0, one);
                continue;
            }
            let exchange = random.bool();
            nodes.rename(&one, &other, exchange);
            model.retain(|_, at| exchange || !at.starts_with(&other));
            for at in model.values_mut() {
                let (from, to) = if at.starts_with(&one) { (&one, &other) } else { (&other, &one) };
                *at = moved(at, from, to);
            }
        }
        let named = nodes.by_id.iter().filter(|(_, node)| node.named);
        let actual: HashMap<_, _> =
            named.map(|(id, node)| (*id, node.path.to_path_buf())).collect();
        assert_eq!(actual, model);
        assert!(model.iter().all(|(id, at)| nodes.by_path[at.as_os_str()] == *id));
        assert_eq!(nodes.by_path.len(), model.len());
    }
}

/// Brings the nodes back as the view does, with any file standing in for each handle's.
fn restore(test_memory: &TestMemory) -> Nodes {
    let (mut nodes, handles) = Nodes::restore(Box::new(test_memory.clone())).unwrap();
    for (number, (opening, writer)) in handles {
        nodes.attach(Handle::new(number, any_file(), opening, writer, None));
    }
    nodes
}

fn any_file() -> std::fs::File {
    std::fs::File::open("/dev/null").unwrap()
}

/// All that must survive, read from the tables and not through a snapshot.
fn describe(nodes: &Nodes) -> String {
    let describe_node = |node: &Node| {
        let handles = node.handles.iter().map(|open| (open.number, open.opening(), &open.writer));
        let Node { path, named, identity, lookups, had_other_names, lookup_denial, .. } = node;
        format!(
            "{:?}",
            (
                path,
                named,
                identity,
                lookups,
                had_other_names,
                lookup_denial,
                Vec::from_iter(handles)
            )
        )
    };
    let by_id = BTreeMap::from_iter(nodes.by_id.iter().map(|(id, node)| (id, describe_node(node))));
    let Nodes {
        by_path,
        devices,
        spare_ids,
        last_handle,
        open_handles,
        init_request,
        renaming,
        ..
    } = nodes;
    format!(
        "{:?}",
        (by_id, by_path, devices, spare_ids, last_handle, open_handles, init_request, renaming)
    )
}

fn change(nodes: &mut Nodes, random: &mut fastrand::Rng) {
    let mut path = || -> PathBuf {
        let names = (0..random.usize(1..4)).map(|_| ["a", "a.b", "é"][random.usize(..3)]);
        ["/w"].into_iter().chain(names).collect()
    };
    let from = path();
    let to = path();
    let identity = Identity { device: random.u64(..3), ..file(random.u64(..4)) };
    let mut ids = Vec::from_iter(nodes.by_id.keys().copied());
    ids.sort_unstable();
    let id = random.choice(ids).unwrap_or(TOP);
    let handle = nodes.get(id).and_then(|node| node.handles.first().cloned());
    match (random.u8(..14), handle) {
        (0..3, _) => drop(nodes.enter(&from, identity)),
        (3..6, _) => drop(nodes.forget(id, random.u64(1..3))),
        (6, _) => drop(nodes.unname(&from)),
        (7, _) => nodes.set_lookup_denial(id, random.bool().then(|| "denied".into())),
        (8, _) => nodes.note_other_names(id),
        (9, _) if nodes.renaming.is_some() => nodes.end_rename(random.bool()),
        (9, _) if !from.starts_with(&to) && !to.starts_with(&from) => {
            nodes.begin_rename(Rename { from, to, exchange: random.bool(), source: identity });
        }
        (10, Some(handle)) => nodes.close(&handle),
        (11, Some(handle)) => nodes.forbid_reopening(&handle),
        (12, _) => nodes.set_init_request(vec![random.u8(..); 3]),
        _ => {
            let opening = Opening { node: id, access: random.u32(..3), birth: Some(5) };
            nodes.open(any_file(), opening, random.bool().then(|| "agent".into()), None);
        }
    }
}

#[test]
fn a_journal_cut_at_any_point_gives_the_last_save_or_the_one_under_way() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let test_memory = TestMemory::default();
        let mut nodes = restore(&test_memory);
        let mut saved = describe(&nodes);
        for _ in 0..150 {
            (0..random.usize(1..4)).for_each(|_| change(&mut nodes, &mut random));
            let wanted = describe(&nodes);
            let compacts = random.u8(..5) == 0;
            let most_bytes = if compacts { 3 * test_memory.size() + 1 } else { 100 };
            test_memory.cut_after(random.bool().then(|| random.usize(..most_bytes)));
            let result = if compacts { nodes.compact() } else { nodes.save() };
            test_memory.cut_after(None);

            let actual = describe(&restore(&test_memory.copy()));
            assert!(actual == wanted || result.is_err() && actual == saved, "seed {seed}");
            saved = actual;
            // Otherwise it was a write that failed, and the process goes on.
            if random.bool() {
                nodes = restore(&test_memory);
            }
        }
    }
}

#[test]
fn a_compaction_can_be_cut_at_every_byte() {
    let mut random = fastrand::Rng::with_seed(3);
    let test_memory = TestMemory::default();
    let mut nodes = restore(&test_memory);
    (0..80).for_each(|_| change(&mut nodes, &mut random));
    nodes.save().unwrap();
    let wanted = describe(&nodes);
    for allowance in 0.. {
        let copy = test_memory.copy();
        copy.cut_after(Some(allowance));
        let result = restore(&copy).compact();
        assert_eq!(describe(&restore(&copy)), wanted, "after {allowance} bytes");
        if result.is_ok() {
            return assert!(copy.size() < test_memory.size());
        }
    }
}

#[test]
fn the_journal_stays_in_proportion_to_what_is_live() {
    let test_memory = TestMemory::default();
    let mut nodes = restore(&test_memory);
    let ids = Vec::from_iter((2..30_000).map(|inode| {
        let (id, _) = nodes.enter(Path::new(&format!("/w/{inode}")), file(inode));
        nodes.save().unwrap();
        id
    }));
    ids.into_iter().for_each(|id| drop(nodes.forget(id, 1)));
    for _ in 0..30_000 {
        let (id, _) = nodes.enter(Path::new("/w/again"), file(2));
        nodes.save().unwrap();
        nodes.forget(id, 1);
        assert!(test_memory.size() < 500_000);
    }
}

#[test]
fn a_damaged_journal_is_refused() {
    use crate::journal::Memory;

    let test_memory = TestMemory::default();
    test_memory.write(&[8, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 99], 0).unwrap();
    assert!(Nodes::restore(Box::new(test_memory)).is_err());
}
