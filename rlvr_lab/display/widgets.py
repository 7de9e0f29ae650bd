"""What the widgets and tables are built from, so that they also read well with no kernel."""

import base64
import io
from collections.abc import Callable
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


def on_change(draw: Callable[[], object], *controls: ipywidgets.Widget) -> None:
    """Call `draw` now, and again whenever the value of a control changes."""
    for control in controls:
        control.observe(lambda _: draw(), "value")
    draw()


def image_box() -> ipywidgets.Image:
    """For a figure's `png`: at its own size, or the page's width if that is less."""
    return ipywidgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})


def live_figure(draw: Callable[[], Figure], *controls: ipywidgets.Widget) -> ipywidgets.Image:
    """A figure that follows the controls."""
    image = image_box()
    on_change(lambda: setattr(image, "value", png(draw())), *controls)
    return image


def callout(html: str, colour: str, style: str = "") -> str:
    """A block with a coloured bar down its left side."""
    return f'<div style="border-left:4px solid {colour};padding:4px 10px;overflow-wrap:anywhere;{style}">{html}</div>'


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
