"""`coordinator simulate`: rounds in memory."""
