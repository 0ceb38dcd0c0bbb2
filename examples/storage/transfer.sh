#!/bin/sh
# Usage: transfer.sh FILE
# Overwrites a disk or a file with 50 MiB of random bytes, reads them back, and compares the checksums.
set -eu
data=$(mktemp -p /run)
trap 'rm "$data"' EXIT
head -c 50M /dev/urandom >"$data"

# Direct I/O bypasses this guest's page cache, so every byte crosses the fabric twice.
dd if="$data" of="$1" bs=1M oflag=direct conv=fsync status=none
written=$(cksum <"$data")
read=$(dd if="$1" bs=1M count=50 iflag=direct status=none | cksum)
echo "wrote $written"
echo "read  $read"
[ "$written" = "$read" ]
