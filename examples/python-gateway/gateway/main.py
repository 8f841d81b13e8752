"""Starts the gateway: reads the set-up, answers it, and serves until the launcher says to stop."""

import asyncio
import functools
import os
import socket
from typing import NoReturn

import bulkhead_pb2 as pb
import channel
import settings
from decider import Decider
from proxy import Proxy


async def answer_heartbeats(heartbeat: socket.socket) -> None:
    """Echoes the supervisor's heartbeats. It runs on the loop that serves, so that a
    gateway which is stuck gets replaced.
    """
    loop = asyncio.get_running_loop()
    heartbeat.setblocking(False)
    while pings := await loop.sock_recv(heartbeat, 64):
        await loop.sock_sendall(heartbeat, pings)


async def await_stop(control: socket.socket) -> None:
    control.setblocking(False)
    await asyncio.get_running_loop().sock_recv(control, 1)


def hang_up(_reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closes a connection to a listener that this gateway does not implement. The
    launcher keeps each one open, so a client that nobody accepts would wait.
    """
    writer.transport.abort()


async def serve(
    control: socket.socket, setup: pb.Setup, descriptors: list[int]
) -> NoReturn:
    decider = Decider(setup.endpoint)
    proxy = Proxy(setup, decider)
    channel.send(control, pb.Started())

    # The first descriptor is the channel for `ReadSecret`, which only renewed secrets
    # need. The last is the heartbeat's.
    sockets = (socket.socket(fileno=number) for number in descriptors[1:-1])
    for network in setup.egress.networks:
        listener, otlp, _dns = next(sockets), next(sockets), next(sockets)
        accept = functools.partial(proxy.serve, network.caller)
        await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)
        for other in [otlp, *(next(sockets) for _ in range(network.capture_listeners))]:
            await asyncio.start_server(hang_up, sock=other)

    heartbeat = socket.socket(fileno=descriptors[-1])
    work = (decider.attend(), answer_heartbeats(heartbeat), await_stop(control))
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    # Nothing is left to save, and an orderly exit would wait for any lookup in progress.
    os._exit(0)


def main() -> None:
    control = socket.socket(fileno=0)
    frame, descriptors = channel.receive(control)
    setup = pb.Setup.FromString(frame)
    if refusal := settings.refusal(setup):
        channel.send(control, pb.Started(refused=refusal))
    else:
        asyncio.run(serve(control, setup, descriptors))


if __name__ == "__main__":
    main()
