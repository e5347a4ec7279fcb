# Read before every command in a guest: the shell's options, and functions for common steps.
set -e -o pipefail
echo $$ > "${0%.sh}.pid"
# A signal is meant for the running program, whose exit status then becomes the job's.
trap : INT TERM

# until_true COMMAND...: repeats a command until it succeeds. The host bounds the wait.
until_true() { until "$@"; do sleep 0.2; done; }

# post NAME [TEXT], await NAME: lets the two guests wait for each other. `await` prints the text.
post() { echo "${2-}" > "/lab/$1.new" && mv "/lab/$1.new" "/lab/$1.posted"; }
await() { until_true test -e "/lab/$1.posted" && cat "/lab/$1.posted"; }

# step_done NAME: ends a step of the lab's Job::each_step.
step_done() { echo "done: $1"; until_true rm /lab/go 2> /dev/null; }

# The PCI addresses of this guest's cards, and of the one behind a root port.
cards() { lspci -D -n -d 15b3: | cut -d ' ' -f 1; }
card_behind() { basename "/sys/bus/pci/devices/$1"/0000:*:00.0; }

# load_mlx4 [OPTION...]: Linux's driver and the user-space interfaces. Options go to mlx4_core.
load_mlx4() {
    modprobe mlx4_core "$@"
    modprobe -a mlx4_ib ib_uverbs ib_umad rdma_ucm
    until_true test -e /sys/class/infiniband/mlx4_0
}
unload_mlx4() { rmmod mlx4_ib mlx4_core; }

# bind_card ADDRESS DRIVER, unbind_card ADDRESS: hands one card to a loaded driver, and takes it back.
bind_card() {
    echo "$2" > "/sys/bus/pci/devices/$1/driver_override"
    test -e "/sys/bus/pci/drivers/$2/$1" || echo "$1" > "/sys/bus/pci/drivers/$2/bind"
}
unbind_card() {
    echo > "/sys/bus/pci/devices/$1/driver_override"
    echo "$1" > "/sys/bus/pci/devices/$1/driver/unbind"
}

# Hands every card to vfio-pci.
bind_vfio() {
    modprobe -a vfio_iommu_type1 vfio-pci
    for card in $(cards); do bind_card "$card" vfio-pci; done
}
unbind_vfio() { for card in $(cards); do unbind_card "$card"; done; }

# start_opensm [OPTION...]: sweeps every second, so that a peer that starts late is found soon.
start_opensm() { opensm --daemon --sweep 1 --timeout 2000 --log_file "/lab/opensm-$guest.log" "$@"; }
stop_opensm() { pkill -x opensm && while pgrep -x -r D,R,S opensm > /dev/null; do sleep 0.2; done; }

# port ATTRIBUTE: a file of mlx4_0's first port, such as `lid`, `state` or `gids/0`.
port() { cat "/sys/class/infiniband/mlx4_0/ports/1/$1"; }

# wait_state STATE [DEVICE [PORT]]: returns once the card shows that state.
wait_state() { until_true grep -q "$1" "/sys/class/infiniband/${2-mlx4_0}/ports/${3-1}/state"; }

# wait_active [DEVICE [PORT]]: also waits for the work queue on which Linux handles the port's events.
# It rereads the port's tables first, so it drops its path to the SA up to a second later, and a
# query at that moment fails with EAGAIN.
wait_active() {
    wait_state ACTIVE "$@"
    while grep -qs '+infiniband$' /proc/[0-9]*/comm; do sleep 0.2; done
}

# link_up INTERFACE ADDRESS/PREFIX: returns once the interface has a carrier.
link_up() {
    until_true test -e "/sys/class/net/$1"
    ip address replace "$2" dev "$1"
    ip link set "$1" up
    until_true grep -q 1 "/sys/class/net/$1/carrier"
}

# ipoib_up ADDRESS/PREFIX. The rings are small because each buffer costs an IOMMU mapping.
ipoib_up() { modprobe ib_ipoib recv_queue_size=64 send_queue_size=64 && link_up ib0 "$1"; }

# Return once a server in this guest listens: on a TCP port, or through rdma_cm.
tcp_listening() { until_true grep -qs ":$(printf %04X "$1") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; }
cm_listening() { until rdma resource show cm_id | grep 'state LISTEN' > /dev/null; do sleep 0.2; done; }
