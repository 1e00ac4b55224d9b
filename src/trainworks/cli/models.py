"""How a command names a model."""

from pathlib import Path

from trainworks.errors import UserError

MODEL_HELP = "a stage of an earlier run (such as sft), a Hugging Face folder or a hub id"


def locate(name: str | None, run: str | None = None) -> str:
    """A folder or a hub id. With no name: the last model that the latest run trained."""
    from trainworks.config.root import TRAINING
    from trainworks.store.artifacts import Store
    from trainworks.store.runs import RunRecord, find_run, run_ids

    if name is not None:
        for folder in (Path(name), Path(name, "model")):  # a stage's folder will do too
            if run is None and (folder / "config.json").is_file():
                return str(folder)
        if name not in TRAINING:
            if run is not None:
                raise UserError(f"With --run, name one of its stages: {', '.join(TRAINING)}.")
            return name
    store = Store.default()
    records = [find_run(store, run)] if run else [RunRecord.load(store, r) for r in run_ids(store)]
    for record in sorted(records, key=lambda record: -record.created):
        made = record.artifacts(store)
        for stage in [name] if name else reversed(TRAINING):
            if stage in made:
                return str(made[stage].path / "model")
    raise UserError(
        f"No run in {store.home} has finished {name or 'a training stage'}. "
        "Name a folder or a hub id, or train one with `trainworks run`."
    )
