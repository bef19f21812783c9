"""Matrix products, convolutions, pooling and normalisation."""
