"""The timm adapter, heads, losses, the LightningModule and its checkpoint format."""
