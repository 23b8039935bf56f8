"""Accepting a breakage that is meant, in `.vipline-accept`."""

import pytest

from support.repositories import NO_POD, PLAIN, TYPO, invoke, under

OLD = under("prod", PLAIN) | under("test", PLAIN)
NEW = under("prod", TYPO) | under("test", PLAIN)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("default/web", 0),
        ("\ufeff# Retired\r\n\r\ndefault/web:80 nobody calls it\r\n", 0),
        ("[prod] default/web", 0),
        ("! [prod/] " + NO_POD.format("wbe"), 0),
        ("[test] default/web", 1),
        ("default/web:81", 1),
        ("default/web:80/udp", 1),
        ("default/we", 1),
        ("web", 2),
        ("default/web".encode("utf-16"), 2),
    ],
)
def test_a_line_accepts_only_what_it_names(pull_request, line, status):
    found = pull_request(OLD, NEW | {".vipline-accept": line})
    assert (found.status, any("matches no breakage" in remark for remark in found.remarks)) == (status, status == 1)


def test_an_accepted_breakage_is_printed_and_is_still_a_change(pull_request):
    pull_request(OLD, NEW | {".vipline-accept": "default/web"})
    for output in "text", "markdown":
        result = invoke("diff", "-R", "--from=main", "-f=branch", "-o", output)
        assert (result.exit_code, "Accepted: [prod/] " + NO_POD.format("wbe") in result.stdout) == (1, True)


def test_a_line_that_was_there_before_accepts_nothing(pull_request):
    left_behind = {".vipline-accept": "default/web\n"}
    assert pull_request(OLD | left_behind, NEW | left_behind).status == 1
    assert pull_request({}, {".vipline-accept": "default/web\ndefault/web\n"}).status == 0
