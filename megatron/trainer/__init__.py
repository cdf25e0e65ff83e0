"""The trainer and the `megatron-fp8` command. Importing this package does not import torch."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Programs import these modules by the names that they have in release 0.1.
_MOVED = {
    **{name: f"support.{name}" for name in ("errors", "units", "notices", "quiet", "imports")},
    **{name: f"cluster.{name}" for name in ("ranks", "watchdog", "activity")},
    **{name: f"engine.{name}" for name in ("models", "losses", "memory")},
    **{f"checkpoint.{name}": f"storage.{name}" for name in ("files", "folder", "manifest", "schema")},
    "config.run": "arguments.parsing",
    "loop": "training.loop",
    "metrics": "report.metrics",
    "progress": "config.progress",
    "stopping": "cluster.signals",
}


class _MovedModules:
    def find_spec(self: Any, name: str, *unused: Any) -> ModuleSpec | None:
        is_moved = name.startswith(f"{__name__}.") and name.removeprefix(f"{__name__}.") in _MOVED
        return ModuleSpec(name, self) if is_moved else None

    def create_module(self, spec: ModuleSpec) -> None:
        """The default one, which `exec_module` replaces."""

    def exec_module(self, old: ModuleType) -> None:
        new = _MOVED[old.__name__.removeprefix(f"{__name__}.")]
        sys.modules[old.__name__] = importlib.import_module(f"{__name__}.{new}")


sys.meta_path.append(_MovedModules())
