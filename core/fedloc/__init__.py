"""What devices and the coordinator share: surveys, the model and the rules of federation."""
