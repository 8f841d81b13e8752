#!/bin/sh
# Tries fifty payments of $2.90 at once, and prints each reply's status.
curl --silent --no-progress-meter --parallel --parallel-immediate --parallel-max 50 --data amount=2.90 \
    --output /dev/null --write-out '%{http_code}\n' 'http://pay.example.com/orders/[1-50]'
