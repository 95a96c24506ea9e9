import json
import math
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.applications.tiny import FLAGS
from tfrl.applications.evolution import regression
from tfrl.applications.evolution.benchmark import (
    Evaluation,
    EvolutionTask,
    TaskSpec,
    evaluate,
    load_task,
    read_benchmark,
)
from tfrl.applications.evolution.config import EvolutionConfig, SearchConfig
from tfrl.applications.evolution.programs import ChromosomeLayout, Program
from tfrl.applications.evolution.train import MFEA, RUN_KIND, Population, RandomSearch, Trial, train
from tfrl.bin.main import parser_of
from tfrl.errors import Interrupted
from tfrl.training.run_dir import RunDir

TINY = FLAGS["evolve"]
ADD, SUB, MUL, DIV, SIN, COS, EXP, LN, G0, G1 = range(10)
TASKS = [EvolutionTask("a", "a", 2, 3, 2, 9, ""), EvolutionTask("b", "b", 4, 5, 3, 9, "")]


def program(mains, adfs=(), head=None, inputs=4):
    layout = ChromosomeLayout(len(mains), 6, len(mains[0]) // 2, 1)
    genes = np.concatenate([*mains, *adfs, *[[ADD, 0, 1]] * (layout.adfs - len(adfs))])
    return Program(layout, genes, head or layout.head, inputs, len(mains))


def test_genes_are_read_breadth_first_and_a_smaller_task_reads_their_starts():
    gene, adfs = [G1, SIN, MUL, 5, 1, 2, 3], [[ADD, 0, 0], [SUB, 1, 0]]
    assert program([gene], adfs, inputs=6).formulas() == [
        "action0 = G1(sin(x5), (x1 * x2))",
        "G1(a, b) = (b - a)",
    ]
    assert program([gene], adfs, head=2).formulas()[0] == "action0 = G1(sin(x1), x1)"
    assert program([gene], adfs, inputs=6).values(np.arange(6.0)) == [2 - math.sin(5)]


def test_a_program_computes_what_its_formulas_say():
    rng, layout = np.random.default_rng(0), ChromosomeLayout(3, 5, 6, 3)
    programs = [Program(layout, genes, 6, 5, 3) for genes in layout.sample(200, rng)]
    finite = 0
    for one in programs:  # All are made first, so none may run another's instructions.
        inputs = rng.normal(size=5) * rng.integers(2, size=5)
        names = {"sin": np.sin, "cos": np.cos, "exp": np.exp, "ln": np.log}
        names |= {f"x{n}": x for n, x in enumerate(inputs)}
        with np.errstate(all="ignore"):
            for line in reversed(one.formulas()):
                exec(line.replace("(a, b) =", " = lambda a, b:"), names)
        expected = [x if np.isfinite(x := names[f"action{n}"]) else -np.inf for n in range(3)]
        assert one.values(inputs) == expected
        assert one(inputs) == np.argmax(expected)
        finite += np.isfinite(expected).sum()
    assert 100 < finite < 500


@pytest.mark.parametrize("broken", [[DIV, 0, 0], [DIV, 1, 0], [EXP, 2, 0]])
def test_an_output_that_is_not_finite_never_wins(broken):
    assert program([broken, [SUB, 0, 1]])(np.array([0.0, 5.0, 1e4, 0.0])) == 1


def test_no_subtree_is_evaluated_twice():
    class Counting(float):
        additions = 0

        def __add__(self, other):
            Counting.additions += 1
            return Counting(float(self) + other)

    doubling = program([[G0] * 7 + [0] * 8], [[ADD, 0, 0]])
    assert doubling.values([Counting(1)] * 4) == [8]
    assert Counting.additions == 3


@pytest.mark.parametrize("only_adfs", [False, True])
def test_each_child_is_its_own_parent_with_an_end_of_one_gene_swapped(only_adfs):
    layout, rng, touched = ChromosomeLayout(2, 4, 3, 2), np.random.default_rng(0), set()
    for _ in range(200):
        first, second = layout.crossover(np.arange(2)[:, None] + 0 * layout.limits, only_adfs, rng)
        assert (first + second == 1).all()
        positions = np.flatnonzero(first)
        [gene] = [span for span in layout.spans if first[span].any()]
        assert (np.diff(positions) == 1).all()
        assert gene.start == positions[0] or gene.stop == positions[-1] + 1
        touched.add(layout.spans.index(gene))
    assert touched == set(range(2 if only_adfs else 0, 6))


def test_mutation_redraws_seven_positions_among_their_own_symbols():
    layout, rng = ChromosomeLayout(2, 3, 10, 3), np.random.default_rng(0)
    mutated = layout.mutate(np.full((3000, len(layout.limits)), -1), 7, rng)
    assert (mutated >= 0).sum(1).mean() == pytest.approx(7, abs=0.2)
    assert mutated.max(0).tolist() == ([11] * 10 + [2] * 11) * 2 + ([7] * 3 + [1] * 4) * 4


@pytest.mark.parametrize("rmp", [0, 1])
def test_tasks_exchange_only_subfunctions_and_only_as_rmp_allows(rmp):
    search, rng = MFEA(TASKS, SearchConfig(pop_size=200, rmp=rmp)), np.random.default_rng(0)
    parents = search.sample(200, rng)
    parents.genes[:] = -1 - parents.skills[:, None]  # Mutations are the only symbols from 0 up.
    children = search.candidates(parents, rng).genes[:400]
    mains = children[:, : search.layout.spans[3].start]
    assert not ((mains == -1).any(1) & (mains == -2).any(1)).any()
    assert ((children == -1).any(1) & (children == -2).any(1)).mean() == pytest.approx(
        rmp / 2, abs=0.1
    )


def test_a_smaller_task_meets_each_of_its_inputs_equally_often():
    search = MFEA(TASKS, SearchConfig())
    symbols = search.sample(3000, np.random.default_rng(0)).genes[:, search.layout.head]
    np.testing.assert_allclose(np.bincount(symbols % 3) / 6000, 1 / 3, atol=0.03)


def test_each_task_keeps_its_own_best_and_random_search_keeps_the_best_so_far():
    evaluated = Population(
        np.arange(7)[:, None], np.array([0, 1, 0, 1, 0, 1, 0]), np.array([5, -9, 7, -3, 5, -4, 1])
    )
    config = SearchConfig(pop_size=2)
    assert MFEA(TASKS, config).survivors(evaluated, None).genes.ravel().tolist() == [2, 0, 3, 5]
    kept = RandomSearch(TASKS[:1], config).survivors(evaluated.take([0, 6]), evaluated.take([2]))
    assert kept.returns.tolist() == [7, 5]


def test_every_task_is_played_in_its_own_environment_with_its_own_head():
    met = set()

    def spying(_, batches):
        for batch in batches:
            assert all(
                len(x.values(np.ones(batch.task.inputs))) == batch.task.actions
                for x in batch.controllers
            )
            longest = max(
                x.formulas()[0].count("(") - x.formulas()[0].count("abs") for x in batch.controllers
            )
            met.add((batch.task.env, longest <= 2))
            yield [[0.0]] * len(batch.controllers)

    Trial(TASKS, EvolutionConfig(search=SearchConfig(pop_size=10)), 1, spying).evolve(0)
    assert met == {("a", True), ("b", False)}


def test_atari_is_played_from_its_ram_and_repeats_with_its_seed():
    task = load_task(TaskSpec("k", "ALE/Freeway-v5", 2), 200, "")
    assert (task.inputs, task.actions) == (128, 3)
    seen = []

    class Watching(Program):
        def __call__(self, inputs):
            seen.append(inputs)
            return 1

    layout = ChromosomeLayout(3, 128, 2, 1)
    up = Watching(layout, 0 * layout.limits, 2, 128, 3)
    first, again = evaluate([Evaluation(task, [up, 0], 1, [7])] * 2, map)
    assert first[0, 0] > first[1, 0] == 0  # Holding "up" crosses the road.
    np.testing.assert_array_equal(seen[:200], seen[200:])
    assert np.max(seen) <= 1 and np.allclose(np.array(seen) * 255, np.round(np.array(seen) * 255))
    assert (first == again).all()


def test_a_run_reports_fresh_scores_that_a_replay_repeats_with_any_workers(tfrl):
    outcome = tfrl("evolve", processes=2, **TINY)
    assert (
        outcome.json["returns"] == tfrl("evolve", processes=1, exp_name="b", **TINY).json["returns"]
    )
    assert outcome.json["returns"].keys() == {"CartPole-v1", "Acrobot-v1"}
    assert all(x in outcome.out for x in ("single task", "random search", "constant action"))
    tasks = json.loads(Path("runs/evolve/results/classic-seed1.json").read_text())["result"][
        "tasks"
    ]
    for method in ("multi_task", "single_task", "random_search"):
        assert sum(task["champions"][method]["evaluations"] for task in tasks) == 2 * (3 + 3 * 6)
    replayed = tfrl("evolve", mode="replay", task="CartPole-v1").json["champions"]
    assert [one["episodes"] for one in replayed] == [tasks[0]["returns"]["multi_task"]]
    assert replayed[0]["return"] == outcome.json["returns"]["CartPole-v1"]
    assert len(replayed[0]["episodes"]) == 3
    assert tasks[1]["champions"]["multi_task"]["formulas"][2] in tfrl("evolve", mode="show").out
    tfrl("evolve", mode="show", task="Pong").refused("none of CartPole-v1, Acrobot-v1")
    tfrl("evolve", pop_size=4).refused("pop_size is 3, not 4")
    assert (
        "CartPole-v1/multi_task/best"
        in Path(tfrl("report", model="runs/evolve").json["output"]).read_text()
    )


def test_a_run_that_stops_after_every_generation_equals_an_undisturbed_one():
    config = EvolutionConfig.from_flat(TINY | {"repeats": 2, "num_iter": 2})
    whole = train(RunDir(Path("whole"), RUN_KIND), config, "", map, threading.Event())

    def train_one_step():
        stop = threading.Event()

        def stopping_map(function, batches):
            stop.set()
            return map(function, batches)

        return train(RunDir(Path("parts"), RUN_KIND), config, "", stopping_map, stop)

    for step in range(1, 8):
        with pytest.raises(Interrupted, match=f"Step {step} is saved"):
            train_one_step()
    assert train_one_step() == whole
    assert Path("parts/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()


def test_the_originals_benchmark_ships_and_its_own_format_is_read():
    shipped = read_benchmark(EvolutionConfig.from_flat(parser_of("evolve").read_recipe("original")))
    assert (len(shipped.instances), shipped.seeds) == (40, list(range(1, 21)))
    load_task(TaskSpec("k", "ALE/Freeway-v5", 2), 200, "")  # Registers the games.
    for first, second in shipped.instances.values():
        assert (first.env, first.head, second.head) == (second.env, 9, 10)
        assert first.env in gymnasium.registry
    text = "multi-1:\n  name:\n    - Alien-ram-v4 \n  num_main: 18\n  h_mains: ['9', 10]\n"
    Path("own.yaml").write_text(text + text.replace("-1", "-1s").replace("10", "8"), "utf-16")
    own = read_benchmark(EvolutionConfig("own.yaml")).instances
    assert [task.name for specs in own.values() for task in specs] == [
        "multi-1:ALE/Alien-v5:9",
        "ALE/Alien-v5:10",
        "multi-1s:ALE/Alien-v5:9",
        "ALE/Alien-v5:8",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("instances:\n  a: [CartPole-v1\n  b: x", "line 3"),
        ("instances:\n  a: [CartPole-v1]\n  a: [Acrobot-v1]", "line 3: a is repeated"),
        ("instances: {a: [{env: CartPole-v1, haed: 3}]}", "unknown field `haed`"),
        ("instances: {a: [{env: CartPole-v1, head: 0}]}", ">= 1"),
        ("instances: {a: []}", "length >= 1"),
        ("", "not a benchmark"),
        ("instances: !!python/object/apply:os.getcwd []", "line 1"),
        ("instances: {a: [CartPol-v1]}", "Did you mean"),
        ("instances: {a: [Pendulum-v1]}", "no discrete actions"),
        ("instances: {a: [FrozenLake-v1]}", "are not a Box"),
        ("instances: {a: ['this:Thing-v0']}", "--env_module"),
    ],
)
def test_a_bad_benchmark_is_refused_before_anything_is_written(tfrl, text, cause):
    Path("b.yaml").write_text(text)
    tfrl("evolve", benchmark="b.yaml", processes=1).refused(cause)
    assert not Path("runs").exists()


def test_a_regression_return_is_that_of_the_printed_formula():
    layout, rng = ChromosomeLayout(1, 2, 6, 3), np.random.default_rng(0)
    programs = [Program(layout, genes, 6, 2, 1) for genes in layout.sample(60, rng)]
    function = regression.FUNCTIONS["Nguyen-10"]
    found = regression.returns(function, [*programs, 0], 1, np.random.default_rng(1))[:, 0]
    x0, x1 = np.random.default_rng(1).uniform(-1, 1, (2, 20))
    expected = []
    for program in programs:
        names = {"x0": x0, "x1": x1, "sin": np.sin, "cos": np.cos, "exp": np.exp, "ln": np.log}
        main, *subfunctions = program.formulas()
        for line in subfunctions:
            exec("def " + line.replace(" = ", ": return "), names)
        with np.errstate(all="ignore"):
            predicted = eval(main.partition(" = ")[2], names)
            error = np.sqrt(np.mean((predicted - 2 * np.sin(x0) * np.cos(x1)) ** 2))
        expected.append(100 / (1 + error) if np.isfinite(error) else 0)
    assert 0 in expected
    constant = 100 / (1 + np.sqrt(np.mean((2 * np.sin(x0) * np.cos(x1)) ** 2)))
    np.testing.assert_allclose(found, [*expected, constant])


def test_the_regression_recipe_runs_and_replays(tfrl):
    returns = tfrl("evolve", config="regression", processes=1, **FLAGS["evolve"]).json["returns"]
    replayed = tfrl("evolve", mode="replay").json["champions"]
    assert {one["task"]: one["return"] for one in replayed} == returns and "Nguyen-4" in returns
