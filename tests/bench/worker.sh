#!/bin/bash
# Each line of its input is a number of copies and a command, which it hands to `bash -c`, as an
# agent would. It answers with a line of microseconds, exit status and output length, and then the
# output. Needs bash 5 for its clock.

# Fails if any copy does.
together() {
    local copy started=() status=0
    for ((copy = 0; copy < copies; copy++)); do
        bash -c "$command" &
        started+=($!)
    done
    for copy in "${started[@]}"; do
        wait "$copy" || status=$?
    done
    return "$status"
}

while read -r copies command; do
    start=${EPOCHREALTIME/./}
    if ((copies == 1)); then
        output=$(exec bash -c "$command" </dev/null 2>&1)
    else
        output=$(together </dev/null 2>&1)
    fi
    status=$?
    end=${EPOCHREALTIME/./}
    printf '%d %d %d\n%s' $((end - start)) "$status" "${#output}" "$output"
done
