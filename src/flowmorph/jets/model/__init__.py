"""The jet model file: header, arrays, format migration and the bundled models."""
