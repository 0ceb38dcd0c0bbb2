#!/bin/sh
# Usage: nfs_client.sh ADDRESS
# Mounts the folder of nfs_server.sh at ADDRESS on /run/nfs.
set -eu
retry=$(dirname "$0")/retry.sh
modprobe -a nfsv4 rpcrdma
mkdir /run/nfs
"$retry" "mount -i -t nfs4 -o vers=4.2,proto=rdma,port=20049,addr=$1 $1:/ /run/nfs"
