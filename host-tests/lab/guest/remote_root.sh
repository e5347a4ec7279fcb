#!/busybox sh
# The first process on the remote root. It leaves a file for the lab to find in the target's image.
set -e
transport=$(/busybox cat /sys/class/nvme/nvme0/transport)
driver=$(/busybox readlink /sys/class/infiniband/mlx4_0/device/driver)
device=$(/busybox awk '$2 == "/" { print $1 }' /proc/mounts)
echo "the root is $device over $transport through ${driver##*/}" > /booted
/busybox mount -o remount,ro /
/busybox cat /booted
exec /busybox sleep 1d
