"""Sample jets from a trained model, evaluate their likelihood, and write them to files."""
