#!/bin/sh
# Usage: srp_initiator.sh GID
# Connects to the disk of srp_target.sh at the port with this GID, which becomes /dev/sda.
set -eu
retry=$(dirname "$0")/retry.sh
modprobe -a ib_srp sd_mod

# The target names its service after its card's GUID, which is one less than the GUID of port 1.
gid=$(echo "$1" | tr -d :)
guid=$(printf %016x $((0x$(echo "$gid" | cut -c 17-) - 1)))
target=id_ext=$guid,ioc_guid=$guid,service_id=$guid,dgid=$gid,pkey=ffff
"$retry" "echo $target >/sys/class/infiniband_srp/srp-mthca0-1/add_target"
"$retry" "test -b /dev/sda"
