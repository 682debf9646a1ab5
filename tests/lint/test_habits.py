"""What people expect of any linter."""

import json
from pathlib import Path

import pytest

from tellwhy_lint.rules import RULES
from tests.lint.projects import A_502, BOUNDARY

REPOSITORY = Path(__file__).parents[2]
SWALLOWED = "try:\n    httpx.post(url)\nexcept Exception:\n    pass\n"


@pytest.mark.parametrize("code", [code for code, rule in RULES.items() if rule.bad])
def test_the_bad_example_is_reported_and_the_good_one_is_not(project, code):
    rule = RULES[code]
    config = (
        f'[lint]\nselect = ["ALL"]\napproved_links = ["https://acme.example/dashboard"]\n{BOUNDARY}'
    )
    project.write({"tellwhy.toml": config, "app/worker/retries.py": "", "app/worker/jobs.py": ""})
    assert rule.bad.split("\n")[-2] in project.run("--explain", code).stdout
    project.write({"app/server/routes.py": rule.bad})
    assert code in {finding["code"] for finding in project.findings()}
    assert project.write({"app/server/routes.py": rule.good}).found() == []


def test_a_finding_shows_the_line_the_reason_and_the_fix(project):
    report = project.write({"a.py": A_502}).run().stdout
    for part in ("a.py:1:1: TW001", "abort(502)", RULES["TW001"].why, RULES["TW001"].instead):
        assert part in report


def test_rules_and_files_are_chosen_as_in_ruff(project):
    names = ("a.py", "old/b.py", "legacy/c.py", "ignored.py", "node_modules/d.py")
    project.write(dict.fromkeys(names, A_502 + SWALLOWED) | {".gitignore": "ignored.py\n"})
    (project.folder / ".git").mkdir()
    config = """
        [tool.tellwhy.lint]
        select = ["TW00"]
        ignore = ["TW009"]
        extend-exclude = ["old"]
        per-file-ignores = { "legacy/*" = ["TW001"] }
    """
    assert project.write({"pyproject.toml": config}).found() == ["a.py:1 TW001"]
    assert project.found("--select", "TW009", "old/b.py") == ["old/b.py:4 TW009"]
    assert project.found("--force-exclude", "old/b.py") == []


@pytest.mark.parametrize(("name", "mark"), [("a.py", "#"), ("a.ts", "//")])
def test_an_ignore_needs_a_reason_and_something_to_ignore(project, name, mark):
    lines = [
        f"res.status(502) {mark} tellwhy: ignore[TW001] the balancer needs it",
        f"res.status(502) {mark} tellwhy: ignore[TW001]",
        f"res.status(503) {mark} tellwhy: ignore[TW001] it used to be",
        f'res.status(502, "{mark} tellwhy: ignore[TW001] in a string")',
    ]
    found = project.write({name: "\n".join(lines)}).found()
    assert {f"{name}:2 TW101", f"{name}:3 TW102", f"{name}:4 TW001"} <= set(found)
    assert not any(place.startswith(f"{name}:1 ") for place in found)


def test_a_custom_rule_counts_and_a_guard_over_no_file_is_a_finding(project):
    rule = '[[lint.custom]]\ncode = "ID1"\npattern = "mint"\npaths = ["{}"]\nmessage = "Once."\n'
    project.write({"tellwhy.toml": rule.format("ids.go") + "count = 1", "ids.go": "mint\n"})
    assert project.found() == []
    assert project.write({"ids.go": "mint\nmint\n"}).found() == ["ids.go:2 ID1"]
    assert project.write({"ids.go": "none\n"}).found() == ["ids.go:1 ID1"]
    project.write({"tellwhy.toml": rule.format("gone.go") + BOUNDARY})
    assert [finding["code"] for finding in project.findings()] == ["TW103"] * 3


def test_a_baseline_survives_moved_lines_and_hides_nothing_new(project):
    assert project.write({"a.py": A_502}).run("--write-baseline").exit_code == 0
    assert project.write({"a.py": f"\n\nif x:\n    {A_502}"}).found() == []
    assert len(project.write({"a.py": A_502 * 2}).found()) == 1
    assert project.write({"a.py": "", "b.py": A_502}).found() == ["b.py:1 TW001"]
    assert "tellwhy-baseline.json" in project.write({"tellwhy-baseline.json": "{"}).refusal()


def test_the_cache_notices_a_change_in_another_file(project):
    route = "from app.shared import DOWN\nabort(DOWN)\n"
    project.write({"tellwhy.toml": BOUNDARY, "app/server/a.py": route, "app/worker/jobs.py": ""})
    assert project.write({"app/shared.py": "DOWN = 503\n"}).found() == []
    project.write({"app/shared.py": "import app.worker.jobs\nDOWN = 502\n"})
    crossing, status = project.findings("app/server/a.py")
    assert (crossing["code"], status["code"]) == ("TW003", "TW001")
    assert "app/shared.py" in crossing["message"]


