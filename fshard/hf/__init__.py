"""All that knows of Hugging Face and PEFT."""
