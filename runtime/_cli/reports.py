"""`antiphon doctor` and `antiphon bench`."""

import json
from argparse import Namespace
from importlib import import_module

from antiphon._cli.progress import progress
from antiphon._devices import choose_device, describe
from antiphon.scheduler.errors import Unsupported

_BENCHMARKS = {"voice": "voice_bench", "host": "host_bench", "kernels": "kernel_bench"}


def doctor(arguments: Namespace) -> None:
    facts = describe(choose_device(arguments.device))
    if arguments.json:
        print(json.dumps(facts))
        return
    kernels = facts.pop("kernels")
    print(*(f"{name:<20}{value}" for name, value in facts.items()), "kernels", sep="\n")
    print(*(f"  {name:<18}{backend}" for name, backend in kernels.items()), sep="\n")


def bench(arguments: Namespace) -> None:
    from antiphon.profiling.tables import markdown

    device = choose_device(arguments.device)
    try:
        with progress():
            rows = import_module(f"antiphon.profiling.{_BENCHMARKS[arguments.benchmark]}").run(device)
    except ModuleNotFoundError as error:
        raise Unsupported(f"this benchmark needs {error.name}: install antiphon with its `bench` extra") from error
    machine = describe(device)
    if arguments.json:
        print(json.dumps({"benchmark": arguments.benchmark, "machine": machine, "rows": rows}))
    else:
        print(f"{machine['device']}, torch {machine['torch']}\n\n{markdown(rows)}")
