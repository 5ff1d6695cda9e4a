"""An S3 mock on loopback, which fails when it is told to."""

import logging
import os
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import s3fs
from moto.moto_api._internal.models import moto_api_backend
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

ERRORS = {"500": (500, "InternalError"), "503": (503, "ServiceUnavailable"), "403": (403, "AccessDenied")}


class Bucket:
    """`fault(request)` gives None, a key of `ERRORS`, "cut" for half an answer, or "lost" for a deed but no answer."""

    def __init__(self):
        self.fault, self.faults = lambda request: None, Counter()
        self._moto = DomainDispatcherApplication(create_backend_app)

    @Request.application
    def __call__(self, request):
        fault = self.fault(request)
        self.faults[fault] += 1
        if fault in ERRORS:
            request.get_data()
        else:
            answer = Response.from_app(self._moto, request.environ, buffered=True)
            if fault == "cut":
                answer.response = [answer.data[: len(answer.data) // 2]]
            if fault != "lost":
                return answer
        status, code = ERRORS.get(fault, ERRORS["500"])
        return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


@contextmanager
def bucket():
    """Serves s3://bucket. The client gets its keys from here alone, and so asks no cloud's metadata address."""
    served = Bucket()
    server = make_server("127.0.0.1", 0, served, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    own = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",  # so that it is Jitney that tries again
        "no_proxy": "127.0.0.1",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    }
    try:
        with mock.patch.dict(os.environ, others | own, clear=True):
            s3fs.S3FileSystem.clear_instance_cache()
            served.fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            served.fs.mkdir("bucket")
            yield served
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()
        moto_api_backend.reset()
