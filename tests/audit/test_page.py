from dataclasses import replace
from html.parser import HTMLParser

import pytest

from rlvr_lab import InputError, Score, Task, audit, check_labels, word_problems
from rlvr_lab.audit import Case, Cause, Finding, Floor, Trial

MARKUP = '</code></style><script>MARK</script><img src=x onerror="MARK"> $MARK$ \\(MARK\\) {{ 7 * 7 }}'


class Page(HTMLParser):
    """The tags of a page, and its text inside and outside <code>, which MathJax leaves alone."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.code, self.prose, self.depth = set(), set(), [], "", 0
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        self.depth += tag in ("code", "title")

    def handle_endtag(self, tag):
        self.depth -= tag in ("code", "title")

    def handle_data(self, text):
        if self.depth:
            self.code.append(text)
        else:
            self.prose += text


@pytest.fixture(scope="module")
def report():
    return audit(lambda completion, answer: answer in completion, word_problems(1))


def showing(report, text):
    trial = Trial(
        Case(text, Task(text, text, text), False, "fuzz", Cause("c", "", "")), Score(1, "pass", text, text)
    )
    found = Finding(text, "false_accept", "fuzz", "fails", text, text, 1, 2, trial)
    findings = (found, replace(found, example=None, tasks=(text,)))
    return replace(
        report, verifier=text, findings=findings, floor=Floor(0, 0, text), forms=(text,), notes=(text,)
    )


def test_the_page_gives_the_verdict_and_every_finding(report):
    page = Page(report._repr_html_())
    assert not report.passed
    assert "Failed" in page.prose
    assert f"{report.false_accepts.low:.1%} to {report.false_accepts.high:.1%}" in page.prose
    assert all({found.cause, found.what, found.fix} <= set(page.code) for found in report.findings)
    assert not page.tags & {"html", "body"}
    assert "Passed" in replace(report, findings=())._repr_html_()


def test_whatever_a_user_or_a_model_wrote_stays_text(report, tmp_path):
    row = {"id": MARKUP, "prompt": MARKUP, "answer": MARKUP, "completion": MARKUP, "label": "bad"}
    for result in (showing(report, MARKUP), check_labels(lambda completion: 1, [row])):
        for html in (result._repr_html_(), result.save_html(tmp_path / "new" / "a.html").read_text()):
            page = Page(html)
            assert MARKUP in page.code
            assert "MARK" not in page.prose
            assert not page.tags & {"script", "img", "link"}
            assert not page.attributes & {"src", "href", "onerror"}


def test_hidden_characters_are_spelled_out_and_a_huge_completion_is_cut(report, tmp_path):
    html = (
        showing(report, "é\u202e\ud800\x00" + "x" * 10**6).save_html(tmp_path / "a.html").read_text("utf-8")
    )
    assert "é\\u202e\\ud800\\u0000" in html
    assert "998,004 more characters" in html
    assert len(html) < 100_000


@pytest.mark.parametrize(
    ("name", "message"), [("tasks.csv", "End it with .html"), ("tasks.csv/a.html", "Cannot")]
)
def test_a_bad_path_loses_nothing(report, tmp_path, name, message):
    (tmp_path / "tasks.csv").write_text("kept")
    with pytest.raises(InputError, match=message):
        report.save_html(tmp_path / name)
    assert (tmp_path / "tasks.csv").read_text() == "kept"
