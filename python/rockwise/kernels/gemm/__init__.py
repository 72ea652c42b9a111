"""Matrix multiplication, with any pointwise epilogue."""
