"""`torchrun -m trainworks.train RUN.json`: train from prepared shards, with the engine alone."""

import argparse
import logging
import os
from pathlib import Path

from trainworks.errors import Interrupted, UserError
from trainworks.parallel.world import join
from trainworks.train.interrupt import stop_requests
from trainworks.train.loop import Trainer
from trainworks.train.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainworks.train", description=__doc__)
    parser.add_argument("run", type=Path, help="a file written by Run.save")
    rank = int(os.environ.get("RANK", 0))
    # The leading rank tells of progress. The others speak only of trouble, and say who they are.
    prefix, level = (f"rank {rank}: ", logging.WARNING) if rank else ("", logging.INFO)
    logging.basicConfig(level=level, format=f"{prefix}%(message)s")
    try:
        run = Run.load(parser.parse_args().run)
        with stop_requests() as stop_requested, join(run.plan.device) as world:
            Trainer(run, world).train(stop_requested)
    except (UserError, Interrupted) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
