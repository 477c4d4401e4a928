"""What a device stores on disk."""
