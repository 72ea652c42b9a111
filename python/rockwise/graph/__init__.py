"""The graph of tensor operations that every front end builds."""
