"""Networks and operations beside the faster of eager PyTorch and torch.compile, as Markdown tables.

python benchmarks/suite/run.py [PART ...] [NETWORK ...]

The parts are networks, others, operations, sweep, backend, zoo, wide, attention and generation.

Each network and each share of the operations is a process. They compile side by side from empty caches, and then have
the GPU in turn. COMPILE=0 leaves out torch.compile, which takes most of the time. It needs PyTorch and timm.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SETS = {
    "networks": """mobilenetv3_large_100 efficientnet_b0 convnext_tiny vit_base_patch16_224 densenet121 regnety_032
        mixer_b16_224 unet llama +resnet50 +vit_small_patch16_224 +unet""",
    "others": """swin_tiny_patch4_window7_224 inception_v3 resnext50_32x4d vgg16 poolformer_s12 ghostnet_100
        resmlp_12_224 translator +mobilenetv2_100 +convnext_atto +llama""",
}
WIDE = "+bert +gpt2 +llama +vit llama padded-llama vit whisper"
SHARES = {"operations": 2, "sweep": 3, "attention": 5, "zoo": 10}
PEERS = {"backend": ["`fuse`"], "attention": ["cudnn-frontend", "`flex_attention`"]}
CACHES = ("CUDNN_CY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
LONGEST_WAIT = 200  # seconds, for the slowest process to have compiled
Row = dict[str, Any]


def commands(part: str) -> list[list[str]]:
    if part in SHARES:
        return [[f"{part}.py", str(share), str(SHARES[part])] for share in range(SHARES[part])]
    if part == "backend":
        return [["backend.py", name] for name in SETS["networks"].split()]
    if part == "wide":
        return [["wide.py", name] for name in WIDE.split()]
    if part == "generation":
        return [["growing.py"], *(["generation.py", name] for name in ("decode-1", "decode-32", "prefill"))]
    return [["network.py", name] for name in SETS.get(part, part).split()]


def measure(parts: Sequence[str]) -> dict[str, list[Row]]:
    jobs = [(part, command) for part in parts for command in commands(part)]
    rows: dict[str, list[Row]] = {part: [] for part in parts}
    with tempfile.TemporaryDirectory() as folder:
        common = {"MEET": folder, "GUESTS": str(len(jobs)), "DEADLINE": str(time.time() + LONGEST_WAIT)}
        common |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
        running = []
        for number, (_, command) in enumerate(jobs):
            environment = os.environ | common | {name: f"{folder}/{name}-{number}" for name in CACHES}
            with open(f"{folder}/{number}.json", "w") as output:
                running.append(
                    subprocess.Popen([sys.executable, "-B", *command], cwd=HERE, env=environment, stdout=output)
                )
        for number, ((part, command), process) in enumerate(zip(jobs, running, strict=True)):
            failures = (
                [{"case": " ".join(command), "failed": f"exit status {process.returncode}"}] if process.wait() else []
            )
            rows[part] += [*map(json.loads, Path(folder, f"{number}.json").read_text().splitlines()), *failures]
    return rows


def ratio(row: Row) -> float:
    return float(row["times"][0] / min(filter(None, row["times"][1:]), default=math.nan))


def table(rows: Sequence[Row], peers: Sequence[str]) -> str:
    """Times are µs. The error is the distance from float32 for a network, and from PyTorch for an operation."""
    timed = sorted((row for row in rows if "failed" not in row), key=ratio)
    titles = ["Work", "Ours", *peers, "Ratio", "Error", "Ready (s)", "Peak (MiB)"]
    lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for row in timed:
        times = [*(f"{x:.{0 if x >= 100 else 1}f}" if x else "" for x in row["times"]), ""][: 1 + len(peers)]
        ready = row.get("ready", [])[::2]
        others = (" / ".join(map(str, figures)) for figures in (row["errors"], ready, row.get("memory", [])))
        lines.append("| " + " | ".join([row["case"], *times, f"{ratio(row):.2f}", *others]) + " |")
    if timed:
        lines.append(
            f"\nGeometric mean {statistics.geometric_mean(map(ratio, timed)):.2f}; worst {ratio(timed[-1]):.2f}."
        )
    if shares := [row["ready"][0] / row["ready"][2] for row in timed if row.get("ready", [])[2:]]:
        lines.append(
            f"Time to the first result, as a share of torch.compile's: {statistics.geometric_mean(shares):.3f}."
        )
    return "\n".join([*lines, *(f"{row['case']} failed: {row['failed']}" for row in rows if "failed" in row)])


if __name__ == "__main__":
    for title, found in measure(sys.argv[1:] or ["networks", "operations"]).items():
        print(f"## {title}\n\n{table(found, PEERS.get(title, ['Eager', '`torch.compile`']))}\n")
