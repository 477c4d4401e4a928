"""Store-and-forward delivery of fixes to the coordinator."""
