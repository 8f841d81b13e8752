"""A clean debug build of a generated workspace, whose `target` is in the governed project."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import programs
from measure import Pair, Sample
from test_box import TestBox, Worker
from trees import PAUSE_SECONDS

LIBRARIES = 4
MODULES = 6
# Derives and generic collections give the compiler the work that everyday code does.
MODULE = """
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Item { name: String, weight: u64 }

pub fn total(count: u64) -> u64 {
    let mut items: Vec<Item> = (0..count).map(|weight| Item { name: format!("{weight}"), weight }).collect();
    items.sort();
    let named: BTreeMap<String, Item> = items.into_iter().map(|it| (format!("{it:?}"), it)).collect();
    named.values().map(|item| item.weight).sum()
}
"""
COUNT = 10
TOTAL = LIBRARIES * MODULES * sum(range(COUNT))


def write_crate(folder: Path, name: str, more: str, sources: dict[str, str]) -> None:
    (folder / "src").mkdir(parents=True)
    (folder / "Cargo.toml").write_text(
        f'[package]\nname = "{name}"\nedition = "2021"\n{more}'
    )
    for file, text in sources.items():
        (folder / "src" / file).write_text(text)


def write_workspace(project: Path) -> None:
    modules = [f"module{number}" for number in range(MODULES)]
    libraries = [f"library{number}" for number in range(LIBRARIES)]
    root = "".join(f"mod {name};\n" for name in modules)
    calls = " + ".join(f"{name}::total(count)" for name in modules)
    root += f"pub fn total(count: u64) -> u64 {{ {calls} }}\n"
    for library in libraries:
        sources = {f"{name}.rs": MODULE for name in modules}
        write_crate(project / library, library, "", {"lib.rs": root, **sources})
    needs = "".join(f'{name} = {{ path = "{name}" }}\n' for name in libraries)
    calls = " + ".join(f"{name}::total({COUNT})" for name in libraries)
    main = f'fn main() {{ println!("{{}}", {calls}); }}\n'
    write_crate(
        project, "total", f"[workspace]\n[dependencies]\n{needs}", {"main.rs": main}
    )


@contextmanager
def clean_build(test_box: TestBox) -> Iterator[Pair]:
    test_box.is_default = True
    test_box.add_to_path(programs.rust_folder() / "bin")
    write_workspace(test_box.project)

    def build(worker: Worker, project: Path) -> Sample:
        built = worker.run("cargo build --quiet --offline")
        if built.status != 0:
            return built
        printed = test_box.must_run([str(project / "target/debug/total")])
        shutil.rmtree(project / "target")
        return replace(built, output=built.output + printed)

    with test_box.workers() as (boxed, native):
        yield Pair(
            lambda: build(boxed, test_box.project),
            lambda: build(native, test_box.native_project),
            expected=[str(TOTAL)],
            warm_up_runs=1,
            pause=PAUSE_SECONDS,
        )
