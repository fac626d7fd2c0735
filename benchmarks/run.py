"""cudnn-cy beside C, PyTorch and nvidia-cudnn-frontend, as a Markdown table and a chart.

python benchmarks/run.py [PART ...] [--chart FILE]

It needs a GPU, a C compiler, PyTorch, torchvision and CuPy. The frontend's rows appear if it is installed.
"""

import argparse
import html
import importlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import harness
from comparison import Row

PARTS = {"host": "host_time.rows", "cache": "second_process.rows", "sizes": "new_sizes.rows"}
PARTS |= {
    name: f"gpu_time.{name}" for name in ("convolution", "pointwise", "norms", "attention", "products", "algorithms")
}
PARTS |= {"inference": "networks.inference"}
HEADER = "| Work | Ours | Peer | Its | Ratio |\n|---|---|---|---|---|"


def chart(rows: Sequence[Row]) -> str:
    """A bar for each row beside another library: our time as a share of the peer's."""
    rows = [row for row in rows if row.peer in ("C", "PyTorch", "cudnn-frontend", "`torch.compile`")]
    left, unit, pitch, most = 440, 240, 22, 1.5
    height = pitch * len(rows) + 34
    shapes = [f'<text x="{left + unit}" y="14" text-anchor="middle">the peer\'s time</text>']
    for index, row in enumerate(rows):
        top = 24 + pitch * index
        label, colour = f"{row.work} / {row.peer}".replace("`", ""), "#2a7ab0" if row.ratio <= 1 else "#c8602c"
        shapes.append(f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{html.escape(label)}</text>')
        shapes.append(
            f'<rect x="{left}" y="{top}" width="{unit * min(row.ratio, most):.0f}" height="16" fill="{colour}"/>'
        )
        shapes.append(f'<text x="{left + unit * most + 8:.0f}" y="{top + 13}">{row.ratio:.2f}</text>')
    shapes.append(f'<path d="M{left + unit} 18V{height - 6}" stroke="#888" stroke-dasharray="3"/>')
    frame = f'width="{left + unit * most + 50:.0f}" height="{height}" font-family="sans-serif" font-size="12"'
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description="cudnn-cy beside its peers, in one run.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write a chart as SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    rows = []
    with tempfile.TemporaryDirectory() as folder:  # every cache starts cold, and the user's own are left alone
        for variable in ("CUDNN_CY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = os.path.join(folder, variable)
        print(harness.machine(), "", HEADER, sep="\n")
        for part in arguments.parts or PARTS:
            module, function = PARTS[part].split(".")
            for row in getattr(importlib.import_module(module), function)():
                ours, theirs = (f"{value:.{3 if value < 1000 else 4}g} {row.unit}" for value in (row.ours, row.theirs))
                print(f"| {row.work} | {ours} | {row.peer} | {theirs} | {row.ratio:.2f} |", flush=True)
                rows.append(row)
    if arguments.chart:
        arguments.chart.write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
