"""`check_kernels` under its documented name. It uses the layers above this one, so it is imported when it is called."""

import importlib
from typing import Any


def check_kernels(device: Any) -> dict[str, Any]:
    return importlib.import_module("fp8.checks.selfcheck").check_kernels(device)
