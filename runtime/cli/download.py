"""`antiphon download`."""

import json
import sys
from argparse import Namespace

import torch

from antiphon.api.backend import check_options, check_sources
from antiphon.cli.model_arguments import parse_options, parse_weights
from antiphon.cli.progress import progress
from antiphon.model_defs.base.memory import Memory
from antiphon.model_defs.base.model import Precision, Setup, computing_on
from antiphon.model_defs.loading.checkpoint import noting_files
from antiphon.model_defs.registry import find_model
from antiphon.scheduler.errors import Unsupported
from antiphon.scheduler.limits import Limits


def download(arguments: Namespace) -> None:
    """Builds the model on meta tensors. That opens exactly the files that a run does, and checks their tensors."""
    kind, meta = find_model(arguments.model), torch.device("meta")
    if arguments.voice and (kind.clones or not kind.takes("voice")):
        raise Unsupported(f"{arguments.model} has no voices to download apart from its checkpoint")
    with progress(), noting_files() as files, computing_on(meta):
        weights, options = (
            check_sources(parse_weights(arguments.weights)),
            check_options(kind, parse_options(arguments)),
        )
        model = kind(Setup(weights, Precision.FLOAT32, Limits(sessions=1), Memory(1, meta), options))
        for voice in arguments.voice:
            model.plan(kind.settings_type.where_declared(voice=voice))
    sizes = {str(path): path.stat().st_size for path in files}
    if arguments.json:
        print(json.dumps({"model": arguments.model, "files": sizes}))
        return
    for path, size in sizes.items():
        print(f"{size / 1e6:10,.1f} MB  {path}")
    total = f"{len(sizes)} files, {sum(sizes.values()) / 1e9:.2f} GB"
    print(f"{arguments.model} has all that it needs to run offline: {total}", file=sys.stderr)
