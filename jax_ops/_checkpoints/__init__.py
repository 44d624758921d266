"""Reading quantised models from Hugging Face folders."""
