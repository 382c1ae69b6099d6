"""The file format that correction models and jet models share."""
