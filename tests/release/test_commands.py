"""Scripts and config files that follow the manual of release 234a4a4 still work."""

import json
import shlex

import click
import pytest

from tests.release.scenario import SOURCE, Deployment, root_command

STATUSES = ("none", "pending", "active", "trialing", "past_due", "cancelled")
CODES = """allowance_exhausted key_invalid subscription_inactive rate_limited upstream_unavailable
    bad_request"""
FORMATS = ("text", "json", "sarif", "github")
PLAN = "--limit-usd 2.5 --connection main --upstream-key-env VAR"
COMMON = "--json --config tellwhy.toml"
# Between them, these lines use the commands and flags that its manual and its `--help` show.
COMMAND_LINES = [
    "--config tellwhy.toml demo --serve",
    "init --base-url https://provider.example/v1 --api-key-env VAR --config new.toml",
    *(
        f"serve --only {part} --workers 2 --config tellwhy.toml"
        for part in ("gateway", "inspector")
    ),
    "accounts --config tellwhy.toml list",
    *(f"accounts add Ann --status {status} {PLAN} {COMMON}" for status in STATUSES),
    *(f"accounts set Ann --name Bo --status {status} {PLAN} {COMMON}" for status in STATUSES),
    "accounts set Ann --no-limit --no-upstream-key",
    "accounts add Ann --id cus_1042 --rate-limit 60/minute",
    "accounts set Ann --no-rate-limit",
    "accounts import a.json --dry-run",
    "init --in-front-of http://127.0.0.1:4000",
    "init --only inspector",
    "failures --code cancelled --service litellm --since 10:00 --until 10:30",
    "unrecognised --since 7d",
    "diagnose --replay --since 7d",
    "worker run a.json --out out.jsonl --retry-failed",
    "lint --extend-select TW010 --statistics",
    f"accounts list {COMMON}",
    f"accounts remove Ann {COMMON}",
    f"accounts rotate Ann {COMMON}",
    f"doctor {COMMON}",
    f"store --config tellwhy.toml backup copy.db {COMMON}",
    f"store copy --to-env VAR {COMMON}",
    f"store rotate-secret {COMMON}",
    f"explain a pasted sentence {COMMON}",
    *(f"failures --code {code}" for code in CODES.split()),
    f"failures --account Ann --connection main --model small --since 2h --limit 5 {COMMON}",
    f"dark --for 15m {COMMON}",
    f"connections {COMMON}",
    f"connections reset main {COMMON}",
    f"diagnose 403 Key limit exceeded {COMMON}",
    "diagnose --file a.json",
    f"import a.json a.json {COMMON}",
    f"events --follow --event account_dark --account Ann --since 2h --after 1 --limit 5 {COMMON}",
    "events -f",
    f"events schema account_dark --import json {COMMON}",
    f"sinks {COMMON}",
    f"sinks replay file --since 2h --until 1h {COMMON}",
    *(f"sinks {action} file {COMMON}" for action in ("resume", "skip", "test")),
    "worker ask Hello --stream --model small --timeout 90s --json",
    "worker run a.json --out out.jsonl --concurrency 2 --model small --timeout 90s --json",
    "health --clear --json",
    "hook install --settings settings.json --json",
    "hook session-start --home .",
    *(f"{check} --output-format {form}" for check in ("lint", "audit") for form in FORMATS),
    f"lint . a.json --select TW001 --ignore TW002 --baseline a.json --write-baseline {COMMON}",
    "lint --force-exclude --cache-dir cache --no-cache",
    f"audit a.json a.json --since 2h {COMMON}",
]
EVERY_KEY = """
data_dir = "data"
redis_url_env = "REDIS_URL"

[product]
name = "Acme"
dashboard_url = "https://acme.example/dashboard"
support_url = "mailto:help@acme.example"

[catalogue]
allowance_exhausted = { message = "{product}[: {amount}] is spent.", action = "Upgrade." }
allowance_daily.message = "A day's[ {amount}] is spent."
allowance_weekly.message = "A week's[ {amount}] is spent."
allowance_trial.message = "The trial's[ {amount}] is spent."
key_invalid.url = "https://acme.example/dashboard"
subscription_past_due.action = "Pay."
subscription_cancelled.action = "Come back."
subscription_inactive.action = "Subscribe."
rate_limited.action = "Wait[ {wait}]."
upstream_unavailable.action = "Try later."
upstream_refused.action = "Tell us."
too_large.message = "Too large[: {tokens} of {limit}]."
context_too_long.message = "The prompt is too long[: {tokens} of {limit}]."
unparseable.message = "Unreadable[: {problem}]."
invalid_parameter.message = "Wrong[: {parameter}]."
unknown_model.action = "Choose another."
content_refused.action = "Rephrase."
unknown_response.action = "Check the id."
unknown_route.action = "Check the path."
bad_request.action = "Check it."

[gateway]
listen = "127.0.0.1:8787"
rate_limit = "10 per 5 s"
timeout_s = 60
fold_message = "always"
max_requests = 100
client_timeout_s = 10
grace_s = 5
store_spans = false
drain_s = 1
quote_request_errors = true
cors_origins = ["*"]

[[connections]]
name = "main"
base_url = "https://provider.example/v1"
api_key_env = "SHARED_KEY"
models = ["small-*"]
shared_balance = true
propagate = true
auth = "x-api-key"
protocols = ["chat", "embeddings", "responses", "messages"]
headers = { x-team = "a" }
headers_env = { x-token = "OWN_KEY" }
forward_keys = true
router = true

[ingest]
request_id_attributes = ["acme.request"]
account_attributes = ["acme.customer"]
ignored_routes = ["/probe"]

[[diagnosis.rules]]
name = "wallet"
reason = "no_balance"
statuses = [418]
codes = ["empty_wallet", 7]
says = ["wallet is empty"]
unless = ["for now"]
scope = "balance"

[inspector]
listen = "127.0.0.1:4318"
allowed_hosts = ["inspector.acme.example"]
read_token_env = "READ"
ingest_token_env = "INGEST"
admin_token_env = "ADMIN"

[alerts]
dark_after = "10m"
recovered_after = "1m"

[analytics]
sinks = [
    { type = "webhook", url = "https://acme.example/hook", secret_env = "HOOK", concurrency = 2 },
    { type = "posthog", url = "https://posthog.example", secret_env = "TOKEN" },
    { type = "slack", url_env = "SLACK", events = ["account_dark"] },
    { type = "jsonl", path = "events.jsonl", name = "file" },
]

[retention]
successes = "1d"
failures = "2d"
events = "3d"
max_size = "1GB"

[lint]
select = ["TW001", "ACME001"]
ignore = ["TW009"]
exclude = ["build"]
extend_exclude = ["home"]
per_file_ignores = { "tests/*" = ["TW001"] }
src = ["."]
approved_links = ["https://acme.example/dashboard"]
envelope_helpers = ["problem_response"]
redactors = ["shorten"]
boundaries = [{ from = ["app.py"], forbid = ["other.py"] }]
custom = [{ code = "ACME001", pattern = "relay", paths = ["app.py"], count = 2, message = "Two." }]
"""
SINK_NAMES = ["webhook-171886", "posthog-534a30", "slack-2cfe01", "file"]
RULES = {
    "TW001": "no-502",
    "TW002": "raw-error-response",
    "TW003": "tier-import",
    "TW004": "secret-in-telemetry",
    "TW005": "upstream-detail-leak",
    "TW006": "serialized-error",
    "TW007": "unapproved-link",
    "TW008": "log-and-raise",
    "TW009": "swallowed-error",
    "TW101": "unexplained-ignore",
    "TW102": "unused-ignore",
    "TW103": "dead-guard",
    "TW104": "unchecked-file",
}
AUDIT_CHECKS = {
    "TW201": "recorded-secret",
    "TW202": "email-in-event",
    "TW203": "sent-502",
    "TW204": "anonymous-failure",
    "TW205": "code-and-status",
    "TW206": "hopeless-retry",
    "TW207": "repeated-error",
    "TW208": "sentences-disagree",
    "TW209": "bare-provider-error",
}


