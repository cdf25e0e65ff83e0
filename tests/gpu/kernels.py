"""Compares a device's native kernels and GEMMs with their references."""

import json
import sys

from fp8.kernels.selfcheck import check_kernels

if __name__ == "__main__":
    report = check_kernels(sys.argv[1])
    for name, check in report["checks"].items():
        print(name, json.dumps(check))
    print(report["kernels"])
    sys.exit(not (report["ok"] and report["kernels"].startswith("native")))
