"""What is stored of received text, and the removal of what an earlier release stored."""

import json
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from tellwhy_services.settings import Settings
from tellwhy_services.store import content_removal, open_store, schema
from tellwhy_services.store.content import ContentFilter
from tellwhy_services.store.writes import insert_new
from tests.support.otlp import Trace, export_request, log_record
from tests.support.processes import eventually

RELEASE = Path(__file__).parents[2] / "release" / "fixtures" / "234a4a4"
DIARY = "my diary says zucchini"
MARK = "[22 characters left out]"
INGEST = {"keep_attributes": ["app.note.*"], "account_attributes": ["tenant"]}
KEPT = {
    "http.route": "/reports/{id} (all)",
    "exception.message": "The model is overloaded.",
    "app.note.shift": "Late shift, second floor",
    "tenant": "Acme Widgets Ltd",
    "app.plan": "pro-2026",
    "app.tags": ["eu", "beta"],
    "app.rows": 7,
    "app.ratio": 0.5,
    "app.cached": True,
    "llm.None.usage": {"input_tokens": 5},
    "url.query": "page=2&sort=name&ids=1,2&next=%2Fhome",
    "app.billing_plan": "Pro (annual)",
    "app.renews": "2026-03-01T10:00:00+00:00",
    "db.statement": 'SELECT "u"."id" FROM u WHERE plan = \'pro\' AND age > %s',
    "http.request.header.accept": ["text/html, */*;q=0.8"],
    "messaging.kafka.consumer.group": "billing workers (eu)",
    "k8s.pod.label.owner": "Team Rocket and friends",
    "thread.name": "Thread-3 (process_request_thread)",
}
REPLACED = {
    "llm.None.output": (DIARY, MARK),
    "llm.gemini.candidates": (DIARY, MARK),
    "never.heard.of": (DIARY, MARK),
    "db.query.text": (DIARY, MARK),
    "error.code": (DIARY, MARK),
    "agent.plan": (DIARY, MARK),
    "thread.title": (DIARY, MARK),
    "tellwhy.prompt": (DIARY, MARK),
    "messaging.message.body": (DIARY, MARK),
    "in.chinese": ("我的日记", "[4 characters left out]"),
    "llm.None.instructions": ("zucchini", "[8 characters left out]"),
    "ai.documents": (["zucchini"], "[12 characters left out]"),
    "process.command_args": (["-p", "zucchini"], "[18 characters left out]"),
    "app.steps": (["plan", DIARY], ["plan", MARK]),
    "app.state": ({"step": 2, "error": DIARY}, {"step": 2, "error": MARK}),
    "app.token_ids": (list(range(20)), "[20 items left out]"),
    "url.full": (
        "https://shop.example/ask?page=2&q=my+diary+says+zucchini",
        f"https://shop.example/ask?page=2&q={MARK}",
    ),
    "llm.invocation_parameters": (
        json.dumps({"model": "m", "top_p": 0.5, "prediction": {"id": "zucchini"}, "stop": DIARY}),
        json.dumps(
            {"model": "m", "top_p": 0.5, "prediction": "[18 characters left out]", "stop": MARK}
        ),
    ),
}
SENT = KEPT | {name: sent for name, (sent, _) in REPLACED.items()}
STORED = KEPT | {name: stored for name, (_, stored) in REPLACED.items()}


def rows(store, table):
    with store.read() as db:
        return [row._asdict() for row in db.execute(select(table).order_by(table.c.seq))]


def test_only_known_names_keep_their_text_wherever_they_stand(configured):
    inspector, span = configured(ingest=INGEST), Trace().server(200, SENT)
    span["events"] = [{"name": "step", "attributes": span["attributes"]}]
    span["links"] = [{"attributes": span["attributes"]}]
    named = log_record({"said": DIARY, "turn": 3}, event_name="agent.turn")
    request = export_request(span, log_record("Sent the report.", SENT), named)
    request["resourceSpans"][0]["resource"]["attributes"] += span["attributes"]
    inspector.load(request)
    (stored,), (line, event) = (
        rows(inspector.store, schema.spans),
        rows(inspector.store, schema.logs),
    )
    for place in (stored, *stored["events"], *stored["links"], line):
        assert {name: place["attributes"][name] for name in SENT} == STORED
    assert {name: stored["resource"][name] for name in SENT} == STORED
    assert line["message"] == "Sent the report."
    assert json.loads(event["message"]) == {"said": MARK, "turn": 3}


