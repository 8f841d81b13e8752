"""Serves a Strands agent on the AgentCore contract, with a fresh box for each conversation.

    python agentcore.py path/to/template/box.toml

It has no log-in of its own: whoever reaches its port spends your model's tokens.
"""

import argparse
import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import uvicorn
from bulkhead_sandbox import BoxError, BulkheadSandbox
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from strands import Agent
from strands.hooks import BeforeToolCallEvent
from strands.models import Model

SESSION_HEADER = "x-amzn-bedrock-agentcore-runtime-session-id"
MAX_BODY_BYTES = 1 << 20


@dataclass
class Conversation:
    sandbox: BulkheadSandbox
    agent: Agent | None = None
    is_busy: bool = False
    last_used: float = field(default_factory=time.monotonic)
    tool_calls: int = 0


class Service:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.conversations: dict[str, Conversation] = {}

    async def ping(self, _: Request) -> JSONResponse:
        is_busy = any(it.is_busy for it in self.conversations.values())
        return JSONResponse({"status": "HealthyBusy" if is_busy else "Healthy"})

    async def invoke(self, request: Request) -> JSONResponse:
        length = request.headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return refusal(413, "send a body of known length, up to 1 MiB")
        try:
            prompt = (await request.json())["prompt"]
        except (ValueError, KeyError, TypeError, RecursionError):
            prompt = None
        session = request.headers.get(SESSION_HEADER)
        if not (isinstance(prompt, str) and prompt and session):
            return refusal(
                400, f'send {{"prompt": "…"}} with the header {SESSION_HEADER}'
            )
        if (
            session not in self.conversations
            and len(self.conversations) >= self.options.conversations
        ):
            return refusal(503, "too many conversations are open")
        conversation = self.conversations.setdefault(
            session, Conversation(BulkheadSandbox(self.options.template, fresh=True))
        )
        if conversation.is_busy:
            return refusal(409, "this conversation is still answering")
        conversation.is_busy = True
        conversation.tool_calls = 0
        try:
            return await self.answer(conversation, prompt)
        except BoxError as error:
            del self.conversations[session]
            await asyncio.to_thread(conversation.sandbox.close)
            return refusal(500, str(error))
        finally:
            conversation.is_busy = False
            conversation.last_used = time.monotonic()

    async def answer(self, conversation: Conversation, prompt: str) -> JSONResponse:
        if conversation.agent is None:
            conversation.agent = await asyncio.to_thread(self.begin, conversation)
        elif not conversation.sandbox.is_running:
            raise BoxError(
                "this conversation's box has stopped; send the prompt again to start over"
            )
        out_of_time = threading.Event()
        timer = asyncio.get_running_loop().call_later(
            self.options.seconds, out_of_time.set
        )
        try:
            result = await conversation.agent.invoke_async(
                prompt,
                limits={
                    "turns": self.options.model_calls,
                    "total_tokens": self.options.tokens,
                },
                cancel_signal=out_of_time,
            )
        finally:
            timer.cancel()
        stop_reason: str = result.stop_reason
        if stop_reason == "cancelled":
            stop_reason = "limit_time" if out_of_time.is_set() else "limit_tool_calls"
        return JSONResponse(
            {"response": str(result).strip(), "stop_reason": stop_reason}
        )

    def begin(self, conversation: Conversation) -> Agent:
        def count(event: BeforeToolCallEvent) -> None:
            conversation.tool_calls += 1
            if conversation.tool_calls > self.options.tool_calls:
                event.cancel_tool = "This request has used all of its tool calls."
                event.agent.cancel()

        chosen = model(self.options.model)
        conversation.sandbox.start()
        agent = Agent(model=chosen, sandbox=conversation.sandbox, callback_handler=None)
        agent.hooks.add_callback(BeforeToolCallEvent, count)
        return agent

    async def end_idle(self) -> None:
        while True:
            await asyncio.sleep(1)
            for session, it in list(self.conversations.items()):
                if (
                    not it.is_busy
                    and time.monotonic() - it.last_used > self.options.idle_seconds
                ):
                    self.conversations.pop(session, None)
                    try:
                        await asyncio.to_thread(it.sandbox.close)
                    except OSError:
                        logging.getLogger(__name__).exception(
                            "cannot remove a conversation's box"
                        )

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self.end_idle())
        yield
        sweeper.cancel()
        for conversation in self.conversations.values():
            conversation.sandbox.close()


def model(name: str | None) -> Model | str | None:
    """Chooses the model: Bedrock's, unless there is a key for Anthropic's own API."""
    if name is None or "ANTHROPIC_API_KEY" not in os.environ:
        return name
    from strands.models.anthropic import AnthropicModel

    chosen: Model = AnthropicModel(model_id=name, max_tokens=4096)
    return chosen


def refusal(status: int, error: str) -> JSONResponse:
    return JSONResponse({"error": error}, status)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "template", help="each conversation gets a copy of this box.toml's folder"
    )
    parser.add_argument("--host", default="127.0.0.1", help="AgentCore needs 0.0.0.0")
    parser.add_argument("--model", help="a model's id")
    for flag, default, meaning in (
        ("--port", 8080, "the port"),
        ("--model-calls", 20, "for each request"),
        ("--tool-calls", 40, "for each request"),
        ("--tokens", 500_000, "for each request"),
        ("--seconds", 300, "for each request"),
        ("--conversations", 16, "open at once"),
        ("--idle-seconds", 900, "before a conversation and its box end"),
    ):
        parser.add_argument(flag, type=int, default=default, help=meaning)
    options = parser.parse_args()
    service = Service(options)
    routes = [
        Route("/ping", service.ping),
        Route("/invocations", service.invoke, methods=["POST"]),
    ]
    uvicorn.run(
        Starlette(routes=routes, lifespan=service.lifespan),
        host=options.host,
        port=options.port,
    )


if __name__ == "__main__":
    main()
