"""Federated LoRA fine-tuning of a language model, compressed by fedcomp."""
