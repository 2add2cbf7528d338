"""How a byte-level tokenizer cuts a text into words, by the name that a GGUF file gives for the rule."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_start: bool = False
    """For a file that does not say."""


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_RULES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo mellum granite-docling trillion a.x-4.0 gigachat": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Splitting((_by_letters(_DIGITS),), True, True),
    "glm4": Splitting((_by_letters(_DIGITS),), whole_words=True),
    "dbrx smaug-bpe": Splitting((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen kormo megrez": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "gpt-4o": Splitting((_by_case(_DIGITS, f"{_SUFFIX}?"),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLITTINGS = {name: rule for names, rule in _RULES.items() for name in names.split()}
