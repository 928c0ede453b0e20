"""Closes connections whose request stays incomplete. uvicorn itself only times out between requests."""

import asyncio
from typing import override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_TIMEOUT_S = 20
"""For all headers of a request, and between two chunks of its body."""
CHECK_INTERVAL_S = 1


class RequestTimeoutProtocol(HttpToolsProtocol):
    """Polls each connection's progress, so that a request neither starts nor cancels a timer."""

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._has_new_body = False
        self._checked_cycle = self.cycle
        self._stalled_s = 0.0
        self._check_timer = self.loop.call_later(CHECK_INTERVAL_S, self._check_progress)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    @override
    def on_body(self, body: bytes) -> None:
        self._has_new_body = True
        super().on_body(body)

    def _check_progress(self) -> None:
        has_progress = self._has_new_body or self.cycle is not self._checked_cycle
        self._has_new_body, self._checked_cycle = False, self.cycle
        # Intervals are counted, not measured, so that a blocked event loop does not count against the client.
        is_stalled = self._is_awaiting_client() and not has_progress
        self._stalled_s = self._stalled_s + CHECK_INTERVAL_S if is_stalled else 0
        if self._stalled_s >= REQUEST_TIMEOUT_S:
            self.transport.close()
        else:
            self._check_timer = self.loop.call_later(CHECK_INTERVAL_S, self._check_progress)

    def _is_awaiting_client(self) -> bool:
        """Return False while the server is busy with a request, and while the keep-alive timeout applies."""
        if self.flow.read_paused:
            return False
        if self.cycle is None or self.cycle.more_body:
            return True
        has_partial_headers = self.scope is not self.cycle.scope
        return self.cycle.response_complete and (has_partial_headers or self.timeout_keep_alive_task is None)
