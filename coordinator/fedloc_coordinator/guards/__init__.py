"""The defences against faulty and hostile devices. Each is one small object with its own state.

docs/reference/benchmarks.md shows what happens without each one.
"""

from fedloc_coordinator.config import FederationSettings
from fedloc_coordinator.guards.agreement import AgreementGuard
from fedloc_coordinator.guards.base import Guard
from fedloc_coordinator.guards.plausibility import PlausibilityGuard
from fedloc_coordinator.guards.regression import RegressionGuard


def build_default_guards(settings: FederationSettings) -> list[Guard]:
    """Return the guards that `settings` enable, in the order in which they run."""
    if not settings.safeguards:
        return [PlausibilityGuard()]
    return [PlausibilityGuard(), AgreementGuard(), RegressionGuard()]
