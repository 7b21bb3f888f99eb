"""Take a box from a shape file to a proven LLM deployment, or restore what it served before."""

import sys

from seatrial.moves import OldNameFinder, old_module

__version__ = "0.1.0"

sys.meta_path.insert(0, OldNameFinder())
globals()["__getattr__"] = old_module  # set so that type checkers still reject unknown names
