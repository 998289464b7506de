"""All that knows of Hugging Face and PEFT.

A model goes in. Out come its tensor-parallel policy, the keys and files that hold its weights, what an export
writes, its own initialisation, and advice for the tracer. It imports `policy` and the folders before it,
and neither library unless the user has.
"""

from fshard.hf import tracing as tracing  # registers its advice with the tracer
