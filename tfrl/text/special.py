"""The special tokens, with the ids that the originals give them."""

UNK, PAD, START, STOP = range(4)
SPECIAL_WORDS = ("[UNK]", "[PAD]", "[START]", "[STOP]")
