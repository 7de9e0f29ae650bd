"""What a run will cost, and what one did. In reading order:

job     the inputs, and their limits
model   the formula
bill    dollars and seconds, as line items
prices  the dated price file, the presets, and the rates chosen for one bill
usage   what a run folder used, and the job that describes it
api     `cost`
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
