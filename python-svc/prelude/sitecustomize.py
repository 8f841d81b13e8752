"""Runs before each script in a box: adds fetch(), and puts a rule's text in PermissionError.

Nothing here enforces anything. It runs at every start, on Python 3.8 or later, so it
imports only what is built into the interpreter or loaded already.
"""

import _thread
import atexit
import builtins
import io
import os
import sys
import time

# The sandbox's init leaves a denial here, as the target of a link, for the refused thread.
_DENIAL = "/dev/shm/.bulkhead-denial-%d"
# Init looks here for the path that ended a script, and says whether it is out of the box's reach.
_FATAL = "/dev/shm/.bulkhead-fatal-%d"
_ENOENT, _EROFS = 2, 30
# A file's time comes from a clock that lags by up to one tick.
_TICK = 0.02

_lstat, _readlink, _unlink, _now = os.lstat, os.readlink, os.unlink, time.time
# The file that `open` last failed to write.
_unwritten: object = None


def _explain(error: OSError, began: float) -> None:
    link = _DENIAL % _thread.get_native_id()
    try:
        made, denial = _lstat(link).st_mtime, _readlink(link)
        _unlink(link)
    except OSError:
        return
    if made >= began - _TICK:
        error.strerror = denial
        error.args = (error.errno, denial)


def _leave_fatal_path() -> None:
    error = getattr(sys, "last_value", None)
    if not isinstance(error, OSError) or error.errno not in (_ENOENT, _EROFS):
        return
    writes = error.errno == _EROFS or error.filename is _unwritten
    try:
        name = os.fsdecode(error.filename)
        # A bare name may be that of a program which is not installed.
        if not writes and "/" not in name:
            return
        path = os.path.abspath(name)
        os.symlink(("write:" if writes else "read:") + path, _FATAL % os.getpid())
    except (OSError, TypeError, ValueError):
        return


class _Explained:
    """A file function. Like a builtin, it does not become a method when put in a class."""

    def __init__(self, module: str, function: "Callable[..., object]") -> None:
        self.__module__ = module
        self.__name__ = self.__qualname__ = function.__name__
        self.__doc__ = function.__doc__
        self.__wrapped__ = function

    def __call__(self, /, *args: object, **keywords: object) -> object:
        global _unwritten
        began = _now()
        try:
            return self.__wrapped__(*args, **keywords)
        except OSError as error:
            if isinstance(error, PermissionError):
                _explain(error, began)
            elif self.__module__ == "io":
                mode = args[1] if len(args) > 1 else keywords.get("mode", "r")
                _unwritten = None if "r" in str(mode) else error.filename
            # The traceback ends at the caller's line, as it would outside a box.
            error.__traceback__ = None
            raise

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _explain_denials() -> None:
    names = (
        "chdir chmod chown lchown link listdir lstat mkdir mkfifo mknod open readlink"
        " remove rename replace rmdir scandir stat symlink truncate unlink utime"
    )
    # shutil looks in these to choose its safer ways.
    abilities = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    for name in names.split():
        plain = getattr(os, name)
        explained = _Explained("os", plain)
        setattr(os, name, explained)
        for able in abilities:
            if plain in able:
                able.add(explained)
    vars(builtins)["open"] = vars(io)["open"] = _Explained("io", open)


def fetch(
    url: str,
    method: str = "GET",
    headers: "dict[str, str] | None" = None,
    body: "str | bytes | None" = None,
) -> "dict[str, object]":
    """Make one HTTP request, and return {"status": int, "headers": dict, "body": str}."""
    import _bulkhead_fetch

    return _bulkhead_fetch.fetch(url, method, headers, body)


def _run_the_hosts_own() -> None:
    """This module hides the sitecustomize of the system or the project, so it runs that too."""
    from _frozen_importlib import _find_spec, _load  # type: ignore[attr-defined]

    here = os.path.dirname(__file__)
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        spec = _find_spec(__name__, None)
    finally:
        sys.path[:] = path
        sys.modules[__name__] = ours
    if spec is not None:
        _load(spec)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_explain_denials()
atexit.register(_leave_fatal_path)
vars(builtins)["fetch"] = fetch
_run_the_hosts_own()
