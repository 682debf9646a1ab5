"""Requests put into a store as the gateway would."""

import uuid

from tellwhy_services.store.recorder import Recorder
from tellwhy_services.store.records import RequestRecord


def record_request(store, at, code=None, **fields):
    record = RequestRecord(str(uuid.uuid4()), at, code=code, **fields)
    recorder = Recorder(store)
    recorder.add_request(record)
    assert recorder.write_waiting()
    return record.id
