"""The state machine of a round, and its bookkeeping. Nothing here does I/O."""
