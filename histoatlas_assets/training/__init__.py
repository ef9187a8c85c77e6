"""Read labelled datasets and recipes, and train and evaluate models on them."""
