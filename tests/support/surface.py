"""All that a user's program can depend on, as a line for each fact. Run it to print them for released_surface.txt."""

import argparse
import dataclasses
import enum
import inspect
import io
import json
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

from serving import tiny

import antiphon
from antiphon.cli import _parser, main
from antiphon.server.app import make_app

PROTOCOLS = {"__iter__", "__next__", "__aiter__", "__anext__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def python():
    for name in antiphon.__all__:
        kind = getattr(antiphon, name)
        bases = [
            base for base in kind.__mro__[1:] if base.__name__ in antiphon.__all__ or base.__module__ == "builtins"
        ]
        yield from (f"{name} is a {base.__name__}" for base in bases if base is not object)
        if issubclass(kind, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
            continue
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        for member, value in inspect.getmembers(kind, lambda each: inspect.isfunction(each) or type(each) is property):
            constructor = member == "__init__" and kind is not antiphon.Session  # which only `Runtime.open` makes
            if constructor or member in PROTOCOLS or not member.startswith("_"):
                yield from _signature(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def _signature(name, function):
    """Its last line changes if a required parameter is added."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for place, each in enumerate(named):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name} takes {each.name}{default}" + ("" if each.kind is each.KEYWORD_ONLY else f" at {place}")
    required = ", ".join(each.name for each in named if each.default is each.empty)
    yield f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}({required})"


def commands(parser=None, name="antiphon"):
    actions = (parser or _parser())._actions
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from commands(inner, f"{name} {command}")
        elif not isinstance(action, argparse._HelpAction):
            default = "" if action.default in (None, argparse.SUPPRESS) else f" (default {action.default!r})"
            for flag in action.option_strings or [action.metavar]:
                yield f"{name} {flag}{default}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or ())
    required = [(each.option_strings or [each.metavar])[-1] for each in actions if each.required]
    yield f"{name} needs {', '.join(filter(None, required)) or 'nothing'}"


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        generated = ["--weights", "tiny", "--device", "cpu", "-o"]
        for command, flags in {
            "doctor": [],
            "say": ["Hello.", *generated, f"{folder}/say.wav"],
            "talk": ["--text", "Hello.", *generated, f"{folder}/talk.wav"],
            "plan": ["--model", "piper", "--seconds", "1"],
            "bench capacity": ["--seconds", "1", "--most", "1", *generated, folder],
        }.items():
            with redirect_stdout(io.StringIO()) as printed:
                assert main([*command.split(), *flags, "--json"]) == 0
            yield from _keys(f"antiphon {command} --json: ", json.loads(printed.getvalue()))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key != "kernels":  # whose keys are data
                yield from _keys(f"{path}.{key}", item)


def server():
    for route in make_app(SimpleNamespace(config=SimpleNamespace(origins=[]))).routes:
        for method in getattr(route, "methods", None) or [type(route).__name__]:
            yield f"{method} {route.path}"
    with tiny("piper") as running:
        for path in ("/health", "/v1/models"):
            yield from _keys(f"GET {path}: ", running.http.get(path).json())
        metrics = re.findall(r"^# TYPE (antiphon_(?!engine_process)\S+ \w+)", running.http.get("/metrics").text, re.M)
    yield from (f"metric {metric}" for metric in metrics)


def environment():
    for file in (file for folder in Path(antiphon.__file__).parent.glob("*") for file in (folder, *folder.rglob("*"))):
        if file.suffix == ".py":
            yield from (f"${name}" for name in re.findall(r'environ\.get\("(ANTIPHON_\w+)"', file.read_text()))


def surface():
    return {line for part in (python, commands, json_keys, server, environment) for line in part()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
