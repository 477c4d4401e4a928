"""The model: its features, network, schema and decoding, and its metrics."""
