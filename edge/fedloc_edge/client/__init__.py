"""A device's side of federated rounds. Nothing here does I/O."""
