"""Finding a model or tokenizer that is named by a folder or a Hugging Face id."""

import functools
import re
import sys
from pathlib import Path

from trainworks.errors import UserError

# No pickles and no Python files: opening someone else's model must not run their code.
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")


def resolve(name: str, weights: bool = False) -> Path:
    """A local folder for `name`, downloaded if need be, so that jobs never need the network."""
    folder = Path(name).expanduser()
    folder = folder.resolve() if folder.is_dir() else _download(name, weights)
    if weights and not matching(folder, WEIGHT_FILES):
        raise UserError(f"{name} has no safetensors weights. Other formats are not read.")
    return folder


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


@functools.cache
def _download(name: str, weights: bool) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"There is no folder {name}, and it is not a Hugging Face id.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    patterns = [*TOKENIZER_FILES, *(WEIGHT_FILES if weights else ())]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"There is no folder {name}, and Hugging Face did not serve it ({cause}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from None
