"""What the tokenizer, ROUGE and Lead must agree on, in a syntax that RE2 and `regex` share."""

# Written without spaces, and so split into characters. Goes inside a character class.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
# A letter, digit or mark of any other script.
SPACED_CHARACTER = rf"(?:[^\P{{L}}{UNSPACED}]|[\p{{N}}\p{{M}}])"
UNSPACED_CHARACTER = rf"[{UNSPACED}]\p{{M}}*"
SENTENCE_END = "[.!?。！？]"
