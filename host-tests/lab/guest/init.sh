#!/busybox sh
# The guest's first process. There is no systemd and no udev, so nothing loads unless asked for.
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 -o noatime /dev/vda /root
/busybox mkdir /root/lab
host=trans=virtio,msize=512000
/busybox mount -t 9p -o $host,cache=none share /root/lab
/busybox mount -t 9p -o $host,cache=loose,ro bin /root/usr/local/bin
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root /usr/bin/busybox sh /lab/jobs/agent.sh
