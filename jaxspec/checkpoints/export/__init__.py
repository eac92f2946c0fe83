"""Writes models for other tools: Hugging Face folders, and PEFT adapters."""
