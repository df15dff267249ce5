"""Fetches a Hugging Face model, and tokenizes data with its tokenizer, for fusel-distill."""
