"""Channels: Unix stream sockets that carry protobuf messages, each after its length."""

import asyncio
import contextlib
import socket

import bulkhead_pb2 as pb

MAX_FRAME = 8 << 20
MAX_DESCRIPTORS = 253
NOTICE_SECONDS = 0.25


def _frame(message: pb.Started | pb.Notice) -> bytes:
    body: bytes = message.SerializeToString()
    return len(body).to_bytes(4, "little") + body


def _read(channel: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (more := channel.recv(length - len(data))):
            raise EOFError("the channel ended")
        data += more
    return data


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """One message, and the descriptors that came with its first byte."""
    first, descriptors, _, _ = socket.recv_fds(channel, 1, MAX_DESCRIPTORS)
    length = int.from_bytes(first + _read(channel, 3), "little")
    if length > MAX_FRAME:
        raise ValueError(f"a frame of {length} bytes is too long")
    return _read(channel, length), descriptors


def send(channel: socket.socket, message: pb.Started) -> None:
    channel.sendall(_frame(message))


async def notify(path: str, client_port: int, text: str) -> None:
    """Has a denial printed on the standard error of the command that caused it, if it can."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(NOTICE_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with contextlib.closing(writer):
                writer.write(_frame(pb.Notice(text=text, client_port=client_port)))
                await reader.read(64)