@pytest.fixture
def site(cli, upstream):
    return Deployment(cli, upstream)


def parse(words):
    """What click does before it runs a command. Raises `UsageError`."""
    command, context, name = root_command(), None, "tellwhy"
    while True:
        context = click.Context(command, context, name, **command.context_settings)
        words = click.Command.parse_args(command, context, words)
        if not words:
            return
        name, command, words = command.resolve_command(context, words)


def test_the_released_command_lines_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tellwhy.toml", "a.json"):
        (tmp_path / name).touch()
    for line in COMMAND_LINES:
        parse(shlex.split(line))


@pytest.mark.parametrize("line", ["gone", "dark --gone", "accounts gone", "serve --only gone"])
def test_a_command_line_can_be_refused(line):
    with pytest.raises(click.UsageError):
        parse(shlex.split(line))


def test_every_released_config_key_is_accepted(site):
    (site.folder / "tellwhy.toml").write_text(EVERY_KEY)
    (site.folder / "app.py").write_text(SOURCE)
    (site.folder / "other.py").touch()

    error = json.dumps({"error": {"code": "empty_wallet", "message": "The wallet is empty"}})
    assert site.json("diagnose", 418, error)["rule"] == "wallet"
    assert {found["code"] for found in site.json("lint", "--no-cache")} == {"TW001", "ACME001"}
    # A sink's place in the stream is stored under its name, also when that was made up for it.
    assert [sink["name"] for sink in site.json("sinks")] == SINK_NAMES


@pytest.mark.parametrize(
    "line",
    [
        'database_url = "postgresql://127.0.0.1/tellwhy"',
        'database_url_env = "DATABASE_URL"',
        'redis_url = "redis://127.0.0.1"',
        'gateway.fold_message = "sdk"',
        'gateway.fold_message = "never"',
    ],
)
def test_keys_that_exclude_others_are_accepted_too(site, line):
    (site.folder / "tellwhy.toml").write_text(line)
    assert site.json("diagnose", 402, "No credit", "--config", "tellwhy.toml")["cause"] == "quota"


@pytest.mark.parametrize(
    ("line", "released"), [("lint --no-cache", RULES), ("audit sent.log", AUDIT_CHECKS)]
)
def test_rules_keep_their_codes_and_names(site, line, released):
    (site.folder / "app.py").write_text(SOURCE)
    (site.folder / "sent.log").write_text('{"message": "sent", "status": 502}')
    sarif = json.loads(site.run(*line.split(), "--output-format", "sarif"))
    rules = {rule["id"]: rule["name"] for rule in sarif["runs"][0]["tool"]["driver"]["rules"]}
    assert released.items() <= rules.items()


def test_flags_that_answer_at_once_still_do(site):
    assert "no-502" in site.run("lint", "--explain", "TW001")
    assert "version" in site.run("--version")
    assert "Usage:" in site.run("-h")
