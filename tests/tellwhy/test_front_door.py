from pathlib import Path

import tellwhy

NAMES = """
Catalogue Cause Code Diagnosis DjangoMiddleware Event Failure Kind Middleware Reason Rule Scope
WSGIMiddleware configure
describe_failure diagnose emit error_response failure_from_response failure_from_upstream
flush guard_stream instrument job register_pattern
register_secret request_id scrub set_account unconfigure
"""


def test_these_names_stay_and_no_other_slips_out():
    assert sorted(tellwhy.__all__) == NAMES.split()
    assert all(getattr(tellwhy, name).__doc__ for name in tellwhy.__all__)
    files = Path(tellwhy.__file__).parent.iterdir()
    assert {path.name for path in files if path.name[0] != "_"} == {"py.typed", "testing"}
