"""Respells the arguments of calls as JSON. The start of a text gives the start of that JSON."""

import json
import re

GEMMA_QUOTE = '<|"|>'
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA = re.compile(
    rf"{_QUOTE}(?P<string>.*?)(?P<closed>{_QUOTE}|\Z)"
    r"|(?P<word>[^\s:,<\[\]{}][^:,<\[\]{}]*)(?P<after>:|\Z)?",
    re.DOTALL,
)
_JSON_SCALAR = re.compile(r"true|false|null|-?\d+(\.\d+)?([eE][+-]?\d+)?")
_PYTHON = re.compile(
    r"""(?P<quote>["'])(?P<string>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<closed>(?P=quote)|\\?\Z)"""
    r"|(?P<word>[\w.$-]+)(?P<is_key>\s*=)?",
    re.DOTALL,
)


def json_of_gemma(text: str) -> str:
    """From {KEY:VALUE,...}, where keys are bare, and strings are raw between GEMMA_QUOTEs."""

    def respell(found: re.Match[str]) -> str:
        if (string := found["string"]) is not None:
            if found["closed"]:
                return json.dumps(string)
            return json.dumps(string[: 1 - len(GEMMA_QUOTE)])[:-1]  # a quote may have begun
        word = found["word"].strip()
        if found["after"] is not None:  # a key, or a word that may still grow
            return f"{json.dumps(word)}:" if found["after"] else ""
        word = PYTHON_CONSTANTS.get(word, word)
        return word if _JSON_SCALAR.fullmatch(word) else json.dumps(word)

    return _GEMMA.sub(respell, text)


def json_of_keywords(text: str) -> str:
    """From KEY=VALUE, ..., with values in JSON or in Python. The braces are the caller's to add."""

    def respell(found: re.Match[str]) -> str:
        if word := found["word"]:
            return f'"{word}":' if found["is_key"] else PYTHON_CONSTANTS.get(word, word)
        escapes = {"\\'": "'", '"': '\\"'}
        string = re.sub(r'\\.|"', lambda each: escapes.get(each[0], each[0]), found["string"])
        return f'"{string}"' if found["closed"] == found["quote"] else f'"{string}'

    return _PYTHON.sub(respell, text)
