"""What the routes of one worker process share."""

from typing import Any

from antiphon.server.config import Config
from antiphon.server.engine.client import EngineClient
from antiphon.server.ledger import Ledger
from antiphon.server.metrics import Metrics
from antiphon.server.peers import Peers
from antiphon.server.worker_interface import SupervisorRequests


class Worker:
    """One worker's settings, its handles on the other processes, and the calls that a later request may name."""

    def __init__(self, config: Config, peers: Peers, supervisor: SupervisorRequests) -> None:
        self.config, self.peers, self.supervisor = config, peers, supervisor
        self.metrics = Metrics()
        self.engine = EngineClient(self.metrics)
        self.ledger = Ledger(config.limits.client_bytes, peers.held_bytes)
        self.resumable: dict[str, Any] = {}  # duplex calls, by id
        self.calls: dict[str, Any] = {}  # WebRTC calls, by id
        self.uncollected_calls = 0  # WebRTC calls that have ended. aiortc leaves 0.6 MB of each in reference cycles
        self.metrics.client_bytes.set_function(lambda: peers.held_bytes.own)
