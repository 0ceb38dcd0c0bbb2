#!/bin/sh
# Usage: retry.sh COMMAND
# Repeats a shell command until it succeeds, because the other guest may still be booting. It gives up after a minute.
deadline=$(($(date +%s) + 60))
until error=$(eval "$1" 2>&1); do
	if [ "$(date +%s)" -ge $deadline ]; then
		echo "'$1' still fails, and dmesg may say why: $error" >&2
		exit 1
	fi
	sleep 0.5
done
