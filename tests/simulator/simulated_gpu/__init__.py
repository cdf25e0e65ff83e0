"""The Python half of the simulated GPU. The environment of scripts/simulate_gpu.sh imports `startup` first."""
