"""Reads a number from a request's body, and refuses a body in which a server might read another."""

import json
import re
import unicodedata
from fractions import Fraction
from urllib.parse import unquote_plus

import bulkhead_pb2 as pb
from headers import Headers, is_compressed, values
from refusal import HardDeny

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,29})(\.[0-9]{1,30})?")
_MEDIA_TYPE = re.compile(rb'([\w.+/-]+)\s*(?:;\s*charset=(?:utf-8|"utf-8"))?')


class _Members(list[tuple[str, object]]):
    """A JSON object, with any repeated keys."""


def read(
    field: pb.EgressSetup.Field, headers: Headers, query: str, body: bytes | None
) -> int | None:
    """Returns the field's scaled value, or `None` if the body plainly lacks it. `body`
    is `None` if it could not be held whole.
    """
    try:
        text = _find(field, headers, query, body)
        return None if text is None else _scaled(text, field.scale)
    except (UnicodeError, json.JSONDecodeError, RecursionError):
        cause = "the body is malformed"
    except ValueError as error:
        cause = str(error)
    raise HardDeny(
        "fields", f"has a field {field.name} that cannot be read exactly: {cause}"
    )


def _find(
    field: pb.EgressSetup.Field, headers: Headers, query: str, body: bytes | None
) -> str | None:
    pointer = [
        step.replace("~1", "/").replace("~0", "~") for step in field.json.split("/")[1:]
    ]
    keys = [key for key in (field.form, *pointer[:1], *pointer[-1:]) if key]
    if _mentions(query.removeprefix("?"), keys):
        raise ValueError("it is in the query")
    if body is None:
        raise ValueError("the body is too large or too slow")
    if not body:
        return None
    if is_compressed(headers):
        raise ValueError("the body is compressed")

    text = body.decode()
    stated = _MEDIA_TYPE.fullmatch(b",".join(values(headers, b"content-type")).lower())
    kind = stated[1] if stated else b""
    is_json = kind == b"application/json" or kind.endswith(b"+json")
    if is_json and field.HasField("json"):
        if _mentions(text, keys):
            raise ValueError("the body could be taken for a form")
        return _from_json(text, pointer)
    if kind == b"application/x-www-form-urlencoded" and field.HasField("form"):
        if text.lstrip("\ufeff \t\r\n").startswith(("{", "[")) or "\0" in text:
            raise ValueError("the body could be taken for JSON")
        return _from_form(text, field.form)
    raise ValueError("the body is of another type")


def _from_json(text: str, pointer: list[str]) -> str | None:
    # Numbers stay as they were written, since a float would round them.
    node = json.loads(text, object_pairs_hook=_Members, parse_int=str, parse_float=str)
    for step in pointer:
        if isinstance(node, _Members):
            found = [member for member in node if _resembles(member[0], step)]
            if not found:
                return None
            if [key for key, _ in found] != [step]:
                raise ValueError("a key is repeated or spelled in another way")
            node = found[0][1]
        elif isinstance(node, list) and re.fullmatch("0|[1-9][0-9]*", step):
            if int(step) >= len(node):
                return None
            node = node[int(step)]
        else:
            raise ValueError("the body has another shape")
    if not isinstance(node, str):
        raise ValueError("it is not a plain decimal number")  # noqa: TRY004
    return node


def _from_form(text: str, key: str) -> str | None:
    found = [pair for pair in _pairs(text, "[&;]") if _resembles(pair[0], key)]
    if not found:
        return None
    # Servers differ on whether `;` divides pairs, so both readings must agree.
    if len(found) > 1 or found[0][0] != key or found[0] not in _pairs(text, "&"):
        raise ValueError("a key is repeated or spelled in another way")
    return found[0][1]


def _pairs(text: str, divider: str) -> list[tuple[str, str]]:
    pairs = (pair.partition("=") for pair in re.split(divider, text) if pair)
    return [(unquote_plus(key), unquote_plus(value)) for key, _, value in pairs]


def _mentions(form: str, keys: list[str]) -> bool:
    names = (name for name, _ in _pairs(form, "[&;]"))
    return any(_resembles(name, key) for name in names for key in keys)


def _resembles(one: str, other: str) -> bool:
    """Whether some server takes one key for the other, or for a part of it."""
    first, second = _words(one), _words(other)
    shared = min(len(first), len(second))
    nested = shared > 0 and first[:shared] == second[:shared]
    return nested or "".join(first) == "".join(second)


def _words(key: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", key).upper().casefold()
    return re.findall(r"[^\[\].\s\x00\ufeff]+", re.sub("[_-]", "", folded))


def _scaled(text: str, scale: int) -> int:
    if not _NUMBER.fullmatch(text):
        raise ValueError("it is not a plain decimal number")
    value = Fraction(text) * scale
    if value.denominator != 1 or abs(value) >= 1 << 63:
        raise ValueError("it is too large, or not whole once it is scaled")
    return int(value)
