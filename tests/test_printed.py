import sys

from rlvr_lab.printed import Printed, escaping_output


def test_a_result_shows_its_text_and_no_markup():
    class Result(Printed):
        def __repr__(self):
            return "<script>1</script>\nA & B"

    assert Result()._repr_html_().endswith(">&lt;script&gt;1&lt;/script&gt;\nA &amp; B</pre>")


def test_a_result_cannot_drive_the_terminal():
    class Result(Printed):
        def __repr__(self):
            return "é\t\x1b[31m\x9b2J\r\u202e\ud83d\nb"

    assert str(Result()) == repr(Result()) == "é\t\\u001b[31m\\u009b2J\\u000d\\u202e\\ud83d\nb"


def test_output_is_escaped_and_a_progress_bar_still_moves(capsys):
    with escaping_output():
        print("\r\x1b]0;title\x07")
        for text in ("\r 10%", "\x1b[A", "\x1b[A\x1b[2J"):
            sys.stderr.write(text)
    assert tuple(capsys.readouterr()) == (
        "\\u000d\\u001b]0;title\\u0007\n",
        "\r 10%\x1b[A\\u001b[A\\u001b[2J",
    )
