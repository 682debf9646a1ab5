"""Requests put into a store as the gateway would."""

import uuid

from tellwhy._internal import Evidence, RequestRecord, judge
from tellwhy_services.store.recorder import Recorder


def record_request(store, at, code=None, **fields):
    if code and "fault" not in fields:
        verdict = judge(Evidence("service", code=code, reason=fields.get("reason")))
        fields = {"fault": verdict.fault, "lasting": verdict.lasting} | fields
    record = RequestRecord(fields.pop("id", str(uuid.uuid4())), at, code=code, **fields)
    recorder = Recorder(store)
    recorder.add_request(record)
    assert recorder.write_waiting()
    return record.id
