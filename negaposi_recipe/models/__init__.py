"""Model builders, weight loading, LoRA and export."""
