"""`antiphon doctor` and `antiphon bench`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import torch

from antiphon.cli.model_arguments import parse_weights
from antiphon.cli.progress import progress
from antiphon.engine.devices import choose_device, describe
from antiphon.profiling.tables import Row, markdown
from antiphon.scheduler.errors import AntiphonError, Unsupported


def doctor(arguments: Namespace) -> None:
    facts = describe(choose_device(arguments.device))
    if arguments.json:
        print(json.dumps(facts))
        return
    kernels = facts.pop("kernels")
    print(*(f"{name:<20}{value}" for name, value in facts.items()), "kernels", sep="\n")
    print(*(f"  {name:<{max(map(len, kernels)) + 2}}{backend}" for name, backend in kernels.items()), sep="\n")


def bench(arguments: Namespace) -> None:
    device = choose_device(arguments.device)
    with _measuring():
        rows = import_module(f"antiphon.profiling.benchmarks.{arguments.module}").run(device)
    _print(arguments, device, rows)


def soak(arguments: Namespace) -> None:
    from antiphon.profiling.benchmarks.soak import run

    device = choose_device(arguments.device)
    with _measuring():
        rows = run(arguments.model, str(device), arguments.seconds, arguments.webrtc)
    _print(arguments, device, rows)
    if not all(row["passed"] for row in rows):
        raise AntiphonError("the server did not pass the soak")


def _print(arguments: Namespace, device: torch.device, rows: list[Row]) -> None:
    machine = describe(device)
    if arguments.json:
        print(json.dumps({"benchmark": arguments.benchmark, "machine": machine, "rows": rows}))
    else:
        print(f"{machine['device']}, torch {machine['torch']}\n\n{markdown(rows)}")


def seed_tts(arguments: Namespace) -> None:
    from antiphon.profiling.benchmarks.seed_tts.main import Flags, as_text, run

    device, output = choose_device(arguments.device), Path(arguments.output)
    arguments.weights = parse_weights(arguments.weights)
    settings = Flags(**{field.name: getattr(arguments, field.name) for field in fields(Flags)})
    with _measuring():
        measured = run(Path(arguments.path), output, device, settings, arguments.api_key)
    machine = describe(device)
    report = {"benchmark": arguments.benchmark, "machine": machine, **measured}
    (output / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    print(
        json.dumps(report) if arguments.json else f"{machine['device']}, torch {machine['torch']}\n\n{as_text(report)}"
    )
    print(f"wrote the audio and report.json to {output}", file=sys.stderr)
    if failed := [row for row in measured["rows"] if row["failure"]]:
        first = f"{failed[0]['name']}: {failed[0]['failure']}"
        raise AntiphonError(f"{len(failed)} of {len(measured['rows'])} targets failed; the first is {first}")


@contextmanager
def _measuring() -> Iterator[None]:
    try:
        with progress():
            yield
    except ModuleNotFoundError as error:
        if "make references" in str(error):
            raise Unsupported(str(error)) from error
        raise Unsupported(f"this benchmark needs {error.name}: install antiphon with its `bench` extra") from error
