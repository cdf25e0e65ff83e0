#!/usr/bin/env bash
# Runs a cross-section of the tests at both ends of the supported versions, on CPU builds of torch.
#   scripts/test_versions.sh [oldest|newest] [PYTEST ARGUMENT...]     both ends if neither is named
# Arguments for pytest replace the cross-section. It needs micromamba, mamba or conda, and keeps its environments
# in VERSIONS_DIR (build/versions).
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

# name: Python, torch, megatron-core
declare -A versions=([oldest]="3.10 2.6 0.16.1" [newest]="3.12 2.13 0.21.0")

layouts=tests/trainer/engine/test_layouts.py
tests=(
    tests/fp8/{optim/test_adamw,optim/test_muon,test_habits,test_linear}.py
    tests/fp8/kernels/test_{adamw,cpu_products,dispatch,fused,gemm,guess,layer_kernels,messages,mxfp8}.py
    tests/fp8/mcore/test_{cpu_ranks,graphs,parts,proofs}.py
    tests/trainer/interface/test_objectives.py
    tests/trainer/{state/test_overlap,arguments/test_settings}.py
    tests/trainer/{state,checkpoint}/test_muon.py
    tests/trainer/tuning
    tests/trainer/plan/test_dry_run.py
    tests/fp8/mcore/test_{attention_kernels,packed_attention}.py
    tests/trainer/engine/test_long_context.py::test_fp32_gradients_are_one_ranks
    tests/trainer/engine/test_{experts,sharding}.py
    tests/trainer/data/test_{chat_rule,chats,history}.py
    tests/trainer/training/test_cpu_start.py
    tests/trainer/checkpoint/test_families.py
    tests/fp8/test_grouped_gemm.py
    tests/fp8/comm/test_collectives.py
    "$layouts::test_fp32_is_the_same_under_every_layout[tp2-pp2-gpt]"
    "$layouts::test_fp32_is_the_same_under_every_layout[pp2-interleaved-gpt]"
    "$layouts::test_fp32_is_the_same_under_every_layout[pp2-interleaved-bert]"
    "$layouts::test_fp32_is_the_same_under_every_layout[tp2-sp-bert]"
    "$layouts::test_twenty_steps_match_stock_megatron_cores_model_ddp_and_optimizer"
    "$layouts::test_bert_in_fp8_stays_within_one_percent[tp2-pp2-O3]"
    "$layouts::test_every_fp8_gradient_points_where_fp32s_does[tp2-sp-blockwise]"
    "$layouts::test_mxfp8_gradients_at_tp2_are_17_db_from_fp32s"
    "$layouts::test_recomputation_and_evaluation_change_no_bit[delayed]"
    "tests/trainer/state/test_state.py::test_overlap_changes_no_bit[blockwise]"
    tests/trainer/checkpoint/test_resume.py::test_twenty_steps_equal_ten_and_ten_in_one_folder_and_one_metrics_file
    tests/trainer/checkpoint/test_stock.py::test_we_read_stock_megatrons_without_args
    tests/trainer/data/test_datasets.py::test_first_epoch_is_megatron_cores
    tests/trainer/data/test_datasets.py::test_documented_bert_preprocessing_gives_batches
    tests/trainer/engine/test_te_settings.py
    tests/trainer/doctor/test_doctor.py::test_under_torchrun
)

make_environment() {
    local prefix=$1 python=$2 torch=$3 core=$4 conda
    if [[ ! -x $prefix/bin/python ]]; then
        conda=$(command -v micromamba mamba conda | head -n 1) || true
        [[ -n $conda ]] || fail "the environments are made with micromamba, mamba or conda, and none is on PATH."
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            "python=$python" "pytorch-cpu=$torch" pip
    fi
    "$prefix/bin/python" -m pip install --quiet --config-settings cmake.define.FP8_CUDA=OFF --editable ".[cpu,parquet,plots]" \
        "torch==$torch.*" "megatron-core==$core" hypothesis ml_dtypes pytest pytest-timeout \
        "emerging-optimizers; python_version >= '3.12'"
}

names=(oldest newest)
if [[ ${1:-} =~ ^(oldest|newest)$ ]]; then
    names=("$1")
    shift
fi
(($# == 0)) || tests=("$@")

failed=()
for name in "${names[@]}"; do
    read -r python torch core <<<"${versions[$name]}"
    prefix=${VERSIONS_DIR:-$root/build/versions}/$name
    echo "== $name: Python $python, torch $torch, megatron-core $core"
    make_environment "$prefix" "$python" "$torch" "$core"
    # torch 2.6 reads CONDA_PREFIX when it compiles.
    CONDA_PREFIX=$prefix "$prefix/bin/python" -m pytest -q "${tests[@]}" || failed+=("$name")
done
((${#failed[@]} == 0)) || fail "tests failed with the ${failed[*]} versions; see above."
