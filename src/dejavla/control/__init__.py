"""The control loop's side of a policy, wherever its network runs.

This package, `client`, `schema.py` and `errors.py` are also built into the distributions in `packages`.
So they import each other relatively, import nothing else of dejavla, and run on Python 3.10.
"""

from .controller import Controller
from .predictor import Forecast, Overlap, Predictor, Profile, Report
from .realtime import RealtimeController

__all__ = ["Controller", "Forecast", "Overlap", "Predictor", "Profile", "RealtimeController", "Report"]
