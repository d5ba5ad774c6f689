"""Parses a spec string into a tree. Specs arrive over the network, so they are never evaluated."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import NoReturn

WORD = r"[A-Za-z_][\w.\-]*"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?%?"
_TOKEN = re.compile(rf"""{_NUMBER}|{WORD}|'[^']*'|"[^"]*"|\S""")
_MAX_LENGTH = 16384
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Call:
    """``name(positional, key=value)``. Values are scalars, tuples and further calls."""

    name: str
    positional: tuple[object, ...] = ()
    keywords: tuple[tuple[str, object], ...] = ()


def parse(spec: str) -> Call:
    if len(spec) > _MAX_LENGTH:
        raise ValueError(f"a spec may have {_MAX_LENGTH} characters, not {len(spec)}")
    parser = _Parser(spec)
    tree = parser.value(depth=0)
    if parser.peek():
        parser.fail("the end")
    if isinstance(tree, Call):
        return tree
    text = spec.strip()
    if text[0] in "'\"":  # Quoted once too often on its way through a shell.
        return parse(text[1:-1])
    if not re.fullmatch(WORD, text):
        raise ValueError(f"a spec starts with a compressor's name, unlike {spec!r}")
    return Call(text)


def literal(word: str) -> object:
    """Return what a bare word means: a constant, or itself."""
    return {"true": True, "false": False, "none": None}.get(word.lower(), word)


class _Parser:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._tokens = _TOKEN.findall(spec)
        self._at = 0

    def peek(self, ahead: int = 0) -> str:
        at = self._at + ahead
        return self._tokens[at] if at < len(self._tokens) else ""

    def fail(self, wanted: str) -> NoReturn:
        found = repr(self.peek()) if self.peek() else "the end"
        raise ValueError(f"cannot read the spec {self._spec[:200]!r}: {found} is not {wanted}")

    def value(self, depth: int) -> object:
        if depth > _MAX_DEPTH:
            raise ValueError(f"a spec may nest {_MAX_DEPTH} deep at most")
        token = self.peek()
        if self._accept("["):
            return self._arguments("", "]", depth).positional
        if re.fullmatch(WORD, token):
            self._at += 1
            return self._arguments(token, ")", depth) if self._accept("(") else literal(token)
        if len(token) > 1 and token[0] in "'\"":
            self._at += 1
            return token[1:-1]
        if not re.fullmatch(_NUMBER, token):
            self.fail("a name or a value")
        self._at += 1
        if token.endswith("%"):
            return float(Decimal(token[:-1]) / 100)
        return int(token) if token.lstrip("+-").isdigit() else float(token)

    def _accept(self, token: str) -> bool:
        found = self.peek() == token
        self._at += found
        return found

    def _arguments(self, name: str, closer: str, depth: int) -> Call:
        positional, keywords = [], []
        while not self._accept(closer):
            if name and self.peek(1) == "=":
                key = self.peek()
                self._at += 2
                keywords.append((key, self.value(depth + 1)))
            elif keywords:
                self.fail("key=value")
            else:
                positional.append(self.value(depth + 1))
            if self.peek() != closer and not self._accept(","):
                self.fail(f"',' or '{closer}'")
        return Call(name, tuple(positional), tuple(keywords))
