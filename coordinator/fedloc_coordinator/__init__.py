"""Central training, evaluation, and the server side of federation."""
