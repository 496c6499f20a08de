#!/bin/bash
# sbatch examples/pretrain.slurm, from the root of a checkout on a disk that the nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
# Offload runs the update on each rank's cores, and keeps 18 bytes a parameter in the nodes' memory.
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=04:00:00
# On this signal Lightning saves and requeues, and the next job resumes. Leave time for a step and a save.
# Any later job in this folder resumes too: delete hpc_ckpt_*.ckpt to start afresh.
#SBATCH --signal=SIGUSR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some releases of srun do not inherit --cpus-per-task. Arguments after the script's name go to the program.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python examples/pretrain_gpt.py --nodes "$SLURM_NNODES" --steps 100000 "$@"
