import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

from rlvr_lab.display import start_lesson


@pytest.fixture(autouse=True)
def _the_lessons_look():
    """A picture is tested as a lesson draws it, whichever tests came before."""
    with mpl.rc_context():
        start_lesson("smoke")
        yield
    plt.close("all")
