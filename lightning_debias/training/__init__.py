"""The LightningModule, with its losses, stages and optimisers."""
