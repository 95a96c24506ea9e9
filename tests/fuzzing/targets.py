"""Each parser as a function of bytes, with valid samples. It may refuse only by `InputError`."""

import functools
import gzip
import io
import json
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import tensorflow as tf
from google.protobuf.message import DecodeError

from tests.critic import toy
from tests.support import record
from tfrl.agents import impala_rpc
from tfrl.agents.policy import LAYERS
from tfrl.agents.rollouts import Unrolls
from tfrl.agents.spaces import Spaces
from tfrl.applications.active_learning.data import read_columns
from tfrl.applications.evolution import benchmark as evolution_benchmark
from tfrl.applications.evolution.benchmark import EvolutionTask, read_benchmark
from tfrl.applications.evolution.config import EvolutionConfig
from tfrl.applications.language_model import data as lm_data
from tfrl.applications.language_model.config import LanguageModelConfig
from tfrl.applications.recursive_learner.config import RecursiveLearnerConfig
from tfrl.applications.recursive_learner.data import load_splits
from tfrl.applications.text_games.data import read_metadata
from tfrl.bin import train
from tfrl.bin.main import parser_of
from tfrl.critic import types
from tfrl.critic.config import CriticConfig
from tfrl.critic.local_server import own_critic_id, remote_critic
from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.files.writing import saved_results
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.impala.v1 import impala_pb2
from tfrl.report.page import training_page
from tfrl.report.rules import rules_page
from tfrl.rules import dataset, questions, rule_sets
from tfrl.rules.config import AnswerConfig, DataConfig, RankingConfig
from tfrl.rules.predictions import score_predictions
from tfrl.rules.readers import read_labels
from tfrl.rules.reasoner import Reasoner
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.inference import SummaryResult
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.config import CorpusOptions
from tfrl.text.detokenizer import Orthography
from tfrl.text.examples import is_blank
from tfrl.text.sources import find_sources, read_pairs
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.metrics import read_metrics
from tfrl_server import validation
from tfrl_server.storage import read_segment

ROWS = [
    {"id": 1, "article": 'The "café", <br> is shut.\nAgain.', "summary": "Shut; again"},
    {"id": 2, "article": "今天天气很好，我们去公园。", "summary": "去公园。"},
]
TRIPLES = "".join(f"p{n}\tknows\tp{(n + k) % 9}\n" for n in range(9) for k in (1, 2, 3)).encode()
HEADED = b"My graph\n\nHead;Relation;Tail\n" + TRIPLES.replace(b"\t", b";").replace(b"p1", b'"p;1"')
N_TRIPLES = b'<a:a> <a:r> "x\\n"@en .\n_:b <a:r> <<( <a:a> <a:r> "1"^^<a:i> )>> .\n' + b"".join(
    b"<a:%s> <a:%s> <a:%s> .\n" % tuple(line.split()) for line in TRIPLES.splitlines()
)
TURTLE = b"@prefix : <a:> .\n:a :r [ :s 1, (:b 'c') ] ; a :d .  # Note\n" + N_TRIPLES
BENCHMARK = b"seeds: [1, 2]\ninstances:\n  a: &x\n    - {env: A-v0, head: 3}\n    - B-v1\n  b: *x\n"
SPACES = Spaces(observations=2, actions=2)
SHEET = "xl/worksheets/sheet1.xml"
BARE_TSV = b'article\tsummary\n"A, b\tc\nd\re\tf\n27"\tg\n'
TABLE = 'Title\n\nid,Article,summary1,summary2\n1,"A, ""b""\nc",d,e\n2,Long café text,f,\n'


class Target(NamedTuple):
    file: str  # Within the stored examples' folder.
    read: Callable[[Path], object]
    samples: Callable[[], list[bytes]] | None = None  # By default, that file as it is stored.


