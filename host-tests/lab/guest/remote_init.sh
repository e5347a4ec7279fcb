#!/busybox sh
# The initramfs of the remote disk: takes the card with Linux's driver, and mounts the root over
# NVMe/RDMA. The kernel's command line gives `address`, `target` and `nqn`.
set -e
for folder in dev proc sys root; do /busybox mkdir -p /$folder; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
for module in /modules/*; do /busybox insmod "$module"; done

until /busybox test -e /sys/class/net/ib0 -o -e /sys/class/net/eth0; do /busybox sleep 1; done
interface=$(/busybox ls /sys/class/net | /busybox grep -v '^lo$')
/busybox ip address add "$address" dev "$interface"
/busybox ip link set "$interface" up
until /busybox ping -q -c 1 -W 2 "$target" > /dev/null; do /busybox sleep 1; done

echo "transport=rdma,traddr=$target,trsvcid=4420,nqn=$nqn,queue_size=32,keep_alive_tmo=120" > /dev/nvme-fabrics
until /busybox test -e /dev/nvme0n1p2; do /busybox sleep 1; done
/busybox mount -t ext4 /dev/nvme0n1p2 /root
for folder in dev proc sys; do /busybox mount --move /$folder /root/$folder; done
exec /busybox switch_root /root /sbin/init
