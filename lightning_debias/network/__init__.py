"""Whatever maps photos to logits: the timm adapter, heads, maps and the inference pass."""