def unpack_examples(folder):
    for kind in ("formats", "solo", "applications", "journals", "defaults"):
        with tarfile.open(Path(__file__).parents[1] / f"compatibility/{kind}-1.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    (folder / "lines.src").write_text("One text.\nAnother.\n")


def samples_of(target, folder):
    return target.samples() if target.samples else [(folder / target.file).read_bytes()]


def accepts(target, folder, data):
    (folder / target.file).write_bytes(data)
    try:
        target.read(folder / target.file)
    except InputError:
        return False
    return True


def corpus(path):
    for example in list(read_pairs(find_sources(str(path)), CorpusOptions())):
        assert not is_blank(example.article)
        assert example.is_prompt or not is_blank(example.abstract)
        "".join((example.id, example.article, example.abstract, *example.references)).encode()


def sheet(path):
    """Puts the XML into a sound workbook, since the zip's checksums stop most damage."""
    book = path.with_suffix(".xlsx")
    with zipfile.ZipFile(io.BytesIO(_workbook()[0])) as old, zipfile.ZipFile(book, "w") as new:
        for name in old.namelist():
            new.writestr(name, path.read_bytes() if name == SHEET else old.read(name))
    corpus(book)


def graph(path):
    loaded = dataset.load(DataConfig(str(path)))
    for triples in loaded.splits.values():
        assert (triples[:, [0, 2]] < len(loaded.entities)).all()
    "".join(loaded.entities + loaded.relations).encode()


def vocabulary(path):
    read = Vocabulary.read(path)
    read.write(path)
    assert Vocabulary.read(path, "utf-8") == read


def vectors(path):
    found = read_embeddings(path, Vocabulary({"cat": 2, "dog": 1}), 2)
    assert found.shape == (6, 2)
    assert np.isfinite(found).all()


def rule_model(path):
    model = Reasoner.read(path)
    model.scorer.score(np.array([0]), np.array([0]))


def asked(path):
    model = Reasoner.read(path.parent / "rules")
    found = questions.read_questions(path, model, "", FileOptions())
    assert found.questions.starts.max() < len(model.entities)


def rule_file(path):
    model = Reasoner.read(path.parent / "rules")
    rules = rule_sets.read_rules(path, model.notation, FileOptions())
    assert all(0 < each.confidence <= 1 for each in rules)
    rule_sets.RuleSetAnswerer(model, rules, AnswerConfig()).judge(model.triples[:2])


def labels(path):
    model = Reasoner.read(path.parent / "rules")
    assert len(model.labelled(read_labels(path, FileOptions())).entities) == len(model.entities)


def eval_state(path):
    best = BestCheckpoints(path.parent)
    assert best.ranking() or (best.state.last_step < 0 and not best.state.since_best)


def tokens(path):
    read = TokenizedCorpus.read(path.parent)
    read.articles(np.arange(len(read)), 8)
    read.pair(len(read) - 1)


def recipe(path):
    train.Options.from_flat(parser_of("train").parse([f"--config={path}"]).values)


def message(kind, path):
    try:
        return kind.FromString(path.read_bytes())
    except DecodeError:
        raise InputError("gRPC refuses this before the service sees it.") from None


def episodes(path):
    given = types.unpack_episodes(message(pb.Episodes, path))
    query = validation.validate_episodes(given, toy.SCHEMA)
    assert all(np.isfinite(array).all() for array in query.present().values())
    added = validation.validate_for_replay(given, toy.SCHEMA)
    assert added.states.shape == (len(added.lengths), 2, 2)
    assert np.isin(added.actions, [0, 1]).all()
    assert np.isin(added.taken, [0, 1]).all()


def schema(path):
    read = types.unpack_schema(message(pb.Schema, path))
    validation.check_schema(read, CriticConfig())
    assert types.unpack_schema(types.pack_schema(read)) == read


def critic_journal(path):
    inserts = list(read_segment(path))
    for insert in inserts:
        np.testing.assert_equal(insert.episodes, toy.episodes(4, insert.sequence - 1))
    if len(inserts) < 3:
        raise InputError("The server skips damaged records, with a warning.")


def unfinished_output(path):
    if not saved_results(path, "digest", SummaryResult):
        raise InputError("`summarize` makes a damaged batch again.")


def sentences(path):
    splits, counted = lm_data.read_splits(LanguageModelConfig(str(path)))
    words = lm_data.build_vocabulary(counted, LanguageModelConfig().corpus)
    words.write(path)
    assert Vocabulary.read(path, "utf-8") == words
    assert all(sentence for some in splits.values() for sentence in some)


def columns(path):
    for sentence in read_columns(path, "", True):
        assert len(sentence.tokens) == len(sentence.labels) > 0
        "".join(sentence.tokens + sentence.labels).encode()


def equations(path):
    for split in load_splits(RecursiveLearnerConfig(str(path))).values():
        assert all(len(row) == 2 * terms for terms, rows in split.items() for row in rows)


def benchmark(path):
    tasks = [
        x for some in read_benchmark(EvolutionConfig(str(path))).instances.values() for x in some
    ]
    assert len({task.name for task in tasks}) == len(tasks) > 0
    str(tasks).encode()


def champions(path):
    result = evolution_benchmark.read_result(path)
    evolution_benchmark.mean_returns([result])
    EvolutionConfig.from_flat(result.settings)
    for outcome in result.tasks:
        task = EvolutionTask(outcome.name, outcome.env, outcome.head, 4, 2, 9, "")
        for champion in outcome.champions.values():
            assert champion.program(task, path)(np.ones(4)) in (0, 1)


def game(path):
    story = struct.pack(">B25xHH34x", 8, 9, 8) + b"\1" * 8
    path.with_suffix(".z8").write_bytes(story)
    assert read_metadata(path.with_suffix(".z8"))["split"] in ("", "train", "valid", "test")


def unrolls(path):
    read = impala_rpc.decode_submission(message(impala_pb2.SubmitRequest, path), SPACES, 2, 3)
    assert all(np.isfinite(array).all() for array in (*read.unrolls, read.log_probs))
    assert np.isin(read.unrolls.actions, [0, 1]).all()


def weights(path):
    policy = impala_rpc.decode_policy(message(impala_pb2.Weights, path), SPACES)
    with np.errstate(all="ignore"):
        assert policy.outputs(np.ones((1, 2), np.float32)).shape == (1, 2)


def _unrolls():
    blank = Unrolls.zeros(SPACES, 2, 3)
    submission = impala_rpc.Submission(blank, blank.rewards, 7, [])
    return [impala_rpc.encode_submission(submission, "a", 1).SerializeToString()]


def _weights():
    parts = {"kernel": np.ones((2, 2), np.float32), "bias": np.ones(2, np.float32)}
    arrays = {f"{layer}/{part}": array for layer in LAYERS for part, array in parts.items()}
    return [impala_rpc.encode_weights(arrays, 7).SerializeToString()]


def _parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), sink, compression="none")
    return [sink.getvalue().to_pybytes()]


