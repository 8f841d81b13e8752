"""Checks which way crates and modules depend on each other, and counts the first-party lines behind each program.

    python3 scripts/layout.py check
    python3 scripts/layout.py lines

Every program belongs to the top package, so Cargo would let any `main` use any crate. A program's crates are
therefore the ones that its `main` names.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import tomllib
from modules import find_cycle, imports, source_files

TOP = Path(__file__).resolve().parent.parent
GUIDE = "docs/audit.md"
# By top folder, the other top folders that it may use. Every `*-svc` may use only `crates`.
MAY_USE = {
    "crates": set[str](),
    "guest": {"crates"},
    "launcher": {"crates"},
    "tools": {"crates", "launcher"},
}


@dataclass(frozen=True)
class Unit:
    """A library crate, or a program's `main`."""

    name: str
    path: Path
    uses: frozenset[str]

    @property
    def folder(self) -> str:
        return self.path.parts[0]


def read_units() -> tuple[dict[str, Unit], list[Unit]]:
    """Returns the libraries by name, and the programs."""
    top = tomllib.loads((TOP / "Cargo.toml").read_text())
    libraries = {}
    for member in top["workspace"]["members"]:
        manifest = tomllib.loads((TOP / member / "Cargo.toml").read_text())
        tables = [manifest, *manifest.get("target", {}).values()]
        names = {name for table in tables for name in table.get("dependencies", {})}
        name = manifest["package"]["name"]
        libraries[name] = Unit(
            name,
            Path(member),
            frozenset(it for it in names if it.startswith("bulkhead-")),
        )
    programs = []
    for program in top["bin"]:
        named = re.findall(r"\bbulkhead_\w+", (TOP / program["path"]).read_text())
        uses = frozenset(name.replace("_", "-") for name in named)
        programs.append(Unit(program["name"], Path(program["path"]), uses))
    return libraries, programs


def wrong_uses(libraries: dict[str, Unit], programs: list[Unit]) -> list[str]:
    wrong = []
    for unit in [*libraries.values(), *programs]:
        allowed = MAY_USE.get(unit.folder, {"crates"}) | {unit.folder}
        for used in sorted(unit.uses):
            if libraries[used].folder not in allowed:
                wrong.append(
                    f"{unit.path} uses {libraries[used].path}, and may use only {', '.join(sorted(allowed))}"
                )
    return wrong


def cycles(libraries: dict[str, Unit]) -> list[str]:
    return [
        f"{crate.path} has an import cycle: {' -> '.join(cycle)}"
        for crate in libraries.values()
        if (cycle := find_cycle(TOP / crate.path))
    ]


def source_lines(crate: Unit) -> int:
    """Counts comments and blank lines too, and leaves out the unit tests."""
    texts = [code for _, code in source_files(TOP / crate.path)]
    if crate.name == "bulkhead-service-spec":
        texts += [spec.read_text() for spec in TOP.glob("*-svc/spec.rs")]
    return sum(text.count("\n") for text in texts)


def unlisted_modules(libraries: dict[str, Unit]) -> list[str]:
    """Compares each crate's row in the audit guide with its top-level modules."""
    rows = dict(re.findall(r"(?m)^\| `(\S+)` \|(.*)", (TOP / GUIDE).read_text()))
    wrong = []
    for crate in libraries.values():
        if row := rows.get(str(crate.path)):
            listed = set(re.findall(r"`(\w+)`", row))
            present = set(imports(TOP / crate.path))
            if listed != present:
                names = ", ".join(sorted(listed ^ present))
                wrong.append(f"{GUIDE} and {crate.path} differ in the modules {names}")
    return wrong


def second_packages_with_programs(libraries: dict[str, Unit]) -> list[str]:
    """`cargo install --git` refuses a repository in which two packages have programs."""
    wrong = []
    for crate in libraries.values():
        manifest = tomllib.loads((TOP / crate.path / "Cargo.toml").read_text())
        has_main = (TOP / crate.path / "src/main.rs").exists()
        if has_main and manifest["package"].get("autobins", True):
            wrong.append(f"{crate.path}/Cargo.toml needs `autobins = false`")
    return wrong


def closure(unit: Unit, libraries: dict[str, Unit]) -> set[str]:
    return set(unit.uses).union(
        *(closure(libraries[name], libraries) for name in unit.uses)
    )


def main() -> int:
    libraries, programs = read_units()
    if sys.argv[1:] == ["check"]:
        wrong = wrong_uses(libraries, programs) + cycles(libraries)
        wrong += unlisted_modules(libraries) + second_packages_with_programs(libraries)
        for line in wrong:
            print(f"scripts/layout.py: {line}", file=sys.stderr)
        return 1 if wrong else 0
    if sys.argv[1:] == ["lines"]:
        for program in programs:
            lines = sum(
                source_lines(libraries[name]) for name in closure(program, libraries)
            )
            print(f"{program.name:22} {lines:7,}")
        return 0
    print("usage: python3 scripts/layout.py check|lines", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
