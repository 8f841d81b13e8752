"""Finds the peers and tools. One that is missing is an error that says how to install it."""

import shutil
import subprocess
from pathlib import Path

from measure import BenchError

TARGET = Path(__file__).resolve().parents[2] / "target"
# What a box and its native twin have on PATH, and where Debian puts nghttpd.
SYSTEM = "/usr/bin:/bin:/usr/sbin"


def from_system(program: str, package: str) -> str:
    found = shutil.which(program, path=SYSTEM)
    if found is None:
        raise BenchError(f"{program} is missing; install the package `{package}`")
    return found


def from_target(program: str, pattern: str) -> str:
    for path in TARGET.glob(pattern):
        if path.is_file():
            return str(path)
    raise BenchError(f"{program} is missing; run tests/bench/peers/install")


def curl() -> str:
    return from_system("curl", "curl")


def git() -> str:
    return from_system("git", "git")


def nghttpd() -> str:
    return from_system("nghttpd", "nghttp2-server")


def openssl() -> str:
    return from_system("openssl", "openssl")


def tar() -> str:
    return from_system("tar", "tar")


def mitmdump() -> str:
    return from_target("mitmproxy", "peers/mitmproxy/bin/mitmdump")


def node_folder() -> Path:
    """The folder that has both node and npm."""
    return Path(from_target("node", "agents/bin/node")).resolve().parent


def packages() -> Path:
    return Path(from_target("the packages", "peers/packages/installed")).parent


def pnpm() -> Path:
    return Path(from_target("pnpm", "peers/node_modules/pnpm/package.json")).parent


def uv() -> str:
    return from_target("uv", "agents/python/bin/uv")


def rust_folder() -> Path:
    """The toolchain itself. The programs that rustup puts on PATH only lead to it."""
    rustc = shutil.which("rustc")
    if rustc is None:
        raise BenchError("rustc is missing; install Rust with rustup")
    asked = subprocess.run(
        [rustc, "--print", "sysroot"], capture_output=True, text=True, check=False
    )
    if asked.returncode != 0:
        raise BenchError(f"rustc does not say where it is installed:\n{asked.stderr}")
    return Path(asked.stdout.strip())


# The other sandboxes, each as the words that come before the command to run in it.


def bubblewrap() -> list[str]:
    options = "--unshare-all --ro-bind / / --dev /dev --proc /proc"
    return [from_system("bwrap", "bubblewrap"), *options.split()]


def codex() -> list[str]:
    """The native binary, without the Node script that npm puts in front of it."""
    pattern = "agents/node_modules/@openai/codex-linux-*/vendor/*/bin/codex"
    return [from_target("codex", pattern), "sandbox", "--"]


def srt() -> list[str]:
    for program, package in (
        ("bwrap", "bubblewrap"),
        ("rg", "ripgrep"),
        ("socat", "socat"),
    ):
        from_system(program, package)
    node = from_target("node", "agents/bin/node")
    return [node, from_target("srt", "peers/node_modules/.bin/srt")]
