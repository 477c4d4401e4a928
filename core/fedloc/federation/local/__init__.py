"""One participant's computation in a round: local training, the update and the score report."""
