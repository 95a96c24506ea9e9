"""Compares `tfrl rouge` with Perl ROUGE-1.5.5, on the outputs that See et al. (2017) released.

--outputs is JSON Lines with `reference` and `pointer-gen-cov`. --per_example has `decoded`,
`reference` and Perl's scores as perl.{nostem,porter}.{rouge1,rouge2,rougeL}.f. Texts have a
sentence per line.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tfrl.files.tables import read_json_lines, to_json_lines
from tfrl.files.writing import write_text
from tfrl.text.config import RougeConfig
from tfrl.text.metrics import METRICS, Rouge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", required=True, type=Path)
    parser.add_argument("--per_example", required=True, type=Path)
    options = parser.parse_args()

    rows = read_json_lines(options.outputs)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tfrl", "rouge"]
        for flag, field in (("decoded", "pointer-gen-cov"), ("reference", "reference")):
            path = Path(folder, f"{field}.jsonl")
            write_text(path, to_json_lines({"text": row[field]} for row in rows))
            command.append(f"--{flag}={path}")
        subprocess.run(command, check=True)

    rows = read_json_lines(options.per_example)
    for setting in ("nostem", "porter"):
        rouge = Rouge([[row["reference"]] for row in rows], RougeConfig(stem=setting == "porter"))
        ours = rouge.score([row["decoded"] for row in rows]).values[..., -1]
        perl = [[row["perl"][setting][metric]["f"] for metric in METRICS] for row in rows]
        agreeing = " / ".join(map(str, (np.abs(ours - perl) < 1e-4).sum(0)))
        print(f"{setting}: F1 within 1e-4 of Perl's on {agreeing} of {len(rows)} rows; {rouge}")


if __name__ == "__main__":
    main()
