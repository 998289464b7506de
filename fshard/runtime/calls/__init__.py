"""A call of a sharded step: its cache, its checks, and its way into a program and out."""
