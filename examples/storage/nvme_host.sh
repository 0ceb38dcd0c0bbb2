#!/bin/sh
# Usage: nvme_host.sh ADDRESS
# Connects to the disk of nvme_target.sh at ADDRESS, which becomes /dev/nvme0n1.
set -eu
retry=$(dirname "$0")/retry.sh
modprobe nvme_rdma

# This is what `nvme connect` writes. After a lost connection, Linux tries again every second.
options=transport=rdma,traddr=$1,trsvcid=4420,nqn=nqn.2027-01.test.softhca:disk,reconnect_delay=1
"$retry" "echo $options >/dev/nvme-fabrics"
"$retry" "test -b /dev/nvme0n1"
