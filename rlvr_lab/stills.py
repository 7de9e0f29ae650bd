"""A Jupyter server extension that saves a lesson's widgets as their stills: static pictures.

A widget lives in the kernel. Saved as it is, its output would reopen as "model not found", hiding the still
that `show_widget` put beside it. The page that is open keeps its live widgets.
"""

from typing import Any

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
STILL = "rlvr_lab_still"
"""In the metadata of an output that has one."""


def keep_stills(notebook: dict[str, Any]) -> None:
    """Other widgets are not ours, and are left alone."""
    for cell in notebook.get("cells", ()):
        for output in cell.get("outputs", ()):
            if output.get("metadata", {}).pop(STILL, None):
                output["data"].pop(WIDGET_MIME, None)


def _before_saving(model: dict[str, Any], **unused: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        keep_stills(model["content"])


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_saving)
