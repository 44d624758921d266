"""Reading and writing quantised models in Hugging Face folders."""
