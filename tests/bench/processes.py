"""What /proc says about a process and its descendants."""

from contextlib import suppress
from pathlib import Path

from measure import BenchError


def field(pid: int, file: str, name: str) -> str:
    for line in Path(f"/proc/{pid}/{file}").read_text().splitlines():
        if line.startswith(f"{name}:"):
            return line.split()[1]
    raise BenchError(f"/proc/{pid}/{file} has no {name}")


def process_tree(ancestor: int) -> dict[int, str]:
    """The process and its living descendants, with their names."""
    parents, names = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        pid = int(folder.name)
        with suppress(OSError):
            names[pid] = (folder / "comm").read_text().strip()
            if field(pid, "status", "State") != "Z":
                parents[pid] = int(field(pid, "status", "PPid"))
    found = [ancestor]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return {pid: names[pid] for pid in found}


def peak_mebibytes(pid: int) -> float:
    """The most memory that the process has had resident."""
    return int(field(pid, "status", "VmHWM")) / 1024


def proportional_mebibytes(pid: int) -> float:
    """The process's PSS, in which a shared page is split among those who map it."""
    return int(field(pid, "smaps_rollup", "Pss")) / 1024
