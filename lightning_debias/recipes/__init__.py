"""A run's settings, and the Trainer, model and data that they describe."""

from lightning_debias.recipes.recipe import Recipe
from lightning_debias.recipes.run import Run

__all__ = ["Recipe", "Run"]
