"""Runs commands as a user types them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def shell(command, folder, timeout=500, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    defaults = {"PATH": path, "PYTHON": sys.executable, "RUN_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    environment = {**os.environ, **defaults, "GLOO_SOCKET_IFNAME": "lo", **variables}
    words = ["bash", "-ec", command.replace("scripts/", f"{ROOT}/scripts/")]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)


def commands_in(page):
    return re.findall(r"```bash\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def column(metrics, field="lm_loss"):
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    return [row[field] for row in rows if field in row]


def write_corpus(path):
    """Real English that every Python has, as JSON Lines or as plain text."""
    from pydoc_data.topics import topics

    lines = [json.dumps({"text": " ".join(text.split())}) for text in topics.values()]
    path.write_text("\n".join(lines if path.suffix == ".jsonl" else topics.values()) + "\n")
    return path
