"""One look for every picture: the Okabe-Ito palette, which stays distinct under colour blindness."""

import matplotlib as mpl
from cycler import cycler
from matplotlib.axes import Axes

from rlvr_lab.errors import InputError
from rlvr_lab.profiles import PROFILES

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
GREY = "#8C8C8C"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY)


def start_lesson(profile: str) -> None:
    """Check the lesson's `PROFILE` and give matplotlib the course's look."""
    if profile not in PROFILES:
        raise InputError(f"There is no profile {profile!r}. Set PROFILE to one of: {', '.join(PROFILES)}.")
    mpl.rcParams.update(
        {
            "axes.prop_cycle": cycler(color=PALETTE),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 11,
            "axes.titlelocation": "left",
            "figure.constrained_layout.use": True,
            "figure.dpi": 100,
            "figure.facecolor": "white",  # Opaque, so labels stay readable in a dark theme.
            "figure.figsize": (7.5, 3.2),
            "font.size": 10,
            "legend.frameon": False,
        }
    )


def label_as_table(axes: Axes, *, rows: str, columns: str) -> None:
    """Headings along the top and down the side, with no frame, for a plot that is a grid of outcomes."""
    axes.set_xlabel(columns, weight="bold", labelpad=8)
    axes.set_ylabel(rows, weight="bold", labelpad=8)
    axes.xaxis.set_label_position("top")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
