"""Lesson 12's widget: a preset, some sliders, and the bill."""

from typing import Any

import ipywidgets
from matplotlib.figure import Figure

from rlvr_lab.cost import cost, presets
from rlvr_lab.display.bills import plot_bills
from rlvr_lab.display.widgets import image_box, on_change, png, show_widget

START, STEPS = "swe", 100
_USUAL = {"turns": 1, "concurrency": None, "staleness": 0, "billing": "busy", "judge": None}
_SLIDERS: dict[str, tuple[str, Any]] = {
    "prompts": ("Prompts", (1, 2, 4, 8, 16, 32, 64, 128)),
    "group_size": ("Group size", (2, 4, 8, 16, 32, 64)),
    "turns": ("Turns", (1, 2, 4, 10, 20, 50, 100)),
    "eval_seconds": ("Seconds a check", (0.001, 0.01, 0.1, 1, 3, 5, 10, 30, 60, 600, 2700)),
    "concurrency": ("Sandboxes at once", {**{str(n): n for n in (4, 8, 32, 128, 512)}, "no limit": None}),
    "staleness": ("Staleness", (0, 1, 2, 4, 8)),
}
_MENUS: dict[str, tuple[str, Any]] = {
    "sandbox_type": ("Sandbox", ("none", "cpu", "gpu", "h100")),
    "billing": ("Pay for", {"busy time": "busy", "the whole episode": "episode", "a standing pool": "pool"}),
    "judge": ("Judge", {"none": None, "self-hosted 8B": "self-hosted-8b", "GPT-4o": "gpt-4o"}),
}


def show_calculator() -> None:
    show_widget(calculator(), bill_figure(START, {}))


def calculator() -> ipywidgets.VBox:
    look = {"style": {"description_width": "130px"}, "layout": {"width": "380px"}}
    preset = ipywidgets.Dropdown(options=list(presets()), value=START, description="Preset", **look)
    controls = {
        name: ipywidgets.Dropdown(options=_pairs(options), description=label, **look)
        for name, (label, options) in _MENUS.items()
    } | {
        name: ipywidgets.SelectionSlider(
            options=_pairs(options), description=label, continuous_update=False, **look
        )
        for name, (label, options) in _SLIDERS.items()
    }
    image = image_box()

    def draw(_: object = None) -> None:
        image.value = png(bill_figure(preset.value, {name: c.value[0] for name, c in controls.items()}))

    def load() -> None:
        """Set every control, and draw only once."""
        values = _USUAL | presets()[preset.value]
        for name, control in controls.items():
            control.unobserve(draw, "value")
            control.value = (values[name],)
            control.observe(draw, "value")
        draw()

    for control in controls.values():
        control.observe(draw, "value")
    on_change(load, preset)
    return ipywidgets.VBox(
        [ipywidgets.HBox([preset, *controls.values()], layout={"flex_flow": "row wrap"}), image]
    )


def _pairs(options: Any) -> list[tuple[str, tuple[Any]]]:
    """Each value is wrapped, because to ipywidgets a bare None means that nothing is chosen."""
    named = options if isinstance(options, dict) else {str(value): value for value in options}
    return [(label, (value,)) for label, value in named.items()]


def bill_figure(preset: str, changes: dict[str, Any]) -> Figure:
    typical = presets()[preset]
    changed = {name: value for name, value in changes.items() if value != typical.get(name)}
    yours = cost(preset=preset, **changed, steps=STEPS)
    title = f"{STEPS} steps of a 7B model on 8 H100s. Your largest line: {yours.dominant}"
    return plot_bills({f"preset {preset}": cost(preset=preset, steps=STEPS), "yours": yours}, title=title)
