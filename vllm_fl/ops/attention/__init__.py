"""The ``attention`` and ``latent_attention`` operators: metadata, references and trials."""
