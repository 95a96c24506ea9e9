"""The originals' defaults, where they are not `train`'s."""

from typing import Any

POINTER_GENERATOR: dict[str, Any] = {
    "vocab_size": 50_000,
    "hidden_dim": 256,
    "emb_dim": 128,
    "rand_unif_init_mag": 0.02,
    "trunc_norm_init_std": 1e-4,
    "coverage": False,
    "max_enc_steps": 400,
    "max_dec_steps": 100,
    "min_dec_steps": 35,
    "avoid_trigrams": False,
    "batch_size": 16,
    "optimizer": "adagrad",
    "lr": 0.15,
}
RLSEQ2SEQ = POINTER_GENERATOR | {
    "log_root": "",
    "exp_name": "",
    "batch_size": 64,
    "max_iter": 55_000,
    "avoid_trigrams": True,
    "decode_from": "train",
    "gamma": 0.99,
}
TRANSFER_RL = RLSEQ2SEQ | {"avoid_trigrams": False, "train_size": 287_226}
