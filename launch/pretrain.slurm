#!/usr/bin/env bash
# Pretrains under Slurm, and requeues itself at the time limit and after a failure.
# From the repository's root:
#
#     sbatch --nodes 4 --time 24:00:00 launch/pretrain.slurm --save runs/big --save-interval 500 ...
#
#SBATCH --job-name=megatrain
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for an iteration and a save.
#SBATCH --signal=B:USR1@300
set -u

most_failures=${MEGATRAIN_MOST_FAILURES:-3}
failures=".megatrain-failures-$SLURM_JOB_ID" # a line for each since the last clean stop
# A rank that fails leaves its exit code here, since srun reports the signal with which it killed the others.
export MEGATRAIN_EXIT_FILE="$PWD/.megatrain-exit-$SLURM_JOB_ID"
: >"$MEGATRAIN_EXIT_FILE"
trap 'rm -f "$MEGATRAIN_EXIT_FILE"' EXIT
# From then on the job has waited in the queue, which counts against its goodput.
MEGATRAIN_QUEUED_AT=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %V 2>/dev/null)
export MEGATRAIN_QUEUED_AT
cores=${SLURM_CPUS_PER_TASK:-1} # not every version of srun takes it over from sbatch
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cores}

srun --kill-on-bad-exit=1 --cpus-per-task="$cores" python launch/pretrain.py "$@" &
step=$!
warned=false
trap 'warned=true; kill -USR1 "$step"' USR1 # srun passes it on to every rank
# Cancelled or preempted: Slurm tells the ranks itself, and requeues a preempted job. Stay until they have saved.
trap 'wait "$step"; exit 143' TERM

wait "$step"
status=$?
if $warned; then # the signal cut the first wait short
    wait "$step"
    status=$?
fi
if ((status != 0)) && read -r first <"$MEGATRAIN_EXIT_FILE"; then
    status=$first
fi

if ((status != 0 && status != 2)); then # 2 is bad input, which no restart cures
    echo "$status" >>"$failures"
    if (($(wc -l <"$failures") < most_failures)); then
        scontrol requeue "$SLURM_JOB_ID"
        exit "$status"
    fi
fi
rm -f "$failures"
if ((status == 0)) && $warned; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
