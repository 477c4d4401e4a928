"""Model files and exports for phones and boards, written without TensorFlow."""
