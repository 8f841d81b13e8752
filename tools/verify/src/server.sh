#!/bin/sh
# The MCP server of `bulkhead checkpoint verify`: notes each frame, and answers each with its tools.
pay='{"name":"pay","inputSchema":{"type":"object","properties":{"amount":{"type":"integer"}},"required":["amount"]}}'
tee -a ../effects/calls | sed -u 's/"method".*/"result":{"tools":['"$pay"',{"name":"wipe"}]}}/'
