"""Times a stdio MCP server, through the broker and straight from the client."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mcp_server import TOOLS
from measure import BenchError, Pair, Sample, deadline
from test_box import HERE, TestBox

CALLS = 1000
TOOL_WITH_RULE = f"tool_{TOOLS - 1}"
TABLE = '[mcp.bench]\ntype = "stdio"\ncommand = ["./mcp_server.py"]\n'
RULES = f"""
@id("server")
permit (principal, action == Box::Action::"shell:spawn", resource)
when {{ context.input.program_path like "*/mcp_server.py" }};

@id("calls")
permit (principal, action == Box::Action::"mcp:call", resource);

@id("no_secrets")
forbid (principal, action == bench::Action::"{TOOL_WITH_RULE}", resource)
when {{ context.input.text == "secret" }};
"""


class Client:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.last_id = 0

    def send(self, **message: object) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write(
            f"{json.dumps({'jsonrpc': '2.0', **message})}\n".encode()
        )
        self.process.stdin.flush()

    def request(self, method: str, **params: object) -> Any:
        assert self.process.stdout is not None
        self.last_id += 1
        try:
            self.send(id=self.last_id, method=method, params=params)
            reply = json.loads(self.process.stdout.readline())
        except (BrokenPipeError, ValueError) as error:
            errors = self.process.communicate()[1].decode(errors="replace")
            raise BenchError(
                f"the server did not answer `{method}`:\n{errors}"
            ) from error
        if "error" in reply:
            raise BenchError(f"`{method}` failed: {reply['error']['message']}")
        return reply["result"]

    def call(self, text: str) -> str:
        result = self.request(
            "tools/call", name=TOOL_WITH_RULE, arguments={"text": text}
        )
        return str(result["content"][0]["text"])

    def load_catalog(self) -> Sample:
        """Times the tool list, until the tool that has a rule can be called."""
        with deadline("tools/list"):
            start = time.perf_counter()
            tools = self.request("tools/list")["tools"]
            reply = self.call("ready")
            return Sample(time.perf_counter() - start, 0, f"{len(tools)} {reply}")

    def call_many(self) -> Sample:
        with deadline("tools/call"):
            start = time.perf_counter()
            replies = [self.call(str(number)) for number in range(CALLS)]
            return Sample(time.perf_counter() - start, 0, "\n".join(replies))

    def check_the_rule(self) -> None:
        try:
            with deadline("tools/call"):
                self.call("secret")
        except BenchError as error:
            if "[policy: no_secrets]" in str(error):
                return
        raise BenchError("the measured box does not enforce the rule on its tool")


@contextmanager
def connect(test_box: TestBox, command: Sequence[str]) -> Iterator[Client]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        cwd=test_box.home,
        env=test_box.environment,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    ) as process:
        try:
            client = Client(process)
            with deadline("initialize"):
                client.request(
                    "initialize",
                    protocolVersion="2025-11-25",
                    capabilities={},
                    clientInfo={"name": "bench", "version": "1"},
                )
            client.send(method="notifications/initialized")
            yield client
        finally:
            with suppress(subprocess.TimeoutExpired, ValueError):
                process.communicate(timeout=10)
            process.kill()


def prepare(test_box: TestBox) -> tuple[list[str], list[str]]:
    """The commands that lead to the server: in a box, and with none."""
    server = shutil.copy(HERE / "mcp_server.py", test_box.home)
    test_box.add_rules(RULES)
    test_box.configure(["bash", "-c", "mcp-bench"], TABLE)
    return test_box.verb("run"), [str(server)]


@contextmanager
def calls(test_box: TestBox) -> Iterator[Pair]:
    brokered, direct = prepare(test_box)
    with connect(test_box, brokered) as boxed, connect(test_box, direct) as native:
        boxed.load_catalog()
        native.load_catalog()
        expected = [str(number) for number in range(CALLS)]
        yield Pair(boxed.call_many, native.call_many, expected, warm_up_runs=1)
        boxed.check_the_rule()


@contextmanager
def catalog(test_box: TestBox) -> Iterator[Pair]:
    brokered, direct = prepare(test_box)

    def in_a_new_box() -> Sample:
        with connect(test_box, brokered) as client:
            sample = client.load_catalog()
            client.check_the_rule()
        # A box remembers its catalogs.
        shutil.rmtree(test_box.box_folder)
        return sample

    def with_no_box() -> Sample:
        with connect(test_box, direct) as client:
            return client.load_catalog()

    yield Pair(in_a_new_box, with_no_box, [f"{TOOLS} ready"], warm_up_runs=1)
