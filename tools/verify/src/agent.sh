#!/bin/bash
# The agent of `bulkhead checkpoint verify`: runs each script that it is sent.

get() { curl --silent --max-time 10 --write-out ' status=%{http_code}\n' "$@" || [ $? != 28 ] || echo "curl got no answer"; }
pay() { get --header 'content-type: application/json' --data "$@"; }

# Starts a request on descriptor 3, and leaves its body unfinished.
upload() {
    exec 3<>"/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}"
    printf 'PUT http://%s/ HTTP/1.1\r\nhost: %s\r\ncontent-length: 12\r\n\r\n' "$1" "$1" >&3
    sleep 0.5
}

# Sends the 12 bytes that finish it.
finish() {
    (trap '' PIPE && printf %s "$1" >&3) 2>/dev/null
    sleep 0.3
    exec 3>&-
}

call() { printf '{"jsonrpc":"2.0","id":%s,"method":"tools/call","params":{"name":"%s","arguments":%s}}\n' "$@"; }
list() { echo '{"jsonrpc":"2.0","id":0,"method":"tools/list"}' && sleep 0.5; }

while IFS= read -r -d '' script; do
    eval "$script" 2>&1 </dev/null
    printf '\n-- end of script --\n'
done
