"""Incomplete requests time out; idle keep-alive connections, slow uploads and slow handlers do not."""

import asyncio
from socket import create_connection

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse

from fermsense.api.middleware import timeouts
from tests.support.server import find_free_port

pytestmark = pytest.mark.anyio
TIMEOUT_S = 0.4
GET_REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST_HEADERS = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 12\r\n\r\n"


async def echo_body(scope, receive, send):
    try:
        body = await Request(scope, receive).body()
    except ClientDisconnect:
        return
    await asyncio.sleep(3 * TIMEOUT_S if scope["path"] == "/slow" else 0)
    await PlainTextResponse(body + b"END")(scope, receive, send)


@pytest.fixture
async def connection(monkeypatch):
    monkeypatch.setattr(timeouts, "REQUEST_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(timeouts, "CHECK_INTERVAL_S", TIMEOUT_S / 8)
    options = {"http": timeouts.RequestTimeoutProtocol, "lifespan": "off", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(echo_body, port=find_free_port(), timeout_keep_alive=60, **options))
    task = asyncio.create_task(server.serve())
    while not server.started:
        await asyncio.sleep(0.01)
    reader, writer = await asyncio.open_connection("127.0.0.1", server.config.port)
    yield reader, writer
    writer.close()
    server.should_exit = True
    await task


@pytest.mark.parametrize("previous_request", [b"", GET_REQUEST], ids=["first", "reused"])
@pytest.mark.parametrize("data", [b"\r\n", GET_REQUEST[:-4], POST_HEADERS, POST_HEADERS + b"half"])
async def test_incomplete_request_is_closed(connection, previous_request, data):
    reader, writer = connection
    if previous_request:
        writer.write(previous_request)
        await reader.readuntil(b"END")
    writer.write(data)
    assert await asyncio.wait_for(reader.read(), 10) == b""


@pytest.mark.slow
async def test_idle_connection_and_slow_handler_do_not_time_out(connection):
    reader, writer = connection
    for request in (GET_REQUEST, GET_REQUEST.replace(b" / ", b" /slow ")):
        writer.write(request)
        assert (await reader.readuntil(b"END")).startswith(b"HTTP/1.1 200")
        await asyncio.sleep(2 * TIMEOUT_S)


@pytest.mark.slow
async def test_progressing_upload_does_not_time_out(connection):
    reader, writer = connection
    writer.write(POST_HEADERS)
    for _ in range(12):
        await asyncio.sleep(TIMEOUT_S / 4)
        writer.write(b"x")
    assert (await reader.readuntil(b"END")).endswith(b"x" * 12 + b"END")


@pytest.mark.slow
def test_service_closes_incomplete_requests_within_30_seconds(server):
    headers = POST_HEADERS.replace(b" / ", b" /v1/models/plant/predict ")
    with (
        create_connection(("127.0.0.1", server.port), 30) as partial_body,
        create_connection(partial_body.getpeername(), 5) as partial_headers,
    ):
        partial_body.sendall(headers + b"{")
        partial_headers.sendall(headers[:-4])
        assert (partial_body.recv(1), partial_headers.recv(1)) == (b"", b"")
