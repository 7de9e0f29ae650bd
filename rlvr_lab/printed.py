"""How a few lines of text show in a notebook."""

import sys
from html import escape


def notice(text: str) -> None:
    """Say something that is neither a result nor a fault. A notebook would show standard error in red."""
    in_notebook = hasattr(sys.stdout, "pub_thread")  # ipykernel's stream.
    print(text, file=sys.stdout if in_notebook else sys.stderr, flush=True)


class Printed:
    """Its `repr`, wrapped between words. As plain text, JupyterLab would break a long line in the middle of one."""

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;margin:0"
        return f'<pre style="{style}">{escape(repr(self))}</pre>'
