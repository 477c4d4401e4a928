"""Strategies, which configure local training and aggregate the updates into one change.

To try a rule of your own, subclass `FedAvg`, override `aggregate`, and pass `--strategy`.
"""

from fedloc.federation.downlink import TrainConfig
from fedloc_coordinator.strategy.base import ClientUpdate, Round, Strategy
from fedloc_coordinator.strategy.coverage import CoverageFedAvg
from fedloc_coordinator.strategy.fedavg import FedAvg

__all__ = ["ClientUpdate", "CoverageFedAvg", "FedAvg", "Round", "Strategy", "TrainConfig"]
