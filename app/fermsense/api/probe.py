"""The container's health check: exits with status 0 if the local service is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

TIMEOUT_S = 4


def is_ready() -> bool:
    """Return whether `/readyz` responds with 200 on the loopback address."""
    connection = _create_connection()
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except OSError:
        return False


def _create_connection() -> HTTPConnection:
    port = int(os.environ.get("FERMSENSE_PORT") or 8000)
    if not os.environ.get("FERMSENSE_TLS_CERT"):
        return HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    # The certificate is issued for the external host name, and the request contains no secret.
    unverified_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified_context.check_hostname = False
    unverified_context.verify_mode = ssl.CERT_NONE
    return HTTPSConnection("127.0.0.1", port, timeout=TIMEOUT_S, context=unverified_context)


if __name__ == "__main__":
    sys.exit(0 if is_ready() else "The service is not ready.")
