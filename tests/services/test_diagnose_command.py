import json

CURL = 'HTTP/1.1 100 Continue\r\n\r\nHTTP/2 429 \r\nRetry-After: 7\r\n\r\n{"error": "Slow down"}'


def test_a_pasted_error_gets_its_verdict_and_both_customers_words(cli):
    lines = cli("diagnose", "403", "Key limit exceeded").stdout
    for part in ("quota (key_cap)", "key-cap", "402 allowance_exhausted", "503 upstream_unavail"):
        assert part in lines


def test_the_output_of_curl_is_read_with_its_headers(cli):
    verdict = json.loads(cli("diagnose", "--json", input=CURL).stdout)
    assert (verdict["cause"], verdict["retry_after"]) == ("rate", 7)
    assert "Wait 7 seconds" in verdict["customer"]["shared_key"]["sentence"]


def test_the_configs_rule_decides(cli):
    rule = '[[diagnosis.rules]]\nname = "ours"\nreason = "no_balance"\nsays = ["jar is empty"]'
    (cli.folder / "tellwhy.toml").write_text(rule)
    assert cli.json("diagnose", "500", "The jar is empty")["rule"] == "ours"


def test_a_body_with_no_status_is_refused(cli):
    result = cli("diagnose", input="{}")
    assert (result.returncode, "no status" in result.stderr) == (2, True)
