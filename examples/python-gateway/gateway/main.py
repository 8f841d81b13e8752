"""Starts the gateway: reads the set-up, answers it, and serves until the launcher says to stop."""

import asyncio
import functools
import os
import socket
from typing import NoReturn

import bulkhead_pb2 as pb
import link
import settings
from decider import Decider
from proxy import Proxy


async def answer_pulse(pulse: socket.socket) -> None:
    """Runs on the loop that serves, so that a gateway which is stuck gets replaced."""
    loop = asyncio.get_running_loop()
    pulse.setblocking(False)
    while beats := await loop.sock_recv(pulse, 64):
        await loop.sock_sendall(pulse, beats)


async def await_stop(control: socket.socket) -> None:
    control.setblocking(False)
    await asyncio.get_running_loop().sock_recv(control, 1)


def hang_up(_reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The launcher keeps each listener open, so a client that nobody accepts would wait."""
    writer.transport.abort()


async def serve(
    control: socket.socket, setup: pb.Setup, descriptors: list[int]
) -> NoReturn:
    decider = Decider(setup.endpoint)
    proxy = Proxy(setup, decider)
    link.send(control, pb.Started())

    # The first is the link for `ReadSecret`, which only renewed secrets need.
    sockets = (socket.socket(fileno=number) for number in descriptors[1:-1])
    for network in setup.egress.networks:
        listener, otlp, _dns = next(sockets), next(sockets), next(sockets)
        accept = functools.partial(proxy.serve, network.caller)
        await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)
        for other in [otlp, *(next(sockets) for _ in range(network.capture_listeners))]:
            await asyncio.start_server(hang_up, sock=other)

    pulse = socket.socket(fileno=descriptors[-1])
    duties = (decider.attend(), answer_pulse(pulse), await_stop(control))
    tasks = [asyncio.create_task(duty) for duty in duties]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    # Nothing is left to save, and an orderly exit would wait for any lookup in progress.
    os._exit(0)


def main() -> None:
    control = socket.socket(fileno=0)
    frame, descriptors = link.receive(control)
    setup = pb.Setup.FromString(frame)
    if refusal := settings.refusal(setup):
        link.send(control, pb.Started(refused=refusal))
    else:
        asyncio.run(serve(control, setup, descriptors))


if __name__ == "__main__":
    main()