@pytest.mark.parametrize(
    ("statement", "stored"),
    [
        ("select id from chats where title like '%trip%' limit 5", ...),
        ("SELECT 1 /*controller='chat',route='%5Eask'*/", ...),
        ("-- name: GetUser :one\nSELECT a FROM b WHERE c = $1 AND d = $2", ...),
        ('{"find":"users","filter":{"plan":"?"}}', ...),
        ("query Me($id: ID!) { user(id: $id) { name } }", ...),
        ("SET ? ? ? ?", ...),
        ("set session:{42} [3 other arguments]", ...),
        (f"INSERT INTO chats VALUES (7, 'user', '{DIARY}')", None),
        (f'UPDATE chats SET said = "{DIARY}" WHERE id = 7', None),
        (f"INSERT INTO chats VALUES ($a${DIARY}$a$) /*{DIARY}*/ --{DIARY}", None),
        (f"INSERT INTO chats VALUES ('{DIARY}", None),
        (f'{{"query":{{"match":{{"said":"{DIARY}"}}}}}}', None),
        (f"RPUSH chat:7 {DIARY}", None),
        (f"CALL a('C:\\', '{DIARY}')", "CALL a('[31 characters left out]"),
        (f'mutation {{ ask(q: """{DIARY}""") }}', 'mutation { ask(q: "[30 characters left out]'),
        (f"Select the best from {DIARY}", "[43 characters left out]"),
    ],
)
def test_a_statement_loses_only_the_text_among_its_values(statement, stored):
    content = ContentFilter(Settings().ingest)
    stored = statement if stored is ... else stored or statement.replace(DIARY, MARK)
    assert [content.value("db.statement", one) for one in (statement, stored)] == [stored] * 2


def test_a_lines_message_is_kept_and_its_fields_are_filtered(inspector):
    inspector.send(
        log_record("Request finished in 3 ms", event_name="RequestFinished"),
        log_record({"msg": "Asked the model.", "said": DIARY}),
        log_record(DIARY, event_name="chat.prompt"),
    )
    assert [row["message"] for row in rows(inspector.store, schema.logs)] == [
        "Request finished in 3 ms",
        json.dumps({"msg": "Asked the model.", "said": MARK}),
        MARK,
    ]


def test_filtering_twice_changes_nothing():
    assert ContentFilter(Settings(ingest=INGEST).ingest)(STORED) == STORED


def test_what_is_kept_is_still_scrubbed_and_loses_its_colour_codes(configured):
    inspector, key = configured(ingest=INGEST), "sk-" + "a1B2c3D4" * 6
    text = f"\x1b[1;31mKey limit exceeded\x1b[0m for ann@example.com, {key[:9]}\x1b[0m{key[9:]}"
    trace = Trace()
    server = trace.server(502, {"app.note.key": text})
    inspector.send(server, trace.call(server, 403, raised=("Error", text)) | {"name": text})
    clean = "Key limit exceeded for [redacted], [redacted]"
    stored, call = rows(inspector.store, schema.spans)
    assert stored["attributes"]["app.note.key"] == call["name"] == clean
    assert inspector.records()[0].detail == f"status 403: {clean}"


@pytest.fixture
def as_the_release_did(store):
    """Stores spans and a log line with the rows of release 0.1, which had no `filtered`."""

    def write(count=1, *, own=False):
        events = [{"name": "step", "time": 1.0, "attributes": SENT}]
        span = {"own": own, "failed": False, "name": "POST", "kind": "server", "time": 1.0}
        span |= {"duration_s": 1.0, "status": "unset", "status_message": "It broke."}
        span |= {"attributes": SENT, "resource": SENT, "events": events, "trace_id": Trace().id}
        line = {"digest": Trace().id, "time": 1.0, "own": own, "level": "INFO"}
        line["message"] = json.dumps({"msg": "Sent.", "said": DIARY})
        with store.write() as db:
            insert_new(db, schema.spans, [span | {"span_id": f"{n:016x}"} for n in range(count)])
            insert_new(db, schema.logs, [line | {"attributes": SENT}])

    return write


def test_stored_content_is_removed_and_nothing_else(store, as_the_release_did, monkeypatch):
    monkeypatch.setattr(content_removal, "_INTERVAL_S", 0.01)
    monkeypatch.setattr(content_removal, "_ROWS_PER_TRANSACTION", 2)
    as_the_release_did(own=True)
    as_the_release_did(5)
    stop = threading.Event()
    job = threading.Thread(target=content_removal.job(Settings(ingest=INGEST), store), args=(stop,))
    own, before, *_ = rows(store, schema.spans)
    job.start()
    try:
        eventually(lambda: rows(store, schema.logs)[-1]["attributes"] == STORED)
        # An old replica goes on writing.
        as_the_release_did()
        for table in (schema.spans, schema.logs):
            eventually(lambda table=table: "zucchini" not in str(rows(store, table)[1:]))
    finally:
        stop.set()
        job.join()
    events = [before["events"][0] | {"attributes": STORED}]
    cleaned = before | {"attributes": STORED, "resource": STORED, "events": events}
    assert rows(store, schema.spans)[:2] == [own, cleaned]


def test_a_small_store_is_clean_on_disk_once_it_has_been_opened(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tellwhy.db")) as db:
        db.executescript((RELEASE / "sqlite.sql").read_text(encoding="utf-8"))
        leaked = db.execute("UPDATE spans SET attributes = ? WHERE NOT own", [json.dumps(SENT)])
        assert leaked.rowcount
        db.commit()
    with open_store(Settings(data_dir=tmp_path, ingest=INGEST)) as store:
        received = [row for row in rows(store, schema.spans) if not row["own"]]
        assert [row["attributes"] for row in received] == [STORED] * leaked.rowcount
        assert b"zucchini" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())
