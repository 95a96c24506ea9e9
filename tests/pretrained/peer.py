"""Prints the texts that `transformers` writes: `python peer.py MODEL < job.json`.

The job has `prompts`, and the `options` of `generate`. PyTorch gets a process of its own this way.
"""

import json
import sys

import torch
import transformers

if __name__ == "__main__":
    name, job, texts = sys.argv[1], json.load(sys.stdin), []
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in job["prompts"]:
        if tokenizer.chat_template:
            message = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                message, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, **job["options"])[0]
        ids = ids if has_encoder else ids[inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    json.dump(texts, sys.stdout)
