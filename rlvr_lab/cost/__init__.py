"""What a run will cost, and what one did. In reading order:

job          the inputs, and their limits
checks       refusing numbers that make no sense
pace         from hardware and a model's size to seconds for each unit of work
dispatch     rounds of sandboxes, and who waits for whom
model        the formula
bill         dollars and seconds, line by line
prices       the dated file, and the presets
tariff       the prices of one bill
books        a run folder's own ledger
calibration  a job's inputs, measured from a run
api          `cost`
"""

from rlvr_lab.callable_package import stand_in_for
from rlvr_lab.cost.api import cost
from rlvr_lab.cost.bill import Bill, LineItem
from rlvr_lab.cost.model import evaluation_seconds, timeline
from rlvr_lab.cost.prices import load_prices, presets
from rlvr_lab.cost.usage import Ledger, ledger

__all__ = [
    "Bill",
    "Ledger",
    "LineItem",
    "cost",
    "evaluation_seconds",
    "ledger",
    "load_prices",
    "presets",
    "timeline",
]

stand_in_for(cost, __name__)
