"""Makes a tiny example of each stored format: `python -m tests.compatibility.store FILE.tar.xz`.

The file's name is one of `KINDS`, with a version: `formats-2.tar.xz`. Add a file whenever a format
changes, and keep the earlier ones.
"""

import contextlib
import functools
import json
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.applications.tiny import FLAGS, tagged_text
from tests.critic import toy
from tests.pretrained.tiny import MODELS
from tests.support import TINY, run, serving, toy_pairs, write_jsonl
from tests.test_model_conformance import with_random_weights
from tfrl.critic.config import CriticAddress
from tfrl.critic.local_server import PairedClient
from tfrl.files.writing import ResumableOutput

ARTICLE = "Later again, we saw Zork buy eggs."
REWARD = """def brief(completions, limit, **kwargs):
    return [-abs(len(text.split()) - most) for text, most in zip(completions, limit)]
"""
KERAS_MODELS = ("pointer_generator", "t5", "bart", "llama", "critic", "neural_lp")
SPLITTING_RUNS = {
    "language-model": {"data_path": "texts", "embed_size": 4, "hidden_size": 4, "num_iters": 2},
    "active-learning": FLAGS["active-learning"]
    | {"data_path": "tags", "episode_test": 1, "network": "parameter_rnn"},
}


def store(folder, logs):
    """A dataset, a summarizer with its critic and its export, and a rule run."""

    def tfrl(command, **flags):
        return run(logs, command, **flags).json

    tfrl("prepare", input=write_jsonl(logs / "toy.jsonl", toy_pairs(120)), output_dir="dataset")
    place = {"log_root": ".", "exp_name": "summarizer"}
    tfrl("train", data_path="dataset", max_iter=150, **place, **TINY)
    critic = {"dqn_layers": "8,8", "dqn_replay_buffer_size": 16, "critic_warmup_batches": 2}
    tfrl("train", ac_training=True, max_iter=152, lr=1e-4, **critic, **place)
    tfrl("eval", once=True, **place)
    tfrl("export", model="summarizer", output_dir="export")
    store_rules(folder, logs)


def store_default_run(folder, logs):
    """A run without --config, with its record of training articles and one decoding."""
    rows = list(toy_pairs(128))
    for split, part in {"train": rows[:120], "valid": rows[120:124], "test": rows[124:]}.items():
        write_jsonl(folder / "pairs" / f"{split}.jsonl", part)
    place = {"log_root": ".", "exp_name": "default_run"}
    sizes = {"hidden_dim": 8, "emb_dim": 8, "lr": 0.03, "checkpoint_steps": 200}
    assert run(logs, "train", data_path="pairs", **place, **sizes).json
    assert run(logs, "decode", **place).json


def store_pretrained_run(folder, logs, model, **options):
    """A run whose starting model is gone, with its export and what it wrote."""
    shutil.copytree(MODELS / model, "base")
    write_jsonl(folder / "pairs.jsonl", toy_pairs(40))
    place = {"log_root": ".", "exp_name": "tuned"}
    flags = {"init_from": "base", "lr": 0.02, "max_iter": 20, **options}
    assert run(logs, "train", data_path="pairs.jsonl", checkpoint_steps=20, **place, **flags).json
    shutil.rmtree("base")
    assert run(logs, "export", format="huggingface", output_dir="export", **place).json
    (folder / "article.txt").write_text(ARTICLE)
    written = run(logs, "summarize", "article.txt", **place).json
    (folder / "written.json").write_text(json.dumps(written))


def store_rewards(folder, logs):
    """A dataset of prompts with another column, and an RL run with a KL penalty."""
    rows = [{"prompt": row["article"], "limit": 2} for row in toy_pairs(40)]
    assert run(
        logs, "prepare", input=write_jsonl(logs / "raw.jsonl", rows), output_dir="prompts"
    ).json
    pairs, sizes = write_jsonl(logs / "toy.jsonl", toy_pairs(40)), {"hidden_dim": 4, "emb_dim": 4}
    assert run(logs, "train", data_path=pairs, log_root=logs, max_iter=5, **TINY | sizes).json
    shutil.copytree(logs / "default", "base")
    (folder / "stored_reward.py").write_text(REWARD)
    flags = {"init_from": "base", "data_path": "prompts", "group_baseline": "rloo", "max_iter": 3}
    flags |= {"reward_function": "stored_reward:brief", "batch_size": 2, "eval": False}
    assert run(logs, "train", log_root=".", exp_name="tuned", **flags).json
    for name in ("base", "__pycache__"):
        shutil.rmtree(name, ignore_errors=True)


def store_guarded_run(folder, logs):
    """An RL run whose eval job limits the loss of ROUGE-L, on columns that flags chose."""
    rows = [row | {"title": row["abstract"], "abstract": "No"} for row in toy_pairs(136)]
    for split, part in {"train": rows[:120], "valid": rows[120:]}.items():
        write_jsonl(folder / "pairs" / f"{split}.jsonl", [row | {"limit": 1} for row in part])
    data = {"data_path": "pairs", "abstract_field": "title"}
    assert run(logs, "train", log_root=logs, max_iter=60, **data, **TINY).json
    shutil.copytree(logs / "default", "base")
    (folder / "stored_reward.py").write_text(REWARD)
    flags = {"init_from": "base", "rl_training": True, "reward_function": "stored_reward:brief"}
    flags |= {"max_rouge_drop": 1.5, "kl_ramp": True, "eval": True, "reward_based_eval": True}
    flags |= {"lr": 0.02, "max_iter": 30, "checkpoint_steps": 5}
    assert run(logs, "train", log_root=".", exp_name="tuned", **data, **flags).json
    for name in ("base", "__pycache__"):
        shutil.rmtree(name, ignore_errors=True)


