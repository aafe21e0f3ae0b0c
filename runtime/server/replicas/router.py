"""Chooses the replica for each call. It runs in Ray Serve's proxy, of which there is one, so its counts are exact."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica


class FewestCalls(RequestRouter):  # type: ignore[misc]
    """Routes a call to the replica with the fewest. Serve's own router uses counts that lag, so a burst can pile up.

    When the emptiest replica is full, all are, and its app refuses the call in the protocol's own words.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._calls: dict[str, tuple[ReplicaID, PendingRequest]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        request_id = pending_request.metadata.internal_request_id
        # Serve never reports the end of a request whose client left while it was being placed.
        self._calls = {key: call for key, call in self._calls.items() if not call[1].future.cancelled()}
        silent, _ = self._calls.pop(request_id, (None, None))  # asked again: the last choice did not answer in time
        counts = Counter(replica_id for replica_id, _ in self._calls.values())
        chosen = min(candidate_replicas, key=lambda each: (each.replica_id == silent, counts[each.replica_id]))
        self._calls[request_id] = chosen.replica_id, pending_request
        pending_request.routing_context.should_backoff = True
        return [[chosen]]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if (call := self._calls.get(internal_request_id)) and call[0] == replica_id:
            del self._calls[internal_request_id]
