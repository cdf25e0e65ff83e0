#!/usr/bin/env bash
# Runs a command on simulated GPUs, with the CUDA build of torch and the real Transformer Engine: see docs/simulator.md.
#   scripts/simulate_gpu.sh [--gpu H100|B200|A100] [--gpus N] [--no-values] COMMAND...
#     --gpu        the kind of GPU (H100)
#     --gpus       how many the host has (1)
#     --no-values  leaves the results uncomputed, so that a model of any size can step
# The command finds `python`, `torchrun` and `megatron-fp8` on its PATH. The first call installs and builds those,
# which needs a package index, 7 GB of disk and some minutes.
#   SIMULATOR_VENV  where to install (.venv-simulator)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

gpu=H100 gpus=1 has_values=true
while [[ ${1:-} == -* ]]; do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    --gpu | --gpus)
        (($# > 1)) || fail "$1 needs a value."
        printf -v "${1#--}" %s "$2"
        shift
        ;;
    --no-values) has_values=false ;;
    -h | --help) exec sed -n '2,/^set /s/^# \?//p' "${BASH_SOURCE[0]}" ;;
    --) shift && break ;;
    *) fail "there is no option $1. The options are --gpu, --gpus and --no-values, and come before the command." ;;
    esac
    shift
done
[[ ${gpu^^} =~ ^(H100|B200|A100)$ ]] || fail "--gpu is '$gpu', but it must be H100, B200 or A100."
[[ $gpus =~ ^[1-9][0-9]?$ ]] || fail "--gpus is '$gpus', but it must be a whole number from 1 to 99."
(($#)) || fail "there is no command to run. Try: $0 --gpus 2 bash scripts/gpu_check.sh"

venv=$(realpath --canonicalize-missing "${SIMULATOR_VENV:-$root/.venv-simulator}")
build=$root/build/simulator
bash "$root/tests/simulator/setup.sh" "$venv" "$build"

export SIMULATED_GPU=${gpu^^} SIMULATED_GPU_COUNT=$gpus SIMULATED_GPU_BUILD=$build
export FP8_KERNELS_LIBRARY=$build/libfp8_kernels.so
export PATH=$venv/bin:$root/tests/simulator/bin:$PATH PYTHON=$venv/bin/python
export PYTHONPATH=$root:$root/tests/simulator${PYTHONPATH:+:$PYTHONPATH}
if $has_values; then
    unset SIMULATED_GPU_NO_VALUES
    # Nothing could compute the values of Inductor's kernels, and Transformer Engine's need not be compiled.
    export TORCHDYNAMO_DISABLE=1 NVTE_DISABLE_NVRTC=1
else
    export SIMULATED_GPU_NO_VALUES=1
    export DOCTOR=${DOCTOR:-0} # the scripts' check of the links would compare values that nothing has computed
    note "values are off, so losses and saved weights mean nothing."
fi

# Where Transformer Engine and Triton look for NVIDIA's libraries and headers.
nvidia=$(echo "$venv"/lib/python3*/site-packages/nvidia)
export LD_LIBRARY_PATH=$nvidia/cudnn/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export CUDNN_HOME=$build NVRTC_HOME=$nvidia/cu13 CURAND_HOME=$nvidia/cu13
export NVTE_CUDA_INCLUDE_DIR=$nvidia/cu13/include TRITON_LIBCUDA_PATH=$build
exec "$@"
