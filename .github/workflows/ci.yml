name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container: nvidia/cuda:12.6.3-devel-ubuntu24.04 # for nvcc; no check needs a GPU
    steps:
      - run: apt-get update && apt-get install --yes git cmake g++ python3-venv python3-dev iproute2
      - uses: actions/checkout@v4
      - run: bash .ci/run
