#!/bin/sh
# Two hosts, 10.0.0.1 and 10.0.0.2, made of namespaces that end with the command and reach no other network.
#   unshare --map-root-user --net --mount hosts.sh COMMAND...   runs COMMAND on a third host, 10.0.0.254
#   hosts.sh ADDRESS COMMAND...                                 stands in for rsh there
# Each host has its own network stack, name and shared memory, and sees ../disk-ADDRESS as the working folder.
set -eu
case $1 in
10.0.0.[12])
    host=$1
    shift
    exec ip netns exec "$host" unshare --uts --ipc sh -ec "
        hostname $host
        mount -t tmpfs none /dev/shm
        mount --bind '../disk-$host' \"\$PWD\"
        cd \"\$PWD\"
        exec $*"
    ;;
esac
mount -t tmpfs none /run
ip link set lo up
ip link add eth0 up type bridge
ip address add 10.0.0.254/24 dev eth0
for number in 1 2; do
    host=10.0.0.$number
    mkdir -p "../disk-$host"
    ip netns add "$host"
    ip link add "port$number" up master eth0 type veth peer name eth0 netns "$host"
    ip -n "$host" address add "$host/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
done
exec "$@"
