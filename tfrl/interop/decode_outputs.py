"""The files that pointer-generator and RLSeq2Seq write when they decode."""

RESULTS = "ROUGE_results.txt"  # It is written last, so it marks a finished folder.


def decode_prefix(split: str) -> str:
    """Returns how the name of a folder with this split's summaries starts."""
    return f"decode_{'val' if split == 'valid' else split}_"
