#!/bin/bash
# Hands each line of its input to `bash -c`, as an agent would. It answers with a line of
# microseconds, exit status and output length, and then the output. Needs bash 5 for its clock.

while IFS= read -r command; do
    start=${EPOCHREALTIME/./}
    output=$(exec bash -c "$command" </dev/null 2>&1)
    status=$?
    end=${EPOCHREALTIME/./}
    printf '%d %d %d\n%s' $((end - start)) "$status" "${#output}" "$output"
done
