#!/bin/sh
# Usage: nvme_target.sh ADDRESS
# Offers a RAM disk of 64 MiB by NVMe over RDMA, at this guest's own ADDRESS.
set -eu
modprobe brd rd_nr=1 rd_size=65536
modprobe nvmet_rdma
grep -q /sys/kernel/config /proc/mounts || mount -t configfs configfs /sys/kernel/config

subsystem=/sys/kernel/config/nvmet/subsystems/nqn.2027-01.test.softhca:disk
mkdir $subsystem $subsystem/namespaces/1
echo 1 >$subsystem/attr_allow_any_host
echo /dev/ram0 >$subsystem/namespaces/1/device_path
echo 1 >$subsystem/namespaces/1/enable

port=/sys/kernel/config/nvmet/ports/1
mkdir $port
echo rdma >$port/addr_trtype
echo ipv4 >$port/addr_adrfam
echo "$1" >$port/addr_traddr
echo 4420 >$port/addr_trsvcid
ln -s $subsystem $port/subsystems/