def test_a_helper_is_followed_through_files_that_are_not_checked(project):
    wrapper = "import { send } from './io';\nexport const no = (out, body) => send(out, 400, body);"
    project.write({"a.ts": "import { no } from './lib';\nno(x, { error: 'no' });"})
    project.write({"lib/index.ts": "export * from './no';", "lib/no.ts": wrapper})
    assert project.write({"lib/io.ts": "export function send(a, b, c) {}"}).found("a.ts") == []
    project.write({"lib/io.ts": "export function send(a, b, c) { a.status(b).json(c); }"})
    assert project.found("a.ts") == project.found() == ["a.ts:2 TW002"]


def test_sarif_and_github_name_the_place(project):
    project.write({"a b,c.py": f"\n{A_502}"})
    (run,) = json.loads(project.run("--output-format", "sarif").stdout)["runs"]
    (result,) = run["results"]
    assert list(result["partialFingerprints"]) == ["tellwhyFingerprint/v1"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("a%20b%2Cc.py", 2)
    assert result["ruleId"] in {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    (line,) = project.run("--output-format", "github").stdout.splitlines()
    assert line.startswith("::error file=a b%2Cc.py,line=2,")


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf# one\r\n# two\r\nabort(502)\r\n",
        b"# one\r# two\rabort(502)\r",
        b"# coding: latin-1\nname = '\xe9\x0c'\nabort(502)\n",
        b"def broken(:\n    pass\nabort(502)\n",
        b"type Pair[T = int] = tuple[T, T]\nlazy import json\nabort(502)\n",
    ],
    ids=["mark and CRLF", "CR", "declared encoding", "syntax error", "new syntax"],
)
def test_odd_files_keep_their_line_numbers(project, source):
    (project.folder / "loop").symlink_to(project.folder)
    assert project.write({"a.py": source}).found() == ["a.py:3 TW001"]


def test_what_cannot_be_checked_is_named(project):
    project.write({"binary.py": b"\xff\xfe\xfd\x80x", "huge.py": "x = 1\n" * 2_000_000})
    project.write({"deep.py": f"x = {'[' * 5000}{']' * 5000}\n{A_502}"})
    unchecked = [f"{name}.py:1 TW104" for name in ("binary", "deep", "huge")]
    assert set(project.found()) == {*unchecked, "deep.py:2 TW001"}
    assert "missing.py does not exist" in project.refusal("missing.py")


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("selct = []", "`lint.selct` is not a setting. Did you mean `select`?"),
        ('select = "TW001"', '`lint.select` needs a list of rules, such as ["TW001"].'),
        ('extend-select = ["TW099"]', "`lint.extend_select` names `TW099`, which is no rule."),
        ("exclude = [1]", "`lint.exclude` needs a list of paths"),
        ('per-file-ignores = { "a-b" = "TW001" }', "`lint.per_file_ignores` needs a list of rules"),
        ('approved_links = ["acme.example"]', "Start each with https://"),
        ("extend_exclude = []\nextend-exclude = []", "is set twice"),
        ("[lint.boundaries]", "Write each as [[lint.boundaries]]."),
        ('[[lint.boundaries]]\nfrom = ["a"]', "`lint.boundaries[0].forbid` needs a list of paths"),
        ('[[lint.boundaries]]\nform = ["a"]', "Use one of: from, forbid, allow_indirect."),
        ("[[lint.custom]]\ncount = true", '`lint.custom[0].count` needs "never" or a whole'),
    ],
)
def test_a_mistake_in_the_config_is_told_with_its_key_and_its_fix(project, table, said):
    assert said in project.write({"tellwhy.toml": f"[lint]\n{table}"}).refusal()


def test_findings_with_one_cause_read_as_one(project):
    tier = {f"app/server/{name}.py": "import app.shared\n" for name in "abc"}
    project.write(tier | {"app/shared.py": "\nimport app.worker.jobs\n", "app/worker/jobs.py": ""})
    report = project.write({"tellwhy.toml": BOUNDARY}).run().stdout
    assert report.count("TW003") == 1
    assert all(part in report for part in ("app/shared.py:2", "server/b.py:1", "server/c.py:1"))
    assert len(project.findings()) == 3


def test_a_long_first_run_has_statistics_and_says_how_to_adopt_the_gate(project):
    assert "--write-baseline" not in project.write({"a.py": "log.info(api_key)"}).run().stderr
    result = project.write({"b.py": A_502 * 30}).run("--statistics")
    assert result.stdout.split() == ["30", "TW001", "no-502", "1", "TW004", "secret-in-telemetry"]
    assert (result.exit_code, "--write-baseline" in result.stderr) == (1, True)
    assert project.findings("--statistics")[0] == {"code": "TW001", "name": "no-502", "count": 30}


