"""An inspector on a real socket, for browsers and proxies."""

import socket
import threading
import time
import uuid

import uvicorn

from tellwhy._internal import Evidence, RequestRecord, judge
from tellwhy_services.inspector.app import create_app
from tellwhy_services.settings import Settings
from tellwhy_services.store.requests import add_requests
from tests.support.gateway import add_account


class Desk:
    """An inspector in this process, on a store that the test fills."""

    def __init__(self, store, **config):
        self.store = store
        self.settings = Settings(
            connections=[{"name": "main", "base_url": "http://127.0.0.1:1"}], **config
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = create_app(self.settings, store)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def account(self, name):
        return add_account(self.settings, self.store, name)[0].id

    def record(self, ages, code, **fields):
        now = time.time()
        if code:
            stated = {name: fields.pop(name, None) for name in ("cause", "reason")}
            fields |= RequestRecord.verdict_fields(judge(Evidence("service", code=code, **stated)))
        records = [RequestRecord(str(uuid.uuid4()), now - age, **fields) for age in ages]
        with self.store.write() as db:
            add_requests(db, records)
        return [record.id for record in records]
