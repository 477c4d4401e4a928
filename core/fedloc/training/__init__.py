"""Training in NumPy, and the batches that Keras trains on too."""
