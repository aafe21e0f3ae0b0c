"""`antiphon check`."""

import json
from argparse import Namespace
from typing import Any

from antiphon.cli.model_arguments import runtime_arguments
from antiphon.cli.progress import progress
from antiphon.model_defs.registry import find_model
from antiphon.profiling.checkup import report
from antiphon.profiling.tables import markdown
from antiphon.scheduler.errors import AntiphonError


def check(arguments: Namespace) -> None:
    find_model(arguments.model)
    with progress():
        found = report.check(arguments.model, runtime_arguments(arguments), arguments.recogniser, arguments.quick)
    print(json.dumps(found) if arguments.json else _markdown(found))
    if found["failed"]:
        raise AntiphonError(f"the check failed at the stage: {found['failed']}")


def _markdown(found: dict[str, Any]) -> str:
    pages = f", with {found['kv_cache']} pages" if found["kv_cache"] else ""
    weights = found["weights"] or "its default weights"
    blocks = [
        f"{found['model']} ({weights}) in {found['precision']}{pages}: {_verdict(found)}",
        ", ".join(f"{name} {value}" for name, value in found["machine"].items()),
        "\n".join(f"- {s['stage']}: {'pass' if s['passed'] else 'FAIL'}; {s['evidence']}" for s in found["stages"]),
    ]
    if found["ranges"]:
        blocks.append(markdown([_range_row(each) for each in found["ranges"]]))
    if found["narrow"]:
        rows = [
            {
                "Setting": each["setting"],
                "Error": "" if each["error"] is None else f"{each['error']:.1%}",
                "The call": _verdict(each),
            }
            for each in found["narrow"]
        ]
        blocks += [
            markdown(rows),
            "The error is in the last layer's values, over the first tokens of the largest cache.",
        ]
    return "\n\n".join(blocks)


def _verdict(run: dict[str, Any]) -> str:
    return f"FAIL at {run['failed']}" if run["failed"] else "pass"


def _range_row(cache: dict[str, Any]) -> dict[str, Any]:
    return {
        "Cache": cache["cache"],
        "Largest key": cache["largest_key"],
        "RMS of keys": cache["key_rms"],
        "Largest value": cache["largest_value"],
        "RMS of values": cache["value_rms"],
        "Within fp8's range": "yes" if cache["fits_fp8"] else "NO",
    }
