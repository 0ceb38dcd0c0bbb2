#!/bin/sh
# Usage: srp_target.sh GID
# Offers a RAM disk of 64 MiB by the SCSI RDMA protocol (SRP) to the initiator whose port has this GID.
set -eu
modprobe brd rd_nr=1 rd_size=65536
modprobe -a target_core_iblock ib_srpt
grep -q /sys/kernel/config /proc/mounts || mount -t configfs configfs /sys/kernel/config

disk=/sys/kernel/config/target/core/iblock_0/disk
mkdir -p $disk
echo udev_path=/dev/ram0 >$disk/control
echo 1 >$disk/enable

# The target names its own port and the initiator's by their GUIDs. A GUID is the second half of a GID.
group=/sys/kernel/config/target/srpt/$(cut -d : -f 5- /sys/class/infiniband/mthca0/ports/1/gids/0)/tpgt_1
initiator=$group/acls/$(echo "$1" | cut -d : -f 5-)
mkdir -p "$group/lun/lun_0" "$initiator/lun_0"
ln -s $disk "$group/lun/lun_0/"
ln -s "$group/lun/lun_0" "$initiator/lun_0/"
echo 1 >"$group/enable"
