"""Centralized training with Keras."""
