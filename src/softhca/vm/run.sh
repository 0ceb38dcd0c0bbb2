# Loads the drivers, waits for the port, runs the job, and reports its exit status.
set -e
cd /run/softhca
./busybox --install -s bin
export PATH=/run/softhca/bin
. ./job

port() {
	name=$(grep -lx "$1" /sys/class/virtio-ports/*/name)
	echo "/dev/$(basename "${name%/name}")"
}

await() {
	for _ in $(seq 1500); do
		! grep -qs "$1" $2 || return 0
		usleep 20000
	done
	echo "softhca: $node: $3 within 30 s" >&4
}

# A port opens only once, so programs get pipes, which /dev/stdout can open again.
await status "/sys/class/virtio-ports/*/name" "no channel to the host appeared" 4>&2
mkfifo stdin stdout stderr
cat "$(port stdin)" >stdin &
cat stdout >"$(port stdout)" &
output=$!
cat stderr >"$(port stderr)" &
errors=$!
exec 3>stdout 4>stderr 5<stdin

hostname "$node"
ip link set lo up
modprobe -a ib_mthca ib_uverbs ib_umad rdma_ucm ib_ipoib
for device in /sys/class/infiniband/*; do
	printf %s "$node ${device##*/}" >"$device/node_desc"
done
ip address add "$address" dev ib0
ip link set ib0 up
[ -z "$is_managed" ] || await 1 /sys/class/net/ib0/carrier "ib0 did not come up"

ulimit -l unlimited
cd "$folder"
set +e
if [ -n "$terminal" ]; then
	stty -F /dev/hvc0 $terminal
	setsid -c env -i "$@" <>/dev/hvc0 >&0 2>&0 3>&- 4>&- 5<&-
else
	setsid env -i "$@" <&5 >&3 2>&4 3>&- 4>&- 5<&-
fi 2>/dev/null
status=$?
exec 3>&- 4>&-
# What the job left running would keep the pipes open.
kill -KILL $(ls /proc | grep -x '[0-9]*' | grep -vx -e $output -e $errors) 2>/dev/null
wait $output $errors
sync
echo $status >"$(port status)"
poweroff -f
