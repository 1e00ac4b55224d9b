"""Text to ids, such that text from a data file never turns into a control token."""

import functools
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from trainworks.data.chat import Span, any_of
from trainworks.data.rows import RowError
from trainworks.data.text_files import PART, cut_point
from trainworks.data.tokenizer import load_backend, read_tokens

# Unicode sets these aside for a program's internal use.
_BREAK, _ALIAS = "\ufdd0", "\ufdd1"


class Vocabulary:
    """A tokenizer that can tell the template's special tokens from the same text in a message.

    `protect` breaks up such text before the template sees it. `encode_protected` then renames
    the real special tokens, mends the text, and encodes with a copy of the tokenizer that knows
    only the new names. The text is still encoded whole, so the words around keep their tokens.
    """

    def __init__(self, folder: Path, *, parse_special: bool) -> None:
        self._folder, self._parse_special = folder, parse_special
        self.info = read_tokens(folder)
        self.backend = load_backend(folder)
        added = self.backend.get_added_tokens_decoder()
        self._special = {index: token for index, token in added.items() if token.special}
        self._special_text = any_of(token.content for token in self._special.values())
        self.bos = [self.info.bos_id] if self.info.adds_bos and self.info.bos_id is not None else []

    def has_special(self, text: str) -> bool:
        return not self._parse_special and self._special_text.search(text) is not None

    def plain(self, text: str, *, continues: bool = False) -> list[int]:
        """The ids of a text of any length, with no BOS or EOS."""
        self.backend.encode_special_tokens = not self._parse_special
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = len(text) if len(text) - start <= 2 * PART else cut_point(text, start)
            part = text[start:end]
            ids += self._continued(part) if continues or start else self._ids(part)
            start = end
        return ids

    def offsets(self, text: str) -> list[Span]:
        self.backend.encode_special_tokens = not self._parse_special
        return self.backend.encode(text, add_special_tokens=False).offsets

    def _ids(self, text: str) -> list[int]:
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _continued(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text. A lead-in takes it, and is cut off again."""
        lead = "a" if text.startswith(" ") else "a\n"
        lead_ids, ids = self._ids(lead), self._ids(lead + text)
        return ids[len(lead_ids) :] if ids[: len(lead_ids)] == lead_ids else self._ids(text)

    def encode(self, text: str) -> Encoding:
        """Text whose special tokens are meant, with the place of each token."""
        self.backend.encode_special_tokens = False
        return self.backend.encode(text, add_special_tokens=False)

    def protect(self, value: Any) -> Any:
        if isinstance(value, str):
            if _BREAK in value or _ALIAS in value:
                raise RowError("the row holds both special-token text and U+FDD0 or U+FDD1")
            return self._special_text.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, list):
            return [self.protect(item) for item in value]
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return value

    def encode_protected(
        self, text: str, spans: list[Span]
    ) -> tuple[list[int], Encoding, list[Span]]:
        """The ids of protected text, and `spans` moved to the text that was encoded."""
        backend, aliases, real_ids = self._renamed

        def renamed(part: str) -> str:
            part = self._special_text.sub(lambda found: aliases[found[0]], part)
            return re.sub(rf"{_BREAK}|\\ufdd0", "", part)

        encoding = backend.encode(renamed(text), add_special_tokens=False)
        moved = [(len(renamed(text[:start])), len(renamed(text[:end]))) for start, end in spans]
        return [real_ids.get(token, token) for token in encoding.ids], encoding, moved

    @functools.cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        backend = load_backend(self._folder)
        backend.encode_special_tokens = True
        aliases = {
            token.content: f"{_ALIAS}{index}{_ALIAS}" for index, token in self._special.items()
        }
        backend.add_tokens(
            [
                AddedToken(
                    aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in self._special.values()
            ]
        )
        ids = backend.get_vocab()
        real_ids = {ids[aliases[token.content]]: index for index, token in self._special.items()}
        return backend, aliases, real_ids
