"""Options and commands that `coordinator` and `edge-client` share."""
