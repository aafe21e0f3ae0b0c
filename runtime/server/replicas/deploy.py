"""`--replicas`: deploys the app on Ray Serve, and takes it down again after a drain."""

import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from antiphon.scheduler.errors import InvalidInput, ModelError, Unsupported
from antiphon.server.config import Config
from antiphon.server.replicas.confinement import without_api_server

NAME = "antiphon"
HEALTH_SECONDS = 2  # between checks of a replica: a dead one is replaced no sooner
OBJECT_STORE_BYTES = 2**28  # by default a third of all memory, and only messages pass through it

log = logging.getLogger("antiphon")


def serve(config: Config) -> None:
    if not find_spec("ray"):
        raise Unsupported("--replicas needs Ray: pip install 'antiphon[ray]'")
    if config.device not in (None, "cpu", "cuda"):
        raise InvalidInput(f"Ray gives each replica its GPU, so --device must be cpu or cuda, not {config.device!r}")
    # A caller's new socket may reach another replica, and a session cannot move.
    config = replace(config, resumes=False, port=_port(config))
    with _cluster(config.ray_address), suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        _run(config)


def _port(config: Config) -> int:
    if config.ray_address and config.port:  # it is the head node's, which may be another machine
        return config.port
    try:
        family = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((config.host, config.port), family=family) as trial:
            return int(trial.getsockname()[1])
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {config.host} port {config.port}: {error}") from error


@contextmanager
def _cluster(address: str | None) -> Iterator[None]:
    # Ray reads these as it is imported. It would fold the log lines of similar sessions into one.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DEDUP_LOGS="0")
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps a cluster on loopback
    import ray

    if address:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise InvalidInput(f"cannot join a Ray cluster at {address}: {error}") from error
    else:
        with without_api_server():
            ray.init(
                "local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, logging_level=logging.WARNING
            )
    try:
        yield
    finally:
        ray.shutdown()


def _run(config: Config) -> None:
    from ray import serve

    from antiphon.server.replicas.replica import Replica
    from antiphon.server.replicas.router import FewestCalls

    if serve.status().proxies:  # its proxy would keep its own host, which might be public
        raise Unsupported("Ray Serve already runs on this cluster, so --host and --port cannot apply: shut it down")
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    deployment = serve.deployment(
        name=NAME,
        num_replicas=config.replicas,
        ray_actor_options=_resources(config),
        request_router_config={"request_router_class": FewestCalls},
        max_ongoing_requests=2 * config.limits.connections,  # the app must be the one to refuse: Serve would queue
        max_queued_requests=config.limits.connections,  # for when no replica is alive
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
        logging_config=quiet,
    )(serve.ingress()(Replica))
    url = f"http://{f'[{config.host}]' if ':' in config.host else config.host}:{config.port}"
    try:
        try:
            serve.start("HeadOnly", {"host": config.host, "port": config.port}, logging_config=quiet)
            log.info("listening at %s", url)
            handle = serve.run(deployment.bind(config), name=NAME)
        except RuntimeError as error:
            app = serve.status().applications.get(NAME)
            cause = (app and NAME in app.deployments and app.deployments[NAME].message) or str(error)
            raise ModelError(f"the replicas did not start: {cause.strip().splitlines()[-1]}") from error
        with suppress(KeyboardInterrupt):
            log.info("serving %s at %s (replicas: %d)", handle.broadcast("model").results()[0], url, config.replicas)
            while True:
                time.sleep(1)
        handle.broadcast("drain").results(return_exceptions=True)  # a second signal does not wait
    finally:
        if config.ray_address:  # a local cluster goes as a whole
            serve.shutdown()


def _resources(config: Config) -> dict[str, Any]:
    """Each replica's resources. Cores are shared out but not reserved, so a small machine holds every replica."""
    import ray

    assert config.replicas
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    on_gpus = config.device == "cuda" or (config.device is None and gpus > 0)
    if on_gpus and gpus < config.replicas:
        raise Unsupported(f"{config.replicas} replicas need a GPU each, and the cluster has {gpus}")
    cores = [node["CPU"] for node in nodes if node.get("GPU" if on_gpus else "CPU") and node.get("CPU")] or [1]
    threads = max(1, int(min(cores)) // math.ceil(config.replicas / len(cores)))
    return {"num_cpus": 0, "num_gpus": int(on_gpus), "runtime_env": {"env_vars": {"OMP_NUM_THREADS": str(threads)}}}
