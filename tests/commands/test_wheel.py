import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import Outcome

ROOT = Path(__file__).parents[2]


def test_every_source_file_is_packaged():
    """An editable install finds a file that `package-data` lacks, but a wheel omits it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", *listed["package-data"]["*"]]
    for folder in listed["package-dir"].values():
        for path in (ROOT / folder).rglob("[!.]*"):
            if path.is_file() and path.suffix != ".pyc":
                assert any(map(path.match, patterns)), path


@pytest.mark.long
def test_a_wheel_installed_elsewhere_runs_the_quick_start_and_beats_lead(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"),
    )
    pip = [tmp_path / "venv" / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    shutil.rmtree(source)
    subprocess.run([*pip, "install", *tmp_path.glob("*.whl")], check=True)
    command = [tmp_path / "venv" / "bin" / "tfrl", "quickstart", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    result = Outcome(done.returncode, done.stdout, done.stderr).json
    assert result["actor_critic"]["rougeL"] >= result["lead"]["rougeL"] + 3