def store_keras_models(folder, logs):
    """Each public model as `model.save` writes it, with its outputs for the tests' arguments."""
    for name in KERAS_MODELS:
        model, arguments = with_random_weights(name)
        model.save(f"{name}.keras")
        np.savez(name, *tf.nest.flatten(model(*arguments)))


def store_policies(folder, logs):
    """A selection policy that sees the stakes, and a recursive learner that translates last."""
    (folder / "tags.txt").write_text(tagged_text())
    languages = {"nlang": 4, "translators": 3}
    for command, more in {"active-learning": {}, "recursive-learner": languages}.items():
        assert run(logs, command, log_root=".", **FLAGS[command] | more).json


def store_rules(folder, logs, config="small"):
    def tfrl(command, **flags):
        return run(logs, command, **flags).json

    rows = [(f"p{n}", "works at", f"firm{n % 8}") for n in range(64)]
    rows += [(f"p{n}", "lives in", f"town{n % 4}") for n in range(1, 64)]
    rows += [(f"town{n % 4}", "hosts", f"firm{n}") for n in range(8)]
    (folder / "graph.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    sizes = {"config": config, "rnn_state_size": 8, "query_embed_size": 8, "max_epoch": 2}
    tfrl("neural-lp", datadir="graph.tsv", log_root=".", exp_name="rules", **sizes)

    answers = tfrl("ask", model="rules", relation="lives in", head="p0")["answers"]
    (folder / "answers.json").write_text(json.dumps(answers))


def store_agents_and_language_model(folder, logs):
    (folder / "text.txt").write_text("".join(row["article"] + "\n" for row in toy_pairs(200)))
    sizes = {"embed_size": 8, "hidden_size": 8, "num_iters": 30, "init_lr": 0.05}
    runs = {"language-model": {"data_path": "text.txt", **sizes}}
    small = {"hidden1": 8, "hidden2": 8, "steps": 512, "validations": 1, "eval_episodes": 3}
    runs["dqn"] = small | {"dueling": True, "rmsize": 64, "pre_step": 0}
    runs["ppo"] = small | {"env": "Pendulum-v1", "rollout_steps": 32}
    runs["impala"] = small | {"actors": 1}
    for command, flags in runs.items():
        assert run(logs, command, log_root=".", exp_name=command, **flags).json


def store_normalized_agent(folder, logs):
    flags = {"env": "Blackjack-v1", "hidden1": 8, "hidden2": 8, "steps": 4096, "lr": 0.01}
    assert run(logs, "ppo", log_root=".", exp_name="ppo", validations=1, **flags).json
    assert run(logs, "export", model="ppo", output_dir="export").json


def store_labelling(folder, logs):
    (folder / "done.txt").write_text(tagged_text(20))
    assert run(logs, "active-learning", mode="select", labelled="done.txt", log_root=".").json


def store_applications(folder, logs):
    (folder / "tags.txt").write_text(tagged_text())
    for command, flags in FLAGS.items():
        assert run(logs, command, log_root=".", **flags).json
    shutil.rmtree(folder / "text-games" / "games")  # They are TextWorld's, and are made again.


def store_application_splits(folder, logs):
    """Each input has a layout that the versions of the splitting rules read differently."""
    lines = [row["article"] + "\n" for row in toy_pairs(80)]
    files = {
        "texts/the-night-train.txt": "".join(lines[:40]),
        "texts/more.txt": "".join(lines[40:]),
        "tags/train.txt": tagged_text(),
        "tags/dev.txt": tagged_text(16, 1),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    for command, flags in SPLITTING_RUNS.items():
        assert run(logs, command, log_root=".", **flags).json


def store_journals(folder, logs):
    """The critic of `run` has 12 episodes that are only in its journal, and `trainer` uses it."""
    with serving(logs, dqn_layers="2", dqn_state_units=2, dqn_replay_ratio=0.01) as (server, at):
        with contextlib.closing(
            PairedClient(folder / "trainer", CriticAddress(at), toy.SCHEMA)
        ) as client:
            for seed in range(3):
                client.add(toy.episodes(4, seed))
        server.finish(signal.SIGKILL)
    identity = shutil.copytree(logs / "run", folder / "run") / "dqn" / "identity.json"
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"folder": "", "inode": 0}))
    result = {"summary": "Zork has eggs", "score": -0.5}
    result |= {"is_article_truncated": True, "is_summary_truncated": False}
    ResumableOutput(folder / "out.csv").record("digest", 0, [result])


def forget_this_machine(folder):
    for settings in folder.glob("*/settings.json"):
        settings.write_text(settings.read_text().replace(f"{folder}/", ""))
    for events in list(folder.rglob("events.out.*")):
        events.unlink()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


KINDS = {
    "application-splits": store_application_splits,
    "applications": store_applications,
    "constant-rules": functools.partial(store_rules, config="auto"),
    "defaults": store_default_run,
    "formats": store,
    "frozen-encoder": functools.partial(store_pretrained_run, model="t5", freeze_encoder=True),
    "guarded": store_guarded_run,
    "journals": store_journals,
    "keras-models": store_keras_models,
    "labelling": store_labelling,
    "normalized-agent": store_normalized_agent,
    "policies": store_policies,
    "pretrained": functools.partial(store_pretrained_run, model="qwen2", lora_rank=2),
    "rewards": store_rewards,
    "rules": store_rules,
    "solo": store_agents_and_language_model,
}

if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(folder),
    ):
        KINDS[Path(sys.argv[1]).name.rpartition("-")[0]](Path(folder), Path(logs))
        forget_this_machine(Path(folder))
        archive.add(".", filter=anonymous)
