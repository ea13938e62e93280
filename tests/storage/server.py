"""moto's S3 server on loopback, which can be made slow, absent or unwelcoming."""

import logging
import os
import threading
import time
from urllib.parse import parse_qsl

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


def use_endpoint(endpoint):
    """Point this process at the server, with dummy credentials and no look-up of any others."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="dummy-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []  # each one's method, path and range
        self.answer = lambda method, path: None  # may give a status and an error code instead of moto's answer
        self.denies = lambda method, key, query, request: False  # stands for a policy
        self.delay = 0.0
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def _serve(self, request, respond):
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"], request.get("HTTP_RANGE")))
        time.sleep(self.delay)
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        query = dict(parse_qsl(request["QUERY_STRING"], keep_blank_values=True))
        is_denied = self.denies(method, path[1:].partition("/")[2], query, request)
        if not (refusal := (403, "AccessDenied") if is_denied else self.answer(method, path)):
            return self._moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))  # or the client may see a reset instead
        respond(f"{refusal[0]} No", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{refusal[1]}</Code><Message>no</Message></Error>".encode()]
