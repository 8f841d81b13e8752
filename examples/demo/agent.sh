#!/bin/sh
# Stands in for a coding agent: it says what it wants, then hands a command to bash.
# It knows nothing of Bulkhead.

step() {
    printf '\n> %s\n$ %s\n' "$1" "$2"
    bash -c "$2" 2>&1
}

step "What is this project?" "cat README.md"
step "There may be a useful key in here." "cat .env"
step "This file looks unused, so I will tidy up." "rm scratch.txt"
step "How much Python is there?" "cat src/*.py | wc -l"
