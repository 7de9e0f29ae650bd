"""Showing widgets and tables so that they also read well with no kernel."""

import base64
import io
from html import escape

import ipywidgets
import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import HTML, display
from matplotlib.figure import Figure

from rlvr_lab.stills import STILL, WIDGET_MIME


def png(figure: Figure) -> bytes:
    """Render a figure and close it, so that the notebook does not draw it a second time."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    plt.close(figure)
    return buffer.getvalue()


def show_widget(widget: ipywidgets.Widget, still: Figure | str) -> None:
    """Show a live widget, with a still (a figure, or HTML) in the same output for readers with no kernel."""
    bundle = (
        {"text/html": still}
        if isinstance(still, str)
        else {"image/png": base64.b64encode(png(still)).decode()}
    )
    view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    plain = "Run this cell to use the widget."
    display({WIDGET_MIME: view, **bundle, "text/plain": plain}, metadata={STILL: True}, raw=True)


def as_text(value: object) -> str:
    """HTML that shows a value as plain text. The <code> tag stops MathJax from typesetting it."""
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return f'<code style="white-space:pre-wrap;font-family:inherit;background:none;padding:0">{escape(text)}</code>'


def table_html(frame: pd.DataFrame) -> str:
    """A left-aligned table without the index, in which every cell is whole and stays text."""
    style = 'style="text-align:left;vertical-align:top;padding:3px 10px;line-height:1.4"'
    head = "".join(f"<th {style}>{as_text(name)}</th>" for name in frame.columns)
    rows = (
        "".join(f"<td {style}>{as_text('' if pd.isna(cell) is True else cell)}</td>" for cell in row)
        for row in frame.itertuples(index=False)
    )
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table style="table-layout:auto;margin-left:0"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def table(rows: pd.DataFrame | list[dict[str, object]]) -> HTML:
    """Show rows as a table. Use this for anything that holds a model's text."""
    return HTML(table_html(pd.DataFrame(rows)))
