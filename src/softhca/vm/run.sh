# Brings up the interfaces, runs the job, and reports its exit status.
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

start_infiniband() {
	ip address add "$addresses" dev ib0
	ip link set ib0 up
	[ -z "$is_managed" ] || await 1 /sys/class/net/ib0/carrier "ib0 did not come up"
}

start_roce() {
	# All interfaces are in one network, so each must answer ARP only for its own address.
	echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
	rail=0
	for address in $addresses; do
		ip link set eth$rail name roce$rail
		ip address add "$address" dev roce$rail
		ip link set roce$rail up
		env PATH="$search_path" rdma link add rxe$rail type rxe netdev roce$rail
		rail=$((rail + 1))
	done
}

# Prints the error with which Linux would refuse to run the program, if it would.
exec_error() {
	case $program in
	*/*) set -- "$program" ;;
	*) set -f && IFS=: && set -- && for place in $search_path; do set -- "$@" "${place:-.}/$program"; done ;;
	esac
	error=ENOENT
	for file; do
		if [ -n "$program" ] && [ -f "$file" ] && [ -x "$file" ]; then
			interpreter=$(head -c 256 "$file" | sed -n '1s/^#![ \t]*\([^ \t]*\).*/\1/p')
			[ -z "$interpreter" ] || [ -e "$interpreter" ] || echo ENOENT
			return
		fi
		[ -z "$program" ] || [ ! -e "$file" ] || error=EACCES
	done
	echo $error
}

finish() {
	echo "$1" >"$(port status)"
	poweroff -f
}

cd "$folder"
error=$(exec_error)
[ -z "$error" ] || finish "$error"

hostname "$node"
ip link set lo up
if [ -n "$is_roce" ]; then start_roce; else start_infiniband; fi

ulimit -l unlimited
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
finish $status
