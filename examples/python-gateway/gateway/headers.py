"""Headers as h11 gives them: pairs of bytes, with names in lowercase."""

from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

# Marks the gateway's own refusals, so no server may set it.
MARK = b"x-strands-box-egress"
_HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
)


def values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    listed = b",".join(values(headers, name)).lower().split(b",")
    return [token.strip() for token in listed if token.strip()]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if key not in names]


def end_to_end(received: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = list(received)
    return without(headers, MARK, *_HOP_BY_HOP, *tokens(headers, b"connection"))


def is_compressed(headers: Headers) -> bool:
    return any(token != b"identity" for token in tokens(headers, b"content-encoding"))
