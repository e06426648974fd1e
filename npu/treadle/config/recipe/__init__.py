"""Recipe files, in either of cann-recipes-infer's layouts, and `--set`. docs/recipes.md describes the format."""
