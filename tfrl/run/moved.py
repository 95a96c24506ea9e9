"""A run stores its data's absolute path, which goes stale when the project's folder is moved."""

import glob
from pathlib import Path

from tfrl.errors import InputError


def namesakes(stored: str, output: Path) -> list[Path]:
    """Return those of `output` and the two folders above it that are named like a run's data.

    A stored glob is compared from its last plain name on, as in `data/*.csv`.
    """
    parts = Path(stored).parts
    plain = [n for n, part in enumerate(parts) if glob.escape(part) == part]
    pattern = "/".join(parts[max([*plain, 1]) :])
    places = [output.resolve(), *output.resolve().parents[:2]]
    return [path for path in places if pattern and (path.name == parts[-1] or path.match(pattern))]


def may_be_moved_data(output: Path, stored: str) -> InputError:
    """Return the error for an existing output that may be a run's data in a new place."""
    return InputError(
        f"--output={output} may hold the run's data, which was at {stored}. Writing there would"
        " destroy it. Change --output, or delete that file first if you do not need it."
    )
