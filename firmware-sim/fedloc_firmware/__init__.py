"""A virtual IoT board on TensorFlow Lite Micro."""
