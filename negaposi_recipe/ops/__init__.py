"""Tensor operations: tree attention, the chunked LM head, linear layers and dropout."""
