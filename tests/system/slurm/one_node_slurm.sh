#!/bin/sh
# Runs a script on a real one-node Slurm. Start it in network, host name and process namespaces
# of its own, so that the daemons reach nothing and end with it.
set -eu
folder=$TEST_FOLDER/slurm
mkdir -m 700 "$folder" "$folder/state" "$folder/spool"
ip link set lo up
ip address add 127.0.1.5/8 dev lo
hostname localhost
# MPICH names its shared memory after the job, and a killed job 1 would spoil the next test's.
mount -t tmpfs none /dev/shm

head -c 128 /dev/urandom >"$folder/key"
chmod 400 "$folder/key"
munged -F -f --socket "$folder/munge" --key-file "$folder/key" --pid-file "$folder/munge.pid" \
    --seed-file "$folder/seed" --log-file "$folder/munge.log" >"$folder/munge.out" 2>&1 &

export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$folder/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=pmi2
KillWait=5
SlurmdParameters=config_overrides
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 State=UNKNOWN
PartitionName=test Nodes=ALL Default=YES State=UP
END
until [ -S "$folder/munge" ]; do sleep 0.1; done
slurmctld -D -c >"$folder/slurmctld.out" 2>&1 &
slurmd -D -N localhost >"$folder/slurmd.out" 2>&1 &
until [ "$(sinfo -h -o %T 2>/dev/null)" = idle ]; do sleep 0.2; done

sh -e "$1"
