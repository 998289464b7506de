"""What a step reads and changes beyond its arguments' values."""
