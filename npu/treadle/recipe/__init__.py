"""Recipe files, in either of cann-recipes-infer's layouts, and `--set`. docs/recipes.md describes the format."""

from treadle.recipe.load import load_recipe
from treadle.recipe.recipe import Recipe

__all__ = ["Recipe", "load_recipe"]
