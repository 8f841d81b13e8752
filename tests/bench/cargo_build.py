"""A clean debug build of a generated workspace, whose `target` is in the governed project."""

import itertools
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import programs
from measure import Pair, Sample
from test_box import TestBox, Worker

LIBRARIES = 4
MODULES = 6
MAY_START = 'permit (principal, action == Box::Action::"shell:spawn", resource);\n'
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
    (project / "target").mkdir()


@contextmanager
def clean_build(test_box: TestBox) -> Iterator[Pair]:
    toolchain = programs.rust_folder()
    # A toolchain from the distribution lies in a system folder, which needs no grant.
    grants = [] if toolchain == Path("/usr") else [str(toolchain)]
    path = shlex.quote(f"{toolchain}/bin:{test_box.environment['PATH']}")
    write_workspace(test_box.project)
    test_box.add_rules(MAY_START)
    numbers = itertools.count()

    def build(worker: Worker, project: Path) -> Sample:
        target = f"target/{next(numbers)}"
        settings = f"PATH={path} CARGO_HOME=$PWD/target/home"
        built = worker.run(
            f"{settings} cargo build --quiet --offline --target-dir {target}"
        )
        if built.status != 0:
            return built
        printed = test_box.must_run([str(project / target / "debug/total")])
        return replace(built, output=built.output + printed)

    with test_box.workers(f"filesystem.read = {json.dumps(grants)}\n") as (
        boxed,
        native,
    ):
        yield Pair(
            lambda: build(boxed, test_box.project),
            lambda: build(native, test_box.native_project),
            expected=[str(TOTAL)],
            warm_up_runs=1,
        )
