"""Requests put into a store as the gateway would."""

import uuid

from tellwhy._internal import RequestRecord
from tellwhy_services.store.recorder import Recorder


def record_request(store, at, code=None, **fields):
    record = RequestRecord(fields.pop("id", str(uuid.uuid4())), at, code=code, **fields)
    recorder = Recorder(store)
    recorder.add_request(record)
    assert recorder.write_waiting()
    return record.id
