"""All that knows of Hugging Face and PEFT."""

from fshard.hf import tracing as tracing  # registers its advice with the tracer
