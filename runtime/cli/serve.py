"""`antiphon serve`."""

import os
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from antiphon.cli.model_arguments import runtime_arguments
from antiphon.scheduler.errors import InvalidInput
from antiphon.scheduler.limits import Limits
from antiphon.server import main
from antiphon.server.config import Config, IceServer, ServerLimits
from antiphon.server.transport.guards import is_loopback

if TYPE_CHECKING:
    from antiphon.api.backend import Backend


def serve(arguments: Namespace) -> None:
    key = os.environ.get("ANTIPHON_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.strip() == key != ""):
        raise InvalidInput("the API key must be printable ASCII, not empty, and have no space at either end")
    if not (key or is_loopback(arguments.host) or arguments.allow_unauthenticated):
        raise InvalidInput(
            f"anyone who can reach {arguments.host!r} could use the model: give --api-key, or --allow-unauthenticated"
        )
    if arguments.ray_address and not arguments.replicas:
        raise InvalidInput("--ray-address needs --replicas")
    if arguments.tls_key and not arguments.tls_cert:
        raise InvalidInput("--tls-key needs --tls-cert")
    limits, wire_limits = _limits(arguments.limit)
    config = Config(
        load=partial(load_backend, arguments.model, limits=limits, **runtime_arguments(arguments)),
        voices=tuple(arguments.voice),
        instructions=arguments.instructions,
        language=arguments.language,
        host=arguments.host,
        port=arguments.port,
        api_key=key,
        origins=tuple(origin.rstrip("/").lower() for origin in arguments.allow_origin),
        limits=wire_limits,
        workers=arguments.workers,
        tls_cert=arguments.tls_cert,
        tls_key=arguments.tls_key,
        ice_servers=tuple(map(IceServer.parse, arguments.ice_server)),
        device=arguments.device,
        replicas=arguments.replicas,
        ray_address=arguments.ray_address,
    )
    main.serve(config)


def load_backend(model: str, **arguments: Any) -> "Backend":
    """Loads the model. It runs in the engine's process, so that no other imports torch."""
    from antiphon.api.backend import Backend

    return Backend(model, **arguments)


def _limits(settings: list[str]) -> tuple[Limits, ServerLimits]:
    given: dict[type, dict[str, Any]] = {Limits: {}, ServerLimits: {}}
    owners = {field.name: kind for kind in given for field in fields(kind)}
    for name, _, text in (setting.partition("=") for setting in settings):
        if name not in owners:
            raise InvalidInput(f"there is no limit {name!r}: the limits are {', '.join(owners)}")
        try:
            given[owners[name]][name] = int(text) if text.isdecimal() else float(text)
        except ValueError:
            raise InvalidInput(f"limit {name} must be a number, as in {name}=8, not {text!r}") from None
    return Limits(**given[Limits]), ServerLimits(**given[ServerLimits])
