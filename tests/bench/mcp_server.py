#!/usr/bin/python3
"""An MCP server that adds as little as it can to a figure. Each tool returns its `text`."""

import json
import sys

TOOLS = 1000


def tool(number: int) -> dict[str, object]:
    """Describes one tool. No two have the same schema, so nothing is gained by sharing
    one.
    """
    properties = {
        "text": {"type": "string", "description": "What to say."},
        "amount": {"type": "number"},
        "mode": {"type": "string", "enum": ["fast", "careful"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        f"option_{number}": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["text"]}
    return {
        "name": f"tool_{number}",
        "description": f"Tool number {number}. " * 10,
        "inputSchema": schema,
    }


def main() -> None:
    catalog = json.dumps({"tools": [tool(number) for number in range(TOOLS)]})
    for line in sys.stdin:
        request = json.loads(line)
        match request["method"]:
            case "initialize":
                about = {"name": "bench", "version": "1"}
                result = json.dumps({**request["params"], "serverInfo": about})
            case "tools/list":
                result = catalog
            case "tools/call":
                text = request["params"]["arguments"]["text"]
                result = json.dumps({"content": [{"type": "text", "text": text}]})
            case _:
                continue
        reply = f'{{"jsonrpc": "2.0", "id": {request["id"]}, "result": {result}}}'
        print(reply, flush=True)


if __name__ == "__main__":
    main()
