"""The user's code: finding it, importing it, and copying it so that later edits miss a job.

A source is a `.py` file, or the dotted name of a module or package.
"""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from trainworks.errors import UserError
from trainworks.files import file_digest, value_digest

_frozen: Path | None = None


def load(sources: Iterable[str]) -> None:
    """Import each source, so that it registers what it defines. A second call does nothing."""
    for source in sources:
        import_source(source)


def use_frozen(folder: Path) -> None:
    """From now on, take sources from a folder that holds their `source_files`."""
    global _frozen
    _frozen = folder
    sys.path.insert(0, str(folder))


def source_files(source: str, frozen: Path | None = None) -> dict[str, Path]:
    """A source's files, by where each goes in a frozen folder. A package counts whole."""
    frozen = frozen or _frozen
    if source.endswith(".py"):
        place = f"plugins-{value_digest(source)[:12]}/{Path(source).name}"
        path = frozen / place if frozen and (frozen / place).exists() else Path(source).expanduser()
        if not path.is_file():
            raise UserError(f"There is no file {source}.")
        return {place: path}
    top = source.partition(".")[0]
    if not all(part.isidentifier() for part in source.split(".")):
        raise UserError(f"{source} is neither a .py file nor the name of a module.")
    nearby = [str(folder) for folder in (frozen, Path.cwd()) if folder]
    found = PathFinder.find_spec(top, nearby)
    if found is None or not found.has_location:  # a bare folder gives way to an installed package
        found = find_spec(top) or found
    if found is None or not (found.has_location or found.submodule_search_locations):
        raise UserError(f"There is no module {top}, in this folder or installed.")
    if not found.submodule_search_locations:
        return {Path(str(found.origin)).name: Path(str(found.origin))}
    return {
        f"{top}/{path.relative_to(folder).as_posix()}": path
        for folder in map(Path, found.submodule_search_locations)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(p == "__pycache__" or p[0] == "." for p in path.relative_to(folder).parts)
    }


def source_digest(source: str, frozen: Path | None = None) -> str:
    """The content of a source. Moving a file doesn't change it."""
    files = source_files(source, frozen)
    return value_digest({n.partition("/")[2]: file_digest(path) for n, path in files.items()})


def import_source(source: str) -> ModuleType:
    if not source.endswith(".py") and source in sys.modules:
        return sys.modules[source]
    files = source_files(source)
    try:
        if source.endswith(".py"):
            return _run_file(*files.values())
        for place, path in list(files.items())[:1]:
            if (root := str(path.parents[place.count("/")])) not in sys.path:
                sys.path.append(root)
        return importlib.import_module(source)
    except Exception as error:
        ours = {str(path) for path in files.values()}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in ours]
        where = f", line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
        raise UserError(
            f"Loading {source} failed{where}: {type(error).__name__}: {error}"
        ) from None


def _run_file(path: Path) -> ModuleType:
    """Named by content, and compiled afresh: cached bytecode misses an edit within the second."""
    code = path.read_bytes()
    name = f"trainworks_plugin_{path.stem}__{hashlib.sha256(code).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(code, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
