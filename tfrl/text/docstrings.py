"""The quick start's corpus: the docstrings of the standard library and of tfrl's dependencies."""

import ast
import concurrent.futures
import gc
import importlib.metadata
import multiprocessing
import os
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from tfrl.training.processes import core_count

_SUMMARY_WORDS = range(3, 17)
_MIN_BODY_WORDS = 8
_MAX_BODY_WORDS = 120
_MAX_WORKERS = 8
_SKIPPED_FOLDERS = frozenset(("site-packages", "dist-packages", "test", "tests", "idle_test"))
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


def docstring_pairs() -> list[dict[str, str]]:
    """Returns the default corpus, as rows of `id`, `article`, `abstract` and `file`.

    An article is a definition's name and the body of its docstring, and the summary is the
    docstring's first line. No two rows share either text. The files of the standard library and of
    tfrl's dependencies are parsed, never imported.
    """
    files = dict(sorted([*_standard_library(), *_dependencies()]))
    workers = min(_MAX_WORKERS, core_count())
    context = multiprocessing.get_context("spawn")
    # Syntax trees have no cycles, and looking for them would take a third of the time.
    with concurrent.futures.ProcessPoolExecutor(workers, context, gc.disable) as pool:
        found = list(pool.map(pairs_of_file, files.values(), chunksize=50))
    rows = []
    seen: set[str] = set()
    for file, pairs in zip(files, found, strict=True):
        for name, article, abstract in pairs:
            keys = {article.lower(), abstract.lower()}
            if seen.isdisjoint(keys):
                seen |= keys
                row_id = f"{file}:{name}"
                rows.append({"id": row_id, "article": article, "abstract": abstract, "file": file})
    return rows


def pairs_of_file(path: Path) -> list[tuple[str, str, str]]:
    """Returns (name, article, summary) for each docstring with a one-line summary and a body."""
    try:
        source = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body if b'"""' in source else []
    except (OSError, SyntaxError, ValueError):
        return []
    pairs = []
    for definition in _definitions(statements):
        summary, _, rest = (ast.get_docstring(definition) or "").partition("\n\n")
        body = rest.split()[:_MAX_BODY_WORDS]
        fits = "\n" not in summary and len(summary.split()) in _SUMMARY_WORDS
        if fits and len(body) >= _MIN_BODY_WORDS:
            name = " ".join(_NAME_PART.findall(definition.name)).lower()
            pair = (definition.name, f"{name}: {' '.join(body)}", summary.strip())
            if all(text.isprintable() for text in pair):
                pairs.append(pair)
    return pairs


def _definitions(statements: list[ast.stmt]) -> Iterator[_Definition]:
    """Yields functions, classes and methods, but nothing that is defined inside a function."""
    for statement in statements:
        if isinstance(statement, _Definition):
            yield statement
        if isinstance(statement, ast.ClassDef):
            yield from _definitions(statement.body)


def _standard_library() -> Iterator[tuple[str, Path]]:
    """Yields the relative name and the path of each file of the standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS]
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            yield str(path.relative_to(root)), path


def _dependencies() -> Iterator[tuple[str, Path]]:
    """Yields the name and path of each file that tfrl requires, directly or not, without extras."""
    pending, seen = ["tfrl"], set()
    while pending:
        try:
            distribution = importlib.metadata.distribution(pending.pop())
        except importlib.metadata.PackageNotFoundError:  # Required on another platform only.
            continue
        if distribution.name in seen:
            continue
        seen.add(distribution.name)
        required = (r for r in distribution.requires or [] if not re.search(r"\bextra\b", r))
        pending += [re.split(r"[^\w.-]", requirement)[0] for requirement in required]
        if distribution.name != "tfrl":
            for file in distribution.files or []:
                if file.suffix == ".py" and _SKIPPED_FOLDERS.isdisjoint(file.parts):
                    yield str(file), Path(file.locate())
