"""Where devices are and have been, from the fixes that they publish."""
