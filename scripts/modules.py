"""Finds import cycles among the top-level modules of a crate.

A top-level module, with all that lies below it, stands for one concern. Modules that need each other belong below
one such module.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path


def source_files(crate: Path) -> Iterator[tuple[Path, str]]:
    """Yields each file's path below `src`, and its text without the unit tests."""
    for file in sorted((crate / "src").rglob("*.rs")):
        path = file.relative_to(crate / "src")
        if "tests" not in path.with_suffix("").parts:
            yield path, file.read_text().partition("#[cfg(test)]\nmod tests {")[0]


def names_after(prefix: str, code: str) -> Iterator[str]:
    """Yields `a` for `<prefix>a::b`, and `a` and `c` for `<prefix>{a::{b}, c}`."""
    for found in re.finditer(rf"(?<![\w:]){prefix}(\w+|\{{[^;]*)", code):
        group = found[1].removeprefix("{")
        while (flat := re.sub(r"\{[^{}]*\}", "", group)) != group:
            group = flat
        yield from re.findall(r"(?:^|,)\s*(\w+)", group)


def imports(crate: Path) -> dict[str, set[str]]:
    """Returns, for each top-level module, the others that it names."""
    files = {path: re.sub(r"//.*", "", code) for path, code in source_files(crate)}
    root = files.pop(Path("lib.rs"))
    files.pop(Path("main.rs"), None)
    modules = {Path(path.parts[0]).stem for path in files}
    # A name that the root imports from a module counts as that module.
    owner = {module: module for module in modules}
    for module, names in re.findall(r"\buse (?:crate::)?(\w+)::([^;]*);", root):
        if module in modules:
            owner = dict.fromkeys(re.findall(r"\w+", names), module) | owner
    graph: dict[str, set[str]] = {module: set() for module in modules}
    for path, code in files.items():
        module = Path(path.parts[0]).stem
        depth = len(path.parts) - (path.name == "mod.rs")
        named = names_after(f"(?:crate::|{'super::' * depth})", code)
        graph[module] |= {owner[name] for name in named if name in owner} - {module}
    return graph


def find_cycle(crate: Path) -> list[str] | None:
    """Returns one cycle, in which each module imports the next."""
    graph = {module: sorted(used) for module, used in sorted(imports(crate).items())}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return None
