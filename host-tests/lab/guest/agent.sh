# Runs each job that the host names on the second serial port. A job is /lab/jobs/NAME.sh; its
# output, process group and exit status appear beside it.
set -e
mkdir -p /dev/shm /dev/pts
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devpts pts /dev/pts
for folder in /dev/shm /run /tmp; do mount -t tmpfs tmp $folder; done
ln -s /proc/self/fd /dev/fd
hostname "$guest"
ip link set lo up
echo "127.0.0.1 localhost $guest" > /etc/hosts
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
cd /lab

exec 3< /dev/ttyS1
stty -echo <&3
dmesg -n 8
echo "<6>lab: ready" > /dev/kmsg
while read -r job <&3; do
    (
        status=0
        # A shell's background jobs ignore Ctrl-C, and C programs hold back output to a file.
        setsid /usr/bin/env --default-signal /usr/bin/stdbuf -oL /bin/sh "jobs/$job.sh" \
            > "jobs/$job.log" 2>&1 3<&- || status=$?
        echo $status > "jobs/$job.status"
    ) &
done