@functools.cache
def _workbook():
    book = openpyxl.Workbook()
    for row in (ROWS[0].keys(), *(row.values() for row in ROWS)):
        book.active.append(list(row))
    book.save(data := io.BytesIO())
    return [data.getvalue()]


def _sheet():
    return [zipfile.ZipFile(io.BytesIO(_workbook()[0])).read(SHEET)]


def _tfrecord():
    with tempfile.NamedTemporaryFile() as file:
        with tf.io.TFRecordWriter(file.name) as writer:
            writer.write(record("a b c", "a")[8:])
        return [file.read() * 2]


def _zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("g/train.txt", TRIPLES)
        zipped.writestr("g/valid.txt.gz", gzip.compress(b"p1\tknows\tp7\n"), zipfile.ZIP_STORED)
    return [data.getvalue()]


def _tar():
    member = tarfile.TarInfo("gräph/train.txt")
    member.size = len(TRIPLES)
    plain = member.tobuf() + TRIPLES.ljust(512, b"\0")
    return [plain, gzip.compress(plain + bytes(1024))]


def _lines():
    return "".join(json.dumps(row | {"references": ["x"]}) + "\n" for row in ROWS).encode()


TARGETS = {
    "table": Target(
        "a.csv", corpus, lambda: [TABLE.encode(), TABLE.replace(",", ";").encode("utf-16")]
    ),
    "tsv": Target("a.tsv", corpus, lambda: [BARE_TSV, TABLE.replace(",", "\t").encode()]),
    "workbook": Target("a.xlsx", corpus, _workbook),
    "sheet": Target("a.xml", sheet, _sheet),
    "json_lines": Target("a.jsonl", corpus, lambda: [_lines()]),
    "json": Target("a.json", corpus, lambda: [json.dumps({"data": ROWS}, indent=1).encode()]),
    "gzip": Target("a.jsonl.gz", corpus, lambda: [gzip.compress(_lines(), 0)]),
    "parquet": Target("a.parquet", corpus, _parquet),
    "bin": Target("a.bin", corpus, lambda: [record("a b .", "<s> a . </s> <s> b </s>") * 2]),
    "tfrecord": Target("a.tfrecord", corpus, _tfrecord),
    "story": Target(
        "a.story", corpus, lambda: [b"One\n\nTwo.\n\n@highlight\n\nOne\n@highlight\nTwo"]
    ),
    "parallel": Target("lines.tgt", corpus, lambda: [b"<t> One </t>\r\nTwo\n"]),
    "vocab": Target("vocab", vocabulary, lambda: ["the 10\ncafé 3\n2\xa01/2 2\n".encode()]),
    "vectors": Target("a.vec", vectors, lambda: [b"2 2\ncat 0.1 -2e3\nDog 1 2\n"]),
    "triples": Target("a.txt", graph, lambda: [TRIPLES, HEADED]),
    "n_triples": Target("a.nt", graph, lambda: [N_TRIPLES]),
    "turtle": Target("a.ttl", graph, lambda: [TURTLE]),
    "zip": Target("a.zip", graph, _zip),
    "tar": Target("a.tar", graph, _tar),
    "questions": Target(
        "asked.csv", asked, lambda: [b"head,relation,tail\np1,lives in,?\n,hosts,firm1\n"]
    ),
    "rule_file": Target(
        "mine.anyburl",
        rule_file,
        lambda: [b'9\t3\t0.3\thosts(X,firm1) <= hosts(X,A)\n"lives in"(X, Y) <- hosts(Y, X)\n'],
    ),
    "labels": Target("labels.csv", labels, lambda: [b'id,label\np1,"Ann, B"\nhosts,has\n']),
    "predictions": Target(
        "rules/test_predictions.txt",
        lambda p: score_predictions(p, None, RankingConfig(), 0),
        lambda: [b'r,a,b,"x,y",a\ninv_r,b,a,x,b,y,0 more ahead; 12 more tied,b\n' * 3],
    ),
    "recipe": Target(
        "a.cfg", recipe, lambda: [b"# Note\n--lr=0.1\n--nocoverage\n--dqn_layers=8,8\n"]
    ),
    "settings": Target("summarizer/settings.json", lambda path: SummarizerRun(path.parent).config),
    "provenance": Target(
        "default_run/settings.json", lambda path: SummarizerRun(path.parent).provenance
    ),
    "training_articles": Target(
        "default_run/training_articles.npz",
        lambda path: SummarizerRun(path.parent).training_articles(),
    ),
    "orthography": Target("summarizer/orthography.json", Orthography.read),
    "eval_state": Target("summarizer/eval/state.json", eval_state),
    "metrics": Target("summarizer/eval/metrics.jsonl", lambda path: read_metrics(path.parent)),
    "checkpoint": Target(
        "summarizer/train/model.ckpt-152.index",
        lambda path: CheckpointManager(path.parent).read(152),
    ),
    "offsets": Target("dataset/tokens/offsets.npy", tokens),
    "rule_model": Target("rules/model.npz", rule_model),
    "rule_results": Target("rules/results.json", lambda path: rules_page(path.parent, 0)),
    "rule_table": Target("rules/rules.csv", lambda path: rules_page(path.parent, 0)),
    "episodes": Target(
        "a.pb", episodes, lambda: [types.pack_episodes(toy.episodes(2)).SerializeToString()]
    ),
    "critic_journal": Target("run/dqn/journal/inserts-0.log", critic_journal),
    "critic_identity": Target("run/dqn/identity.json", lambda path: own_critic_id(path.parents[1])),
    "critic_pairing": Target("trainer/critic.json", lambda path: remote_critic(path.parent)),
    "unfinished_output": Target(".out.csv.unfinished", unfinished_output),
    "sentences": Target("a.txt", sentences, lambda: [3 * "It's a café, 好.\n\nA café.\n".encode()]),
    "agent_settings": Target("dqn/settings.json", lambda path: training_page(path.parent)),
    "agent_result": Target("dqn/result.json", lambda path: training_page(path.parent)),
    "columns": Target("a.txt", columns, lambda: [3 * "The DT B\ncafé\tNN I\n\n".encode()]),
    "equations": Target(
        "a.txt", equations, lambda: [b"# A\n8+8*5-8=0\n1+1=2\n2*3=6\nsix plus one=7"]
    ),
    "benchmark": Target("a.yaml", benchmark, lambda: [BENCHMARK, b"a: {name: [B], h_mains: [9]}"]),
    "champions": Target("evolve/results/classic-seed1.json", champions),
    "game": Target(
        "a.json", game, lambda: [b'{"metadata": {"recipe": "", "settings": {"split": "test"}}}']
    ),
    "unrolls": Target("a.pb", unrolls, _unrolls),
    "weights": Target("a.pb", weights, _weights),
    "schema": Target("a.pb", schema, lambda: [types.pack_schema(toy.SCHEMA).SerializeToString()]),
}
