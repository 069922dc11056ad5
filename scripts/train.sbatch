#!/usr/bin/env bash
# sbatch [Slurm's options] scripts/train.sbatch [CONFIG] [key=value ...]     See docs/slurm.md.
#SBATCH --job-name=jaxllm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=jaxllm-%j.log

# Five minutes before the time limit the tasks receive SIGTERM, save a checkpoint and exit with 143.
# `scancel` terminates this script too, so a cancelled job is not requeued.
srun --kill-on-bad-exit=1 jaxllm train "$@"
status=$?
if [[ $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
