"""`[[lint.layers]]`: an order for a package's parts, and no import cycles."""

ACYCLIC = '[[lint.layers]]\npackage = "app"\n'
ORDERED = ACYCLIC + 'order = ["__init__.py", "{web,jobs}", "values.py"]\n'
CLEAN = {
    "app/__init__.py": "from app.web import routes\n",
    "app/web/__init__.py": "from . import routes\n",
    "app/web/routes.py": "import app.values\nfrom app.jobs.queue import push\n",
    "app/web/pages.py": "from app.jobs import queue\n",
    "app/jobs/queue.py": "from ..values import Job\n",
    "app/jobs/cron.py": "",
    "app/values.py": "import json\n",
}


def test_an_import_may_not_go_up_even_for_types(project):
    assert project.write(CLEAN | {"tellwhy.toml": ORDERED}).found() == []
    project.write({"app/values.py": "if TYPE_CHECKING:\n    from app.jobs.queue import Queue\n"})
    (finding,) = project.findings()
    assert (finding["filename"], finding["location"]["row"]) == ("app/values.py", 2)
    assert "from the layer `values.py` to `{web,jobs}`" in finding["message"]


def test_a_cycle_of_folders_is_reported_at_its_weakest_link(project):
    project.write(CLEAN | {"tellwhy.toml": ACYCLIC})
    project.write({"app/jobs/cron.py": "def run():\n    from app.web.pages import home\n"})
    assert project.found() == project.found("app/jobs/cron.py") == ["app/jobs/cron.py:2 TW003"]
    assert "in app: jobs -> web -> jobs" in project.findings()[0]["message"]


def test_a_cycle_of_modules_is_found_at_any_depth_and_in_typescript(project):
    ring = {f"app/ui/{a}.ts": f'import type {{ T }} from "./{b}";' for a, b in ("ab", "bc", "ca")}
    project.write(ring | {"app/ui/d.ts": 'import "./a";', "tellwhy.toml": ACYCLIC})
    assert project.found() == [f"app/ui/{name}.ts:1 TW003" for name in "abc"]


def test_every_file_needs_a_layer_and_every_layer_a_file(project):
    project.write(CLEAN | {"tellwhy.toml": ORDERED.replace("values.py", "value.py")})
    assert project.found() == ["app/values.py:1 TW003", "tellwhy.toml:3 TW103"]
