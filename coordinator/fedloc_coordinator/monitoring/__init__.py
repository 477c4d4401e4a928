"""The fleet's status, alerts and Prometheus metrics."""
