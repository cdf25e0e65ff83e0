"""Hugging Face GPT-2, Llama and MegatronBERT models, in and out."""
