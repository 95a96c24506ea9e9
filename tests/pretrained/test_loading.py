"""Opening a model by name or from a folder, its tokenizer, and what is refused."""

import hashlib
import http.server
import importlib.util
import json
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import tokenizers

from tests.pretrained.tiny import MODELS, batch_of, edited, expected, load, shared
from tests.support import toy_pairs, write_jsonl
from tfrl.errors import InputError
from tfrl.interop.huggingface import is_model, open_model
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.seq2seq import FIRST_TOKEN

COMMIT = "ab" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the tiny models as tiny/VARIANT, in the way of Hugging Face's API."""

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        (_, name, action, *rest), headers = [*parts, ""], {"X-Repo-Commit": COMMIT}
        folder = MODELS / ("t5" if name in ("gated", "pickled") else name)
        files = {file.name: file.read_bytes() for file in folder.glob("*")}
        if name == "pickled":
            files["pytorch_model.bin"] = files.pop("model.safetensors")
        self.server.requests.append(self.path)
        if not files:
            return self.send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if action == "tree":
            sizes = [{"path": path, "size": len(data)} for path, data in files.items()]
            return self.send(200, json.dumps([x | {"type": "file", "oid": "0"} for x in sizes]))
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.send(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}))
        if name == "gated":
            return self.send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if (data := files.get(rest[1])) is None:
            return self.send(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
        return self.send(200, data, headers | {"ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def send(self, status, body, headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def test_a_downloaded_model_summarizes_with_no_training(tfrl, hub, eager):
    row = expected("qwen2")[2]
    outcome = tfrl("summarize", model="hf://tiny/qwen2", stdin=row["article"], max_dec_steps=6)
    assert outcome.json["summaries"] == [row["greedy_text"]]
    assert not [path for path in hub.requests if path.endswith(".npy")]


def test_a_run_records_the_revision_and_needs_no_hub_again(tfrl, hub, tmp_path, eager):
    data = write_jsonl(tmp_path / "train.jsonl", toy_pairs(16))
    flags = {"log_root": tmp_path, "data_path": data, "init_from": "hf://tiny/smollm"}
    assert tfrl("train", max_iter=1, lora_rank=2, **flags).json["step"] == 1
    provenance = json.loads((tmp_path / "default/settings.json").read_text())["provenance"]
    assert (provenance["base_model"], provenance["base_revision"]) == ("hf://tiny/smollm", COMMIT)
    hub.requests.clear()
    (tmp_path / "cache").rename(tmp_path / "gone")
    assert tfrl("train", max_iter=2, **flags).json["step"] == 2
    assert len(tfrl("summarize", log_root=tmp_path, stdin="We saw Zork.").json["summaries"]) == 1
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("hf://tiny/absent", "Check the name"),
        ("hf://tiny/gated", "hf auth login"),
        ("hf://tiny/pickled", "loading a pickle can run code"),
        ("hf://a/b/c/d", "is not like hf://OWNER/NAME"),
    ],
)
def test_a_model_that_cannot_be_downloaded_is_refused(tfrl, hub, name, remedy):
    tfrl("summarize", model=name, stdin="A text.").refused(name, remedy)
    assert not [path for path in hub.requests if path.endswith(".bin")]


def test_a_missing_extra_is_named(tfrl, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: x != "tokenizers" and find(x))
    tfrl("summarize", model=MODELS / "t5", stdin="A text.").refused("pip install '.[pretrained]'")


@pytest.mark.parametrize(
    ("variant", "changes", "cause"),
    [
        ("t5", {"model_type": "gpt2"}, "its architecture is gpt2"),
        ("bart", {"architectures": ["BartForSequenceClassification"]}, "SequenceClassification"),
        ("t5", {"feed_forward_proj": "gated-relu"}, "feed_forward_proj='gated-relu'"),
        ("t5", {"num_heads": None}, "num_heads"),
        ("t5", {"num_layers": 3}, "its weights lack encoder.block.2"),
        ("t5", {"num_layers": 1}, "encoder.block.1"),
        ("t5", {"d_ff": 25}, "the shape of encoder.block.0"),
        ("t5", {"vocab_size": 20}, "more tokens than the model"),
        ("bart", {"normalize_before": True}, "normalize_before=True"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("smollm", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("smollm", {"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "'linear'"),
        ("smollm", {"hidden_act": "tanh"}, "hidden_act='tanh'"),
        ("smollm", {"quantization_config": {"bits": 4}}, "quantized"),
        ("smollm", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
    ],
)
def test_an_unsupported_config_is_refused(tfrl, tmp_path, variant, changes, cause):
    folder = edited(variant, tmp_path / "model", **changes)
    tfrl("summarize", model=folder, stdin="A text.").refused(folder, cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_file_is_named(tfrl, tmp_path, name):
    file = edited("t5", tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:200])
    tfrl("summarize", model=file.parent, stdin="A text.").refused(file, "copy it again")


def test_a_chat_template_cannot_reach_python(tmp_path):
    folder = edited("smollm", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__name__ }}")
    with pytest.raises(InputError, match=r"cannot be rendered .* unsafe"):
        load(folder)


@pytest.mark.parametrize(("variant", "special"), [("t5", "</s>"), ("smollm", "<|stop|>")])
def test_an_article_cannot_hold_a_special_token(variant, special):
    model, tokenizer = shared(variant)
    text = f"we saw {special} eggs"
    batch = batch_of(tokenizer, [{"article": text, "summary": text}])
    for ids in batch.tensors[:2]:
        assert model.end_tokens[0] + FIRST_TOKEN not in ids.numpy()
    assert batch.corpus.pair(0) == (text, text)


def test_any_text_comes_back_from_a_byte_level_tokenizer():
    _, tokenizer = shared("smollm")
    text = "Żółć 模型. {{ 1 }} <|stop|>\n- Eggs! (Two.) End"
    batch = batch_of(tokenizer, [{"article": text, "summary": "a"}])
    (summary,) = batch.detokenize(batch.tensors.source)
    assert summary.text == "".join(tokenizer.spell(batch.pieces[0])) == text
    assert summary.lines == "Żółć 模型.\n{{ 1 }} <|stop|>\n- Eggs!\n(Two.)\nEnd"


def test_t5_warns_of_a_script_that_it_cannot_read(caplog):
    _, tokenizer = load("t5")
    batch_of(tokenizer, [{"article": "模型 很 好", "summary": "好"}])
    assert "can neither read nor write" in caplog.text


def test_rewards_match_tokens_across_case_and_spaces():
    _, tokenizer = shared("smollm")
    ids = {name: index for index, name in tokenizer.token_names(None, None).items()}
    matched = tokenizer.match_ids([ids[name] for name in ("▁Z", "Z", "z", "A")]).numpy()
    assert matched[0] == matched[1] == matched[2] != matched[3]
    assert tokenizer.match_ids(np.arange(FIRST_TOKEN)).numpy().tolist() == [0, 1, 2, 3]


def test_decoding_defaults_follow_the_models_own_config(tmp_path):
    """The values are those of facebook/bart-large-cnn, whose lengths count three more tokens."""
    chosen = {"max_length": 42, "min_length": 16, "num_beams": 4, "length_penalty": 2.0}
    chosen |= {"no_repeat_ngram_size": 3, "forced_eos_token_id": 2, "early_stopping": True}
    folder = edited("bart", tmp_path / "model", "generation_config.json", **chosen)
    assert Pretrained(open_model(str(folder))).default_decoding({"beam_size": 2}).flat() == {
        "max_enc_steps": 254,
        "max_dec_steps": 39,
        "beam_size": 2,
        "min_dec_steps": 14,
        "length_penalty": 2.0,
        "avoid_trigrams": True,
        "avoid_repeats": False,
        "patient_search": False,
    }


def test_a_prompt_is_what_the_model_reads(tfrl, eager):
    _, tokenizer = load("llama3", prompt="we saw {article} {x}:")
    batch = batch_of(tokenizer, [{"article": "eggs", "summary": "a"}])
    article = (batch.tensors.source[0].numpy() - FIRST_TOKEN).tolist()
    whole = tokenizer.folder.read_tokenizer().encode("we saw eggs {x}:").ids
    assert tokenizer.prompt_prefix + article + tokenizer.prompt_suffix == whole

    flags = {"model": MODELS / "t5", "stdin": "We saw Zork.", "max_dec_steps": 2}
    scores = [tfrl("summarize", **flags, **x).json["scores"] for x in ({}, {"prompt": "{article}"})]
    assert scores[0] != scores[1]
    tfrl("summarize", prompt="Summarize:", **flags).refused("must hold {article} exactly once")


def test_a_tuned_models_own_lengths_replace_those_of_its_base(tmp_path):
    task = {"summarization": {"min_length": 30, "max_length": 200, "num_beams": 4}}
    folder = edited("t5", tmp_path / "model", task_specific_params=task)
    assert Pretrained(open_model(str(folder))).default_decoding({}).min_dec_steps == 29
    (folder / "generation_config.json").write_text('{"max_length": 16}')
    decoding = Pretrained(open_model(str(folder))).default_decoding({})
    assert (decoding.min_dec_steps, decoding.lengths.max_dec_steps, decoding.beam_size) == (
        0,
        15,
        1,
    )


def test_a_base_model_that_has_a_chat_template_is_no_chat_model(tmp_path):
    folder = edited("qwen2", tmp_path / "model", "generation_config.json", eos_token_id=0)
    assert load(folder)[1].prompt == "{article}\n\nSummary:"


@pytest.mark.parametrize("prompt", ["we\n{article}\n", "we {article} saw", "{article}\nsaw"])
def test_a_tokenizer_that_adds_a_space_gives_the_tokens_of_the_whole_text(tmp_path, prompt):
    """TinyLlama's and Llama 2's are of this kind."""
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first"),
            tokenizers.pre_tokenizers.Split("\n", "isolated"),
        ]
    )
    own.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["0", "1", "2"], show_progress=False)
    own.train_from_iterator(["we saw\neggs a Zebra eggs\nZebra"], trainer)
    folder = edited("llama3", tmp_path / "model")
    own.save(str(folder / "tokenizer.json"))
    _, tokenizer = load(folder, prompt=prompt)
    batch = batch_of(tokenizer, [{"article": "eggs", "summary": "a"}]).tensors
    article, summary = (
        (ids[ids >= FIRST_TOKEN].numpy() - FIRST_TOKEN).tolist() for ids in batch[:2]
    )
    text = prompt.format(article="eggs") + ("a" if prompt.endswith("\n") else " a")
    assert (
        tokenizer.prompt_prefix + article + tokenizer.prompt_suffix + summary
        == own.encode(text).ids
    )


def test_a_run_and_a_model_cannot_share_a_folder(tfrl, tmp_path):
    folder = edited("t5", tmp_path / "t5")
    flags = {"init_from": folder, "log_root": tmp_path, "data_path": "unread"}
    tfrl("train", exp_name="t5", **flags).refused("Change --exp_name")
    (folder / "settings.json").write_text("{}")  # A run, in which its user keeps a config.json.
    assert not is_model(str(folder))


def test_lengths_beyond_the_last_position_are_refused(tfrl):
    tfrl("summarize", model=MODELS / "bart", stdin="A.", max_enc_steps=255).refused("256 positions")


@pytest.mark.parametrize("model", ["hf://tiny/t5", MODELS / "t5"])
def test_a_command_that_needs_a_run_says_how_to_make_one(tfrl, model):
    tfrl("decode", model=model).refused(f"tfrl train --init_from={model}")