def test_advice_fits_the_language_and_the_projects_own_helper(project):
    project.write(dict.fromkeys(("a.py", "b.ts"), 'res.status(400).json({"error": "no"})'))
    in_python, in_script = (finding["instead"] for finding in project.findings())
    assert ("error_response(" in in_python, "error_response" in in_script) == (True, False)
    project.write({"tellwhy.toml": '[lint]\nenvelope_helpers = ["sendProblem", "api.problem"]'})
    in_python, in_script = (finding["instead"] for finding in project.findings())
    assert ("`problem(" in in_python, "`sendProblem(" in in_script) == (True, True)


def test_our_own_config_holds_each_planted_fault(project, monkeypatch):
    planted = [
        ("TW001", "answer = JSONResponse({}, status_code=502)"),
        ("TW002", 'answer = JSONResponse({"error": "no"}, status_code=400)'),
        ("TW003", "from tellwhy_services.worker import Client"),
        ("TW003", "from tellwhy_services.store import schema"),
        ("TW003", "from tellwhy._errors import codes"),
        ("TW010", "if got.is_error: raise OSError(got.status_code)"),
    ]
    monkeypatch.chdir(REPOSITORY)
    name, text = "services/tellwhy_services/gateway/new.py", "got = httpx2.post(url)\n"
    text += "\n".join(line for _, line in planted)
    found = project.found("--stdin-filename", name, "--no-cache", stdin=text)
    assert found == [f"{name}:{row} {code}" for row, (code, _) in enumerate(planted, 2)]


def test_only_the_precise_rules_are_on_by_default_and_all_means_all(project):
    project.write({"a.py": "\n".join(rule.bad for rule in RULES.values() if rule.code < "TW1")})

    def codes(*flags):
        return sorted({finding["code"][2:] for finding in project.findings(*flags)})

    assert codes() == ["001", "002", "004", "005"]
    assert codes("--extend-select", "TW008") == ["001", "002", "004", "005", "008"]
    assert codes("--select", "ALL") == [f"{n:03}" for n in range(1, 11) if n != 3]
    project.write({"tellwhy.toml": '[lint]\napproved_links = ["https://acme.example"]'})
    assert codes() == ["001", "002", "004", "005", "007"]


def test_an_ignore_for_a_rule_that_is_off_is_left_alone(project):
    project.write({"a.py": "x = 1  # tellwhy: ignore[TW008] it was logged twice\n"})
    assert project.found() == []
    assert project.found("--extend-select", "TW008") == ["a.py:1 TW102"]


def test_tests_may_play_a_provider_but_a_route_named_test_is_checked(project):
    tests = ("tests/a.py", "test_a.py", "web/a.spec.ts", "web/__mocks__/a.js", "llm-mock.js")
    project.write(dict.fromkeys((*tests, "app/api/test/route.ts", "latest.py"), "res.status(502)"))
    assert project.found() == ["app/api/test/route.ts:1 TW001", "latest.py:1 TW001"]


def test_it_says_which_source_files_it_cannot_read(project):
    project.write(dict.fromkeys(("a.go", "b/c.go", "d.vue", "notes.md", "node_modules/e.go"), ""))
    assert "skipped 3 source files in other languages: 2 in Go, 1 in Vue." in project.run().stderr


def test_an_editor_can_check_text_that_is_not_saved(project):
    saved = {"app/server/a.py": "", "app/codes.py": "DOWN = 502\n", "app/worker/jobs.py": ""}
    project.write(saved | {"tellwhy.toml": f'[lint]\nextend_exclude = ["old"]\n{BOUNDARY}'})
    text = "import app.worker.jobs\nfrom app.codes import DOWN\nabort(DOWN)\n"
    for name in ("app/server/a.py", "app/server/new/b.py"):
        found = project.found("--stdin-filename", name, "-", stdin=text)
        assert found == [f"{name}:1 TW003", f"{name}:3 TW001"]
    assert project.found() == []
    assert project.found("--stdin-filename", "old/a.py", "--force-exclude", stdin=A_502) == []
    assert "--stdin-filename" in project.refusal("-")


@pytest.mark.parametrize("first", ["unknown()", '"{}"'])
def test_texts_that_are_made_of_each_other_do_not_stall_it(project, first):
    layers = [f"t{n + 1} = {' + '.join([f't{n}'] * 60)}" for n in range(7)]
    code = [f"t0 = {first}", *layers, "abort(502, t7)"]
    assert project.write({"app.py": "\n".join(code)}).found() == ["app.py:9 TW001"]
