"""The rule learner's ranks, times and peak memory. Run nothing else meanwhile.

--graphs is a folder with kinship, umls, family, WN18RR and FB15k-237, as folders or archives.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from commands import measured
from tfrl.files.tables import to_csv
from tfrl.rules.reasoner import Reasoner

_GRAPHS = ("kinship", "umls", "family", "wn18rr")
_PARTS = ("original", "tuned", "questions", "fb15k-237", "hub")
_QUESTIONS = 10_000
_HUB_ENTITIES, _HUB_RELATIONS = 1_000_000, 500


def learn(root: Path, name: str, graph: Path, seeds: int, *flags: str) -> None:
    common = "neural-lp", f"--datadir={graph}", f"--exps_dir={root}", *flags
    runs = [
        measured(*common, f"--exp_name={name}_{n}", f"--seed={33 + n}", may_refuse=True)
        for n in range(seeds)
    ]
    whole = f"{max(r['seconds'] for r in runs):.0f} s and {max(r['gib'] for r in runs):.2f} GiB"
    if "refusal" in runs[0]:
        print(f"{name}: refused after {whole}. {runs[0]['refusal']}", end="", flush=True)
        return
    mean = {key: statistics.mean(run[key] for run in runs) for key in runs[0] if key != "run_dir"}
    each = ", ".join(f"{run['mrr']:.4f}" for run in runs)
    print(
        f"{name}: MRR {mean['mrr']:.3f} ({each}), Hits@1 {mean['hits@1']:.3f}, Hits@10"
        f" {mean['hits@10']:.3f}, optimistic MRR {mean['optimistic_mrr']:.3f}, tied"
        f" {mean['tied_share']:.1%}, unreachable {mean['unreachable_share']:.1%};"
        f" {mean['seconds_per_epoch']:.2f} s per epoch; at most {whole} in all",
        flush=True,
    )


def ask(root: Path, run: Path) -> None:
    """Distinct questions, half for heads and half for tails; ten answers each, with proofs."""
    model, rows = Reasoner.read(run), set()
    for head, relation, tail in model.triples:
        rows.add((model.entities[head], model.relations[relation], "?"))
        rows.add(("?", model.relations[relation], model.entities[tail]))
    chosen = np.random.default_rng(0).permutation(sorted(rows))[:_QUESTIONS].tolist()
    (root / "questions.csv").write_text(to_csv(chosen, ","))
    files = f"--queries={root / 'questions.csv'}", f"--output={root / 'answers.csv'}"
    result = measured("ask", f"--model={run}", *files)
    print(
        f"{result['questions']:,} questions, {result['links']:,} answers:"
        f" {result['seconds']:.1f} s, {result['gib']:.2f} GiB"
    )


def hub_graph(path: Path) -> Path:
    """Every entity has an edge to the hub, and one to a random entity."""
    random, entities = np.random.default_rng(0), np.arange(1, _HUB_ENTITIES)
    tails = np.concatenate([np.zeros_like(entities), random.choice(entities, len(entities))])
    relations = random.integers(_HUB_RELATIONS, size=len(tails))
    np.savetxt(path, np.stack([np.tile(entities, 2), relations, tails], 1), "e%d\tr%d\te%d")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--log_root", type=Path, default=Path("runs/rules"))
    options = parser.parse_args()
    graphs = {path.name.partition(".")[0].lower(): path for path in options.graphs.iterdir()}
    options.log_root.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(dir=options.log_root))  # A finished run would not train again.
    print(f"Runs go to {root}.", flush=True)

    for name in filter(graphs.__contains__, _GRAPHS):
        if "original" in options.parts:
            learn(root, f"{name}_original", graphs[name], options.seeds)
        if "tuned" in options.parts:
            learn(root, f"{name}_tuned", graphs[name], options.seeds, f"--config={name}")
    if "questions" in options.parts and "family" in graphs:
        learn(root, "family", graphs["family"], 1)
        ask(root, root / "family_0")
    if "fb15k-237" in options.parts and "fb15k-237" in graphs:
        learn(root, "fb15k-237", graphs["fb15k-237"], 1, "--max_epoch=1")
    if "hub" in options.parts:
        graph = hub_graph(root / "hub.tsv")
        learn(root, "hub", graph, 1, "--config=original", "--max_epoch=1")
        learn(
            root, "hub_sampled", graph, 1, "--config=original", "--max_epoch=1", "--max_degree=1000"
        )
        learn(root, "hub_auto", graph, 1)


if __name__ == "__main__":
    main()
