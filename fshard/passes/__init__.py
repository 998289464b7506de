"""Graph to graph, down to one rank's program."""
