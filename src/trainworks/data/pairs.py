"""Find the prompt that a chosen and a rejected answer share."""

import os
import re

from trainworks.data.rows import Message, RowError, Unusable

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_LAST_WORD_END = re.compile(r"(?s:.*)\S(?=\s)|(?s:.*)[。\uff01\uff1f]")


def to_pair(
    prompt: list[Message] | None, chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[list[Message]]]:
    if chosen == rejected:
        raise Unusable("identical answers: chosen and rejected are the same")
    if not prompt and len(chosen) == len(rejected) == 1:
        texts = chosen[0]["content"], rejected[0]["content"]
        if not all(text.lstrip().startswith("Human:") for text in texts):
            shared, *answers = split_shared(*texts)
            return [{"role": "user", "content": shared}], [
                [{"role": "assistant", "content": answer}] for answer in answers
            ]
        chosen, rejected = map(_transcript, texts)

    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    shared_turns, replies = chosen[:count], [chosen[count:], rejected[count:]]
    if any(reply[0]["role"] != "assistant" for reply in replies):
        raise RowError("chosen and rejected differ before the assistant's answer")
    # Whole transcripts often come with the prompt once more in a column of its own.
    if prompt and (not shared_turns or shared_turns[0]["role"] == "assistant"):
        return prompt + shared_turns, replies
    if prompt and prompt[0]["role"] == "system" and shared_turns[0]["role"] != "system":
        return [prompt[0], *shared_turns], replies
    return shared_turns, replies


def split_shared(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The longest shared start that ends between words and leaves both an answer, and the rests."""
    shortest = min(len(chosen.rstrip()), len(rejected.rstrip()))
    shared = len(os.path.commonprefix([chosen, rejected]))  # noqa: RUF071 (text, not paths)
    if 0 < shared < shortest and chosen[shared].isspace() and rejected[shared].isspace():
        end = shared
    else:
        found = _LAST_WORD_END.match(chosen, 0, min(shared, shortest - 1))
        end = found.end() if found else 0
    if not chosen[:end].strip():
        raise RowError("the prompt is empty: there is no prompt column and no shared start")
    return chosen[:end], chosen[end:], rejected[end:]


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]
