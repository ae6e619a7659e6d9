#!/usr/bin/env bash
# A job of one worker for each of Slurm's tasks. Submit it from a folder that all the nodes share:
#
#   sbatch --nodes 4 --ntasks-per-node 8 deploy/slurm.sh python train.py
#
# If a node is lost, the rest go on. If it is the first, which has the daemon, Slurm queues the job
# again, and it goes on from the daemon's last checkpoint.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

folder=$PWD/gradpool-$SLURM_JOB_ID
host=$(hostname)
mkdir -p "$folder"
(
  umask 077
  openssl rand -hex 32 >"$folder/token"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=gradpool \
    -addext "subjectAltName=DNS:$host" -keyout "$folder/tls.key" -out "$folder/tls.crt" 2>/dev/null
)

# Jobs that share a node need ports of their own.
port=$((20000 + SLURM_JOB_ID % 10000))
export GRADPOOL_ADDRESS=$host:$port GRADPOOL_CA_FILE=$folder/tls.crt
export GRADPOOL_TOKEN_FILE=$folder/token WORLD_SIZE=$SLURM_NTASKS
gradpool serve --listen "0.0.0.0:$port" --data-dir "$folder/data" --token-file "$folder/token" \
  --tls-cert "$folder/tls.crt" --tls-key "$folder/tls.key" &
daemon=$!
trap 'kill "$daemon"; wait "$daemon"' EXIT

# shellcheck disable=SC2016  # Each task expands these.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --label \
  bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' worker "$@"
