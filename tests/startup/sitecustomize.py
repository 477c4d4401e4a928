"""Python imports this in each command that a test starts: conftest.py puts it on PYTHONPATH."""

import warnings

warnings.filterwarnings("error", module="fedloc")
