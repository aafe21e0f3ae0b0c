"""Text for models: tokenizers, normalisation, and cutting into phrases."""
