#!/bin/sh
# Usage: nfs_server.sh ADDRESS
# Exports the folder /run/export, which is in memory, by NFS over RDMA to the client at ADDRESS.
set -eu
modprobe -a nfsd rpcrdma
mount -t nfsd nfsd /proc/fs/nfsd
mkdir /run/export /run/nfs-clients
mount -t tmpfs tmpfs /run/export

# The kernel would ask rpc.mountd who the client is, what it may use, and which folder has the file system id 0.
# These lines give the answers beforehand, so that the guest needs no NFS packages.
expiry=$(($(date +%s) + 365 * 24 * 3600))
flags=$((0x2000 | 0x400)) # fsid, no_subtree_check
echo "nfsd $1 $expiry client" >/proc/net/rpc/auth.unix.ip/channel
echo "client /run/export $expiry $flags 65534 65534 0" >/proc/net/rpc/nfsd.export/channel
printf '%s\n' "client 1 \\x00000000 $expiry /run/export" >/proc/net/rpc/nfsd.fh/channel

echo /run/nfs-clients >/proc/fs/nfsd/nfsv4recoverydir
echo -3 >/proc/fs/nfsd/versions # Version 3 would need rpcbind.
echo rdma 20049 >/proc/fs/nfsd/portlist
echo 4 >/proc/fs/nfsd/threads
echo Y >/proc/fs/nfsd/v4_end_grace # No client has locks to reclaim, so the server need not wait for any.
