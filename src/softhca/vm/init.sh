#!/busybox sh
# The guest's first process: it loads the drivers, and makes the host's files its root.
set -e
/busybox mkdir -p /bin /proc /sys /lib/modules /host /usr-host /usr-own
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
. /job
read -r release </proc/sys/kernel/osrelease
ln -s / "/lib/modules/$release"
[ ! -s /modules.order ] || modprobe -a $(cat /modules.order)
mount -t sysfs sys /sys
for device in /sys/class/infiniband/*; do
	[ ! -e "$device" ] || printf %s "$node ${device##*/}" >"$device/node_desc"
done

# What is under /usr rarely changes, so only that is cached. It gains the kernel's modules.
nine_p=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $nine_p,cache=mmap root /host
mount -t 9p -o $nine_p,cache=loose,ro usr /usr-host
mount -t tmpfs tmpfs /usr-own
mkdir -p /usr-own/lib/modules /usr-own/sbin
[ -d "/usr-host/lib/modules/$release" ] || ln -s "$modules" "/usr-own/lib/modules/$release"
for tool in modprobe rmmod lsmod insmod; do
	[ -e /usr-host/sbin/$tool ] || [ -L /usr-host/sbin/$tool ] || ln -s /run/softhca/busybox /usr-own/sbin/$tool
done
mount -t overlay -o lowerdir=/usr-own:/usr-host usr /host/usr

mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/pts /host/dev/shm
mount -t devpts pts /host/dev/pts
for place in run dev/shm var/log var/cache; do
	[ ! -d /host/$place ] || mount -t tmpfs tmpfs /host/$place
done
ln -s /proc/self/fd /host/dev/fd
ln -s fd/0 /host/dev/stdin
ln -s fd/1 /host/dev/stdout
ln -s fd/2 /host/dev/stderr
mkdir -p /host/run/softhca/bin /host/var/cache/opensm
cp /busybox /job /run /host/run/softhca
exec switch_root /host /run/softhca/busybox sh /run/softhca/run
