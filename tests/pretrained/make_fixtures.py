"""Makes `models/`: a tiny random model of each variant, with what `transformers` computes for it.

Run it by its path, where `torch`, `transformers` 5 and `sentencepiece` are installed. It does not
import tfrl. The committed files come from transformers 5.27.1.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

FOLDER = Path(__file__).parent / "models"
GREEDY_STEPS = 6
SENTENCES = [
    "Today again, we saw Zork buy eggs.",
    "Quietly somehow later there, we saw Bcdfg buy apples and boats.",
    "Summarize this text. Summary: Hklmn has cars, Prstv has drums; the eggs are Eggs!",
    "summarize: system user assistant B C D F G H K L M N P R S T V Z A z v",
]
# The last article is longer than the 128 tokens at which T5's distances share one bucket.
PAIRS = [
    (SENTENCES[0], "Zork has eggs"),
    (SENTENCES[1], "Bcdfg has apples, boats."),
    (" ".join(SENTENCES[:2] * 5), "we"),
]
CHAT = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def unigram_tokenizer(folder):
    """T5's: a SentencePiece model, and the same one for `tokenizers`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 5),
        model_writer=model,
        vocab_size=90,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scores = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(len(pieces))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def byte_tokenizer(special, template="$A", **options):
    """BART's and Llama's: byte-level BPE."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(SENTENCES * 2, trainer)
    ids = [(token, index) for index, token in enumerate(special)]
    tokenizer.post_processor = processors.TemplateProcessing(template, None, ids)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def t5(folder, **options):
    tokenizer = unigram_tokenizer(folder)
    sizes = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(tokenizer) + 3, **sizes, **options)
    model = transformers.T5ForConditionalGeneration(config)
    if options.get("tie_word_embeddings") is False:  # It ties them whatever the config says.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model, tokenizer, "summarize: {}"


def bart(folder, forced=None, **options):
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = byte_tokenizer([*special.values()], "<s> $A </s>", **special)
    sizes = {"d_model": 8, "encoder_ffn_dim": 12, "decoder_ffn_dim": 10}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
    config = transformers.BartConfig(
        vocab_size=len(tokenizer), max_position_embeddings=256, **sizes, **options
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(forced_bos_token_id=forced, forced_eos_token_id=None)
    model.final_logits_bias.normal_(0, 0.3)
    return model, tokenizer, "{}"


def decoder_only(kind, is_chat, **options):
    special = {"pad_token": "<|end|>", "bos_token": "<|start|>", "eos_token": "<|stop|>"}
    template = "$A" if is_chat else "<|start|> $A"
    chat = {"chat_template": CHAT} if is_chat else {}
    tokenizer = byte_tokenizer([*special.values()], template, **special, **chat)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), max_position_embeddings=512, **sizes, **options
    )
    prompt = "Summarize this text.\n\n{}" if is_chat else "{}\n\nSummary:"
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer, prompt


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "t5": lambda folder: t5(folder, num_layers=2),
    "flan_t5": lambda folder: t5(
        folder,
        num_layers=2,
        num_decoder_layers=1,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
    ),
    "bart": lambda folder: bart(folder, forced=0, encoder_layers=1, decoder_layers=2),
    "bart_scaled": lambda folder: bart(
        folder, encoder_layers=2, decoder_layers=1, scale_embedding=True, activation_function="relu"
    ),
    "smollm": lambda folder: decoder_only(
        "llama",
        is_chat=True,
        num_hidden_layers=2,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        rms_norm_eps=0.01,
        rope_theta=100.0,
    ),
    "llama3": lambda folder: decoder_only(
        "llama",
        is_chat=False,
        num_hidden_layers=2,
        head_dim=8,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters=LLAMA_3,
    ),
    "qwen2": lambda folder: decoder_only(
        "qwen2", is_chat=True, num_hidden_layers=2, num_key_value_heads=1, tie_word_embeddings=True
    ),
}


def save_model(name, folder):
    """Saves the variant with every weight random, so that none can be left out unnoticed."""
    model, tokenizer, prompt = VARIANTS[name](folder)
    for weight_name, weight in model.named_parameters():
        is_scale = "norm" in weight_name and weight_name.endswith("weight")
        # Large values in the blocks keep greedy decoding from repeating its own input.
        is_value = any(part in weight_name for part in (".v.", ".v_proj.", ".wo.", ".fc2."))
        weight.normal_(1.0 if is_scale else 0.0, 1.0 if is_value else 0.3)
    options = {}
    if name == "qwen2":
        model.generation_config.eos_token_id = [2, 0]
    if name in ("smollm", "llama3"):
        model, options = model.to(torch.bfloat16), {"max_shard_size": "12KB"}
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(content, ensure_ascii=False) + "\n")
    return type(model).from_pretrained(folder, dtype=torch.float32), tokenizer, prompt


def expected(model, tokenizer, prompt, article, summary):
    """Runs one unpadded example. Its logits are those before each summary token and the end."""
    if tokenizer.chat_template:
        message = [{"role": "user", "content": prompt.format(article)}]
        inputs = tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
    else:
        inputs = tokenizer(prompt.format(article))["input_ids"]
    space = " " if prompt.endswith(":") else ""
    target = tokenizer(space + summary, add_special_tokens=False)["input_ids"]
    if model.config.is_encoder_decoder:
        forced = model.generation_config.forced_bos_token_id
        start = [model.config.decoder_start_token_id, *([] if forced is None else [forced])]
        arguments = {"input_ids": [inputs], "decoder_input_ids": [start + target]}
    else:
        start, arguments = inputs, {"input_ids": [inputs + target]}
    logits = model(**{name: torch.tensor(ids) for name, ids in arguments.items()}).logits[0]
    steps = GREEDY_STEPS + (len(start) - 1 if model.config.is_encoder_decoder else 0)
    ids = torch.tensor([inputs])
    greedy = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps)
    greedy = greedy[0, len(start) :].tolist()
    text = tokenizer.decode(greedy, skip_special_tokens=True).strip()
    row = {"article": article, "summary": summary, "inputs": inputs, "target": target}
    return row | {"greedy": greedy, "greedy_text": text}, logits[len(start) - 1 :].numpy()


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.set_grad_enabled(False)
    for name in VARIANTS:
        torch.manual_seed(0)
        (folder := FOLDER / name).mkdir(parents=True)
        saved = save_model(name, folder)
        rows, logits = zip(*(expected(*saved, *pair) for pair in PAIRS), strict=True)
        (folder / "expected.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        np.save(folder / "logits.npy", np.concatenate(logits))
